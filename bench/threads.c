/* Two threads of a rank send at once, under MPI_THREAD_MULTIPLE. See harness.h. */
#include "harness.h"

#include <pthread.h>

enum { THREADS = 2, WINDOW = 64 };

struct sender {
    pthread_t thread;
    int tag, windows;
    size_t bytes;
};

static void *send_windows(void *argument) {
    const struct sender *own = argument;
    uint64_t *words = out + own->tag * (MAX_BYTES / THREADS / 8), next = serial;
    MPI_Request requests[WINDOW];
    for (int i = 0; i < own->windows; i++) {
        for (int w = 0; w < WINDOW; w++) {
            stamp(words + w * own->bytes / 8, own->bytes, ++next);
            MPI_Isend(words + w * own->bytes / 8, own->bytes, MPI_BYTE, peer, own->tag, WORLD, &requests[w]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        MPI_Recv(NULL, 0, MPI_BYTE, peer, own->tag, WORLD, MPI_STATUS_IGNORE);
    }
    return NULL;
}

/* One thread takes the messages as they come, and acknowledges each sender's windows. */
static void receive_windows(size_t bytes, long messages) {
    uint64_t counts[THREADS] = {0};
    for (MPI_Status status; messages > 0; messages--) {
        MPI_Recv(in, bytes, MPI_BYTE, peer, MPI_ANY_TAG, WORLD, &status);
        uint64_t count = ++counts[status.MPI_TAG];
        check(in, bytes, serial + count);
        if (count % WINDOW == 0) MPI_Send(NULL, 0, MPI_BYTE, peer, status.MPI_TAG, WORLD);
    }
}

static long senders(size_t bytes, int repeats) {
    struct sender all[THREADS];
    long messages = (long)THREADS * WINDOW * repeats;
    for (int tag = 0; rank == 0 && tag < THREADS; tag++) {
        all[tag] = (struct sender){.tag = tag, .windows = repeats, .bytes = bytes};
        require(pthread_create(&all[tag].thread, NULL, send_windows, &all[tag]) == 0, "no thread");
    }
    for (int tag = 0; rank == 0 && tag < THREADS; tag++) pthread_join(all[tag].thread, NULL);
    if (rank == 1) receive_windows(bytes, messages);
    serial += messages;
    return messages;
}

static const struct test_case CASES[] = {
    {"senders-8", senders, 8, 1000},
    {"senders-4k", senders, 4096, 200},
};

int main(int argc, char **argv) {
    setenv("YARDSTICK_THREADS", "1", 1);
    return run_cases(CASES, sizeof CASES / sizeof *CASES, argc, argv);
}
