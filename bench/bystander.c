/* What a flood costs a rank that has no part in it. On three ranks, rank 2 streams to rank 0, in
 * turn while all is calm and while rank 1 holds rank 0 past its budget for unexpected messages. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { WINDOW = 64, LONGEST = 4096, ROUNDS = 7, FLOOD = 1000, FLOOD_LEN = 100000 };
enum { STREAM, ACKNOWLEDGE, FLOODING, MARK };

static int rank;

/* Nanoseconds for each message of a stream. */
static double stream(int len, int windows) {
    static char bytes[WINDOW][LONGEST];
    MPI_Request requests[WINDOW];
    double start = 0;
    for (int window = -windows / 4; window < windows; window++) {
        if (window == 0) start = MPI_Wtime();
        for (int i = 0; i < WINDOW; i++) {
            if (rank == 2) MPI_Isend(bytes[i], len, MPI_CHAR, 0, STREAM, WORLD, &requests[i]);
            if (rank == 0) MPI_Irecv(bytes[i], len, MPI_CHAR, 2, STREAM, WORLD, &requests[i]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        if (rank == 0) MPI_Send(NULL, 0, MPI_CHAR, 2, ACKNOWLEDGE, WORLD);
        if (rank == 2) MPI_Recv(NULL, 0, MPI_CHAR, 0, ACKNOWLEDGE, WORLD, MPI_STATUS_IGNORE);
    }
    return (MPI_Wtime() - start) * 1e9 / windows / WINDOW;
}

/* Rank 1 sleeps between its looks, so that it takes no core from the two that are measured. */
static void meet(void) {
    MPI_Request request;
    MPI_Ibarrier(WORLD, &request);
    for (int done = 0; !done; rank == 1 ? usleep(5000) : 0)
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

static double measure(int len, int floods) {
    static char bytes[FLOOD_LEN];
    static MPI_Request requests[FLOOD];
    int count = floods ? FLOOD : 0;
    for (int i = 0; rank == 1 && i < count; i++)
        MPI_Isend(bytes, FLOOD_LEN, MPI_CHAR, 0, FLOODING, WORLD, &requests[i]);
    if (rank == 1) MPI_Send(NULL, 0, MPI_CHAR, 0, MARK, WORLD);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_CHAR, 1, MARK, WORLD, MPI_STATUS_IGNORE);
    meet();
    double ns = rank == 1 ? 0 : stream(len, len < 1024 ? 8000 : 1500);
    meet();
    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Recv(bytes, FLOOD_LEN, MPI_CHAR, 1, FLOODING, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    return ns;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    for (int len = 8; len <= LONGEST; len *= 512) {
        double times[2][ROUNDS];
        for (int turn = 0; turn < 2 * ROUNDS; turn++)
            times[turn % 2][turn / 2] = measure(len, turn % 2);
        for (int floods = 0; floods < 2; floods++)
            qsort(times[floods], ROUNDS, sizeof(double), ascending);
        double calm = times[0][ROUNDS / 2], flooded = times[1][ROUNDS / 2];
        if (rank == 0)
            printf("a stream of %d bytes: %.0f ns when calm, %.0f beside a flood, ratio %.2f\n", len,
                   calm, flooded, flooded / calm);
    }
    return MPI_Finalize();
}
