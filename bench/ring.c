/* A token that goes round all ranks, to time waiting when there are more ranks than cores.
 * Prints "ring-Nranks nanoseconds" for one hop, as the median of ROUNDS timed rounds.
 */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 9, LAPS = 500 };

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void take(int from, uint64_t expected) {
    uint64_t token;
    MPI_Recv(&token, 8, MPI_BYTE, from, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (token != expected) MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    int rank, size, rounds = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int left = (rank + size - 1) % size, right = (rank + 1) % size;
    uint64_t hops = rank;
    double ns[ROUNDS + 1], spent = 0; /* round 0 warms up */
    while (rounds <= ROUNDS && (rounds < 2 || spent < 1.0)) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int lap = 0; lap < LAPS; lap++) {
            if (rank != 0) take(left, hops);
            uint64_t token = hops + 1;
            MPI_Send(&token, 8, MPI_BYTE, right, 1, MPI_COMM_WORLD);
            hops += size;
            if (rank == 0) take(left, hops);
        }
        double elapsed = MPI_Wtime() - start;
        ns[rounds++] = elapsed * 1e9 / (LAPS * size);
        spent += elapsed;
        MPI_Bcast(&spent, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    }
    qsort(ns + 1, rounds - 1, sizeof *ns, ascending);
    if (rank == 0) printf("ring-%dranks %.1f\n", size, ns[1 + (rounds - 1) / 2]);
    MPI_Finalize();
    return 0;
}
