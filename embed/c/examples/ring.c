// Every rank passes a face to its right neighbour a thousand times, with persistent requests, and
// rank 0 collects the sums.
//
//     cc ring.c -o ring $(pkg-config --cflags --libs taglane)
//     taglane run -n 4 -- ./ring

#include <stdio.h>
#include <stdlib.h>

#include <taglane.h>

enum { FACE = 512, STEPS = 1000, FACE_TAG = 7, SUM_TAG = 8 };

static void check(int code) {
    if (code != TAGLANE_OK) {
        fprintf(stderr, "ring: %s\n", taglane_error_message());
        exit(EXIT_FAILURE);
    }
}

int main(void) {
    taglane_worker worker;
    taglane_comm world;
    int rank, size;
    check(taglane_worker_open(NULL, &worker));
    check(taglane_worker_world(worker, &world));
    check(taglane_comm_rank(world, &rank));
    check(taglane_comm_size(world, &size));
    int left = (rank + size - 1) % size, right = (rank + 1) % size;

    double in[FACE], out[FACE], sum = 0;
    taglane_request faces[2];
    check(taglane_recv_init(world, in, sizeof in, left, FACE_TAG, NULL, &faces[0]));
    check(taglane_send_init(world, out, sizeof out, right, FACE_TAG, NULL, &faces[1]));
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < FACE; i++) out[i] = rank + 1;
        check(taglane_start_all(faces, 2));
        check(taglane_wait_all(faces, 2, TAGLANE_FOREVER, NULL));
        for (int i = 0; i < FACE; i++) sum += in[i];
    }

    if (rank != 0) {
        check(taglane_send(world, &sum, sizeof sum, 0, SUM_TAG, NULL));
    } else {
        for (int others = size - 1; others > 0; others--) {
            double theirs;
            check(taglane_recv(world, &theirs, sizeof theirs, TAGLANE_ANY, SUM_TAG, NULL, NULL));
            sum += theirs;
        }
        printf("%d ranks passed a total of %.0f\n", size, sum);
    }

    // This also frees the requests.
    check(taglane_worker_close(&worker));
    return EXIT_SUCCESS;
}
