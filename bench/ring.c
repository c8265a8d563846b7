/* A token that goes round eight ranks, to time waiting when there are more ranks than cores. An
 * operation is one hop. See harness.h.
 */
#include "harness.h"

static void take(size_t bytes, uint64_t hops) {
    MPI_Recv(in, bytes, MPI_BYTE, (rank + ranks - 1) % ranks, 1, WORLD, MPI_STATUS_IGNORE);
    check(in, bytes, hops);
}

static long ring(size_t bytes, int laps) {
    for (int lap = 0; lap < laps; lap++, serial += ranks) {
        if (rank != 0) take(bytes, serial + rank);
        stamp(out, bytes, serial + rank + 1);
        MPI_Send(out, bytes, MPI_BYTE, (rank + 1) % ranks, 1, WORLD);
        if (rank == 0) take(bytes, serial + ranks);
    }
    return (long)laps * ranks;
}

static const struct test_case CASE = {"ring-8ranks", ring, 8, 500};

int main(int argc, char **argv) { return run_cases(&CASE, 1, argc, argv); }
