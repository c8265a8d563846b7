// Diffusion on a periodic domain, which is divided among the ranks in two dimensions.
// Usage: stencil [STEPS]

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stencil.h"

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count) {
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}

static void diffuse(row *u) {
    static row next[NJ + 2];
    for (int j = 1; j <= NJ; j++) {
        for (int i = 1; i <= NI; i++) {
            for (int k = 0; k < NK; k++) {
                double around = u[j][i - 1][k] + u[j][i + 1][k] + u[j - 1][i][k] + u[j + 1][i][k];
                next[j][i][k] = u[j][i][k] + (around - 4 * u[j][i][k]) / 1024;
            }
        }
    }
    for (int j = 1; j <= NJ; j++) memcpy(u[j][1], next[j][1], NI * sizeof u[j][1]);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int steps = argc > 1 ? atoi(argv[1]) : 2000, rank, size, shape[2] = {0, 0}, neighbours[4];
    double *exchanging = steps > 0 ? calloc(steps, 2 * sizeof(double)) : NULL;
    if (!exchanging) return MPI_Abort(MPI_COMM_WORLD, 2);
    double *stepping = exchanging + steps;

    MPI_Comm grid;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Dims_create(size, 2, shape);
    MPI_Cart_create(MPI_COMM_WORLD, 2, shape, (int[]){1, 1}, 0, &grid);
    MPI_Cart_shift(grid, 0, 1, &neighbours[WEST], &neighbours[EAST]);
    MPI_Cart_shift(grid, 1, 1, &neighbours[SOUTH], &neighbours[NORTH]);

    row *u = exchange_open(neighbours);
    for (int j = 1; j <= NJ; j++) {
        for (int i = 1; i <= NI; i++) {
            for (int k = 0; k < NK; k++) u[j][i][k] = (rank + 1) * (i * i + 3 * j + k);
        }
    }
    for (int step = 0; step < steps; step++) {
        // This only keeps the wait for a slower rank out of the measurement.
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        exchange();
        exchanging[step] = MPI_Wtime() - start;
        diffuse(u);
        stepping[step] = MPI_Wtime() - start;
    }

    // A wrong halo cell on any rank changes this.
    double own = 0, checksum;
    for (int j = 1; j <= NJ; j++) {
        for (int i = 1; i <= NI; i++) {
            for (int k = 0; k < NK; k++) own += u[j][i][k] * u[j][i][k];
        }
    }
    MPI_Reduce(&own, &checksum, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("checksum %.10e, exchange %.2f us, step %.2f us\n", checksum,
               1e6 * median(exchanging, steps), 1e6 * median(stepping, steps));
    }
    free(exchanging);
    exchange_close();
    MPI_Comm_free(&grid);
    return MPI_Finalize();
}
