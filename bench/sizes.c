/* The yardstick's ping-pong at many sizes, on and just past each power of two and halfway to the
 * next, where a protocol switch would show. Prints "bytes nanoseconds" for each.
 */
#define main yardstick_main
#include "yardstick.c"
#undef main

static void time_size(size_t bytes) {
    double ns[ROUNDS];
    int repeats = 2 + (int)(2000000 / (bytes + 1000));
    pingpong(bytes, repeats);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Barrier(WORLD);
        double start = MPI_Wtime();
        long operations = pingpong(bytes, repeats);
        ns[round] = (MPI_Wtime() - start) * 1e9 / operations;
    }
    qsort(ns, ROUNDS, sizeof *ns, ascending);
    if (rank == 0) printf("%zu %.1f\n", bytes, ns[ROUNDS / 2]);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    peer = 1 - rank;
    out = aligned_alloc(4096, MAX_BYTES);
    in = aligned_alloc(4096, MAX_BYTES);
    if (!out || !in) MPI_Abort(WORLD, 2);
    memset(out, 0, MAX_BYTES);
    memset(in, 0, MAX_BYTES);
    for (size_t bytes = 8; bytes < MAX_BYTES; bytes *= 2) {
        time_size(bytes);
        if (bytes >= 32) time_size(bytes + 8);
        if (bytes >= 16) time_size(bytes + bytes / 2);
    }
    time_size(MAX_BYTES);
    MPI_Finalize();
    return 0;
}
