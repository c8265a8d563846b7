// Grids of ranks, and halo plans of subdomains and meshes.
#include "harness.h"

CASE(a_grid_of_ranks_is_factored_and_walked) {
    taglane_cartesian grid = {
        .struct_size = sizeof grid, .axis_count = 3, .shape = {0, 0, 2}, .periodic = {1}};
    int at[3], found, beside[2];
    size_t first, len;
    FAILS(taglane_cartesian_coordinates(&grid, 0, at), INVALID, "not been factored");
    FAILS(taglane_cartesian_factor(&grid, 9), INVALID, "9 ranks do not form a grid of [0, 0, 2]");
    OK(taglane_cartesian_factor(&grid, 12));
    CHECK(grid.shape[0] == 3 && grid.shape[1] == 2 && grid.shape[2] == 2 && grid.shape[3] == 0);
    OK(taglane_cartesian_coordinates(&grid, 5, at));
    CHECK(at[0] == 1 && at[1] == 0 && at[2] == 1);
    OK(taglane_cartesian_rank(&grid, (int[]){-1, 1, 0}, &found));
    CHECK(found == 10);
    OK(taglane_cartesian_neighbours(&grid, 5, 1, beside));
    CHECK(beside[0] == TAGLANE_NULL_RANK && beside[1] == 7);
    OK(taglane_cartesian_part(&grid, 11, 0, 100, &first, &len));
    CHECK(first == 66 && len == 34);
    FAILS(taglane_cartesian_coordinates(&grid, 12, at), INVALID, "rank 12");
    FAILS(taglane_cartesian_neighbours(&grid, 0, 3, beside), INVALID, "axis 3");
    FAILS(taglane_cartesian_factor(NULL, 1), INVALID, "null");
    grid.axis_count = 8;
    FAILS(taglane_cartesian_factor(&grid, 12), INVALID, "8 axes");
}

enum { WHOLE = 7, PAD = 2 };

// The value of a cell of a periodic cube, or zero for padding. `beyond` counts its halo axes.
static int value_at(const taglane_subdomain *part, const size_t *first, size_t cell, int *beyond) {
    int value = 0;
    *beyond = 0;
    for (int n = 0; n < 3; n++) {
        int number = part->order == TAGLANE_COLUMN_MAJOR ? n : 2 - n;
        const taglane_axis *axis = &part->axes[number];
        size_t extent = axis->padding[0] + axis->len + 2;
        int at = (int)(cell % extent) - (int)axis->padding[0] - 1;
        cell /= extent;
        if (at < -1) return 0;
        *beyond += at < 0 || at >= (int)axis->len;
        value = value * WHOLE + ((int)first[number] + at + WHOLE) % WHOLE;
    }
    return value + 1;
}

CASE(a_padded_cube_gets_its_edges_and_corners_in_either_order) {
    taglane_cartesian ranks = {.struct_size = sizeof ranks, .axis_count = 3, .periodic = {1, 1, 1}};
    OK(taglane_cartesian_factor(&ranks, size));
    for (int reach = 0; reach <= 3; reach++) {
        taglane_subdomain part = {.struct_size = sizeof part,
                                  .axis_count = 3,
                                  .order = reach % 2,
                                  .reach = reach,
                                  .method = reach % 3};
        size_t first[3], cells = 1;
        for (size_t n = 0; n < 3; n++) {
            taglane_axis *axis = &part.axes[n];
            *axis = (taglane_axis){.halo = 1, .is_split = 1, .rails = {1, 2}};
            axis->padding[0] = (n + (size_t)rank) % 2 * PAD;
            OK(taglane_cartesian_part(&ranks, rank, n, WHOLE, &first[n], &axis->len));
            OK(taglane_cartesian_neighbours(&ranks, rank, n, axis->neighbours));
            cells *= axis->padding[0] + axis->len + 2;
        }
        taglane_field field = {NULL, sizeof(int)};
        taglane_halo halo;
        OK(taglane_halo_open_subdomain(world, &part, &field, 1, 10 + reach, FOREVER, &halo));
        int *values = field.cells, beyond, method;
        // The ranks of a small job lie along the first axis.
        OK(taglane_halo_method(halo, (int[]){-1, 0, 0}, 3, &method));
        CHECK(part.method ? method == part.method : method >= TAGLANE_HALO_DIRECT);
        OK(taglane_halo_method(halo, (int[]){0, 0, 1}, 3, &method));
        CHECK((method == TAGLANE_HALO_NO_FACE) == (ranks.shape[2] == 1));
        FAILS(taglane_halo_method(halo, (int[]){257}, 1, &method), INVALID, "[257]");
        FAILS(taglane_halo_method(halo, (int[5]){1}, 5, &method), INVALID, "5 steps");
        for (size_t cell = 0; cell < cells; cell++) {
            int value = value_at(&part, first, cell, &beyond);
            if (!beyond) values[cell] = value;
        }
        OK(taglane_halo_start(halo, 0, 1));
        OK(taglane_halo_finish(halo, FOREVER));
        for (size_t cell = 0; cell < cells; cell++) {
            int value = value_at(&part, first, cell, &beyond);
            CHECK(values[cell] == (beyond <= (reach ? reach : 1) ? value : 0));
        }
        OK(taglane_halo_close(&halo));
    }
}

CASE(a_wrong_subdomain_is_refused) {
    taglane_subdomain part = {.struct_size = sizeof part, .axis_count = 1, .axes = {{.len = 2}}};
    taglane_halo halo;
#define REFUSED(words)                                                                             \
    FAILS(taglane_halo_open_subdomain(world, &part, NULL, 0, 0, FOREVER, &halo), INVALID, words)
    REFUSED("0 are split");
    part.axes[0].halo = 1;
    REFUSED("is not split");
    part.axes[0].is_split = part.axes[0].rails[1] = 1;
    REFUSED("one rail");
    part.order = 2;
    REFUSED("order 2");
    part.axis_count = 8;
    REFUSED("8 axes");
}

CASE(a_mesh_fills_its_ghosts_and_sums_them_back) {
    uint64_t owned[2] = {100 + (uint64_t)rank, (uint64_t)rank};
    uint64_t ghosts[3] = {(uint64_t)left, 100 + (uint64_t)right, 0};
    taglane_mesh mesh = {sizeof mesh, owned, 2, ghosts, 3};
    double force[5][2] = {{100 + rank, 1}, {rank, 1}};
    taglane_field field = {force, sizeof *force};
    taglane_halo halo;
    OK(taglane_halo_open_mesh(world, &mesh, &field, 1, 20, FOREVER, &halo));
    OK(taglane_halo_start(halo, 0, 1));
    OK(taglane_halo_finish(halo, FOREVER));
    CHECK(force[2][0] == left && force[3][0] == 100 + right && force[4][1] == 1);
    FAILS(taglane_halo_start_sum(halo, 0, 1, -5), INVALID, "-5");
    OK(taglane_halo_start_sum(halo, 0, 1, TAGLANE_NUMBER_DOUBLE));
    OK(taglane_halo_finish(halo, FOREVER));
    CHECK(force[0][0] == 2 * (100 + rank) && force[1][1] == 2 + (rank == 0) * size);
    OK(taglane_halo_close(&halo));

    ghosts[2] = 99;
    FAILS(taglane_halo_open_mesh(world, &mesh, NULL, 0, 21, FOREVER, &halo), INVALID, "cell 99");
}
