/* What a rank of a crowded node costs: its memory and processor time after one exchange of 1 KiB
 * with every other rank. It prints the means over all ranks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LEN = 1024 };

static double cpu_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

/* A field in KiB of a file in /proc. */
static double field(const char *path, const char *name) {
    char line[256];
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, name, strlen(name)) == 0) return fclose(file), atof(line + strlen(name));
    return MPI_Abort(MPI_COMM_WORLD, 1);
}

static void exchange(int rank, int size) {
    char *out = malloc((size_t)size * LEN), *in = calloc((size_t)size, LEN);
    MPI_Request *requests = calloc(2 * (size_t)size, sizeof(MPI_Request));
    memset(out, rank, (size_t)size * LEN);
    for (int step = 0; step < size; step++) {
        int from = (rank + size - step) % size, to = (rank + step) % size;
        MPI_Irecv(in + from * LEN, LEN, MPI_CHAR, from, 1, MPI_COMM_WORLD, &requests[2 * step]);
        MPI_Isend(out + to * LEN, LEN, MPI_CHAR, to, 1, MPI_COMM_WORLD, &requests[2 * step + 1]);
    }
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
    for (int at = 0; at < size * LEN; at++)
        if (in[at] != (char)(at / LEN)) MPI_Abort(MPI_COMM_WORLD, 1);
    free(out), free(in), free(requests);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    double started = cpu_ms();
    exchange(rank, size);
    MPI_Barrier(MPI_COMM_WORLD);
    double ended = cpu_ms(), sums[3];
    double memory = field("/proc/self/smaps_rollup", "Pss:") + field("/proc/self/status", "VmPTE:");
    /* No rank may leave before all have measured, or its share of the libraries would move. */
    MPI_Allreduce((double[]){memory, ended - started, ended}, sums, 3, MPI_DOUBLE, MPI_SUM,
                  MPI_COMM_WORLD);
    if (rank == 0) printf("node %f %f %f\n", sums[0] / size, sums[1] / size, sums[2] / size);
    return MPI_Finalize();
}
