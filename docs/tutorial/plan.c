// The exchange as a halo plan. The rest of the program goes on using MPI.

#include <mpi.h>
#include <stdio.h>

#include <taglane.h>

#include "stencil.h"

static taglane_worker worker;
static taglane_halo plan;

static void check(int code) {
    if (code == TAGLANE_OK) return;
    fprintf(stderr, "stencil: %s\n", taglane_error_message());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static int all_gather(void *context, const void *mine, size_t len, void *all) {
    (void)context;
    return MPI_Allgather(mine, (int)len, MPI_BYTE, all, (int)len, MPI_BYTE, MPI_COMM_WORLD);
}

static taglane_comm join(void) {
    taglane_worker_options options = {.struct_size = sizeof options, .all_gather = all_gather};
    taglane_comm world;
    MPI_Comm_rank(MPI_COMM_WORLD, &options.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &options.size);
    check(taglane_worker_open(&options, &worker));
    check(taglane_worker_world(worker, &world));
    return world;
}

row *exchange_open(const int peers[4]) {
    taglane_grid grid = {.struct_size = sizeof grid,
                         .levels = NK, .interior = {NI, NJ}, .halo = {1, 1},
                         .west = peers[WEST], .east = peers[EAST],
                         .south = peers[SOUTH], .north = peers[NORTH]};
    taglane_field field = {.cells = NULL, .cell_size = sizeof(double)};
    check(taglane_halo_open(join(), &grid, &field, 1, 0, TAGLANE_FOREVER, &plan));
    return field.cells;
}

void exchange(void) {
    check(taglane_halo_start(plan, 0, 1));
    check(taglane_halo_finish(plan, TAGLANE_FOREVER));
}

void exchange_close(void) {
    check(taglane_halo_close(&plan));
    check(taglane_worker_close(&worker));
}
