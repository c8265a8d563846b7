// Lanes, halo plans and windows.
#include "harness.h"

static taglane_counters counters(void) {
    taglane_counters now = {.struct_size = sizeof now};
    OK(taglane_worker_counters(worker, NULL, &now));
    return now;
}

static void pass_slots(taglane_lane lane, size_t slot_len) {
    taglane_counters before = counters();
    for (int step = 0; step < 20; step++) {
        void *out;
        const void *in;
        size_t len;
        OK(taglane_lane_acquire(lane, FOREVER, &out));
        memset(out, step * size + rank, slot_len);
        OK(taglane_lane_publish(lane, slot_len - (size_t)step));
        OK(taglane_lane_receive(lane, FOREVER, &in, &len));
        CHECK(len == slot_len - (size_t)step);
        CHECK(((const unsigned char *)in)[len - 1] == step * size + left);
        OK(taglane_lane_release(lane));
    }
    OK(taglane_lane_flush(lane));
    OK(taglane_lane_flush_timeout(lane, TAGLANE_NOW));
    OK(taglane_lane_flush_timeout(lane, FOREVER));
    FAILS(taglane_lane_flush_timeout(lane, -5), INVALID, "-5 ns");
    CHECK(counters().lane_messages == before.lane_messages + 20);
    CHECK(counters().lane_bytes > before.lane_bytes + 19 * slot_len);
}

CASE(a_lane_carries_slots_until_it_closes) {
    taglane_lane lane;
    const void *in;
    OK(taglane_lane_open(world, 4096, right, left, 1, NULL, &lane));
    pass_slots(lane, 4096);
    FAILS(taglane_lane_publish(lane, 1), INVALID, "");
    FAILS(taglane_lane_receive(lane, TAGLANE_NOW, &in, NULL), TIMEOUT, "");
    OK(taglane_comm_barrier(world));
    if (rank == 1) {
        FAILS(taglane_lane_receive(lane, FOREVER, &in, NULL), PEER_CLOSED, "rank 0");
        CHECK(taglane_error_rank() == 0);
    }
    OK(taglane_lane_close(&lane));
    CHECK(!lane.id);
}

CASE(a_lane_uses_the_callers_memory_and_depth) {
    enum { SLOT = 256, DEPTH = 3 };
    char *from = calloc(DEPTH, SLOT), *into = calloc(DEPTH, SLOT);
    taglane_lane_options options = {.struct_size = sizeof options,
                                    .depth = DEPTH,
                                    .send_memory = from,
                                    .receive_memory = into,
                                    .send_rail = 1,
                                    .receive_rail = 2};
    taglane_lane lane;
    void *out;
    const void *in;
    OK(taglane_lane_open(world, SLOT, right, left, 2, &options, &lane));
    OK(taglane_lane_connect(lane, FOREVER));
    for (int i = 0; i < DEPTH; i++) {
        OK(taglane_lane_acquire(lane, TAGLANE_NOW, &out));
        CHECK(out == from + i * SLOT);
        OK(taglane_lane_publish(lane, SLOT));
    }
    FAILS(taglane_lane_acquire(lane, MILLISECOND, &out), TIMEOUT, "");
    OK(taglane_comm_barrier(world));
    for (int i = 0; i < DEPTH; i++) {
        OK(taglane_lane_receive(lane, FOREVER, &in, NULL));
        CHECK(in == into + i * SLOT);
        OK(taglane_lane_release(lane));
    }
    pass_slots(lane, SLOT);
    OK(taglane_comm_barrier(world));
    OK(taglane_lane_close(&lane));
    free(from);
    free(into);
}

CASE(lane_ends_that_differ_are_a_mismatch) {
    taglane_lane lane;
    OK(taglane_lane_open(world, 64 * (size_t)(rank + 1), right, left, 3, NULL, &lane));
    FAILS(taglane_lane_connect(lane, FOREVER), MISMATCH, "disagrees");
    CHECK(taglane_error_rank() == right);
    OK(taglane_comm_barrier(world));
    taglane_lane_close(&lane);
    CHECK(!lane.id);
}

enum { LEVELS = 3, NI = 4, NJ = 5, CELLS = LEVELS * (NI + 2) * (NJ + 2) };

// The value of a cell in a domain that wraps round in both directions.
static int value_at(int cell, int step) {
    int k = cell % LEVELS, i = cell / LEVELS % (NI + 2), j = cell / LEVELS / (NI + 2);
    int global_i = (rank * NI + i - 1 + size * NI) % (size * NI), global_j = (j - 1 + NJ) % NJ;
    return ((step * 100 + global_i) * 100 + global_j) * 100 + k;
}

static bool is_interior(int cell) {
    int i = cell / LEVELS % (NI + 2), j = cell / LEVELS / (NI + 2);
    return i > 0 && i <= NI && j > 0 && j <= NJ;
}

CASE(a_halo_plan_fills_fields_of_any_cell_size_by_every_method) {
    for (int method = TAGLANE_HALO_MEASURED; method <= TAGLANE_HALO_PACKED; method++) {
        taglane_grid grid = {.struct_size = sizeof grid,
                             .levels = LEVELS,
                             .interior = {NI, NJ},
                             .halo = {1, 1},
                             .west = left,
                             .east = right,
                             .south = rank,
                             .north = rank,
                             .corners = 1,
                             .method = method};
        float(*wind)[3] = calloc(CELLS, sizeof *wind);
        taglane_field fields[2] = {{NULL, sizeof(double)}, {wind, sizeof *wind}};
        taglane_halo halo;
        OK(taglane_halo_open(world, &grid, fields, 2, method, FOREVER, &halo));
        double *heat = fields[0].cells;
        CHECK(heat && heat[CELLS - 1] == 0 && fields[1].cells == wind);
        FAILS(taglane_halo_start(halo, 1, 2), INVALID, "not among");

        // The last step leaves out the first field.
        for (int step = 1; step <= 3; step++) {
            size_t first = step == 3;
            taglane_counters before = counters();
            for (int cell = 0; cell < CELLS; cell++) {
                if (is_interior(cell)) heat[cell] = wind[cell][2] = (float)value_at(cell, step);
            }
            int ready = step == 1 ? taglane_halo_ready(halo, FOREVER) : TAGLANE_ERROR_TIMEOUT;
            while (ready == TAGLANE_ERROR_TIMEOUT) ready = taglane_halo_ready(halo, TAGLANE_NOW);
            OK(ready);
            OK(taglane_halo_start(halo, first, 2 - first));
            FAILS(taglane_halo_ready(halo, TAGLANE_NOW), ACTIVE, "");
            FAILS(taglane_halo_start(halo, 0, 2), ACTIVE, "");
            OK(taglane_halo_finish(halo, step == 1 ? FOREVER : 60000 * MILLISECOND));
            CHECK(counters().halo_faces > before.halo_faces);
            CHECK(counters().halo_bytes > before.halo_bytes);
            for (int cell = 0; cell < CELLS; cell++) {
                CHECK(wind[cell][2] == value_at(cell, step));
                CHECK(heat[cell] == value_at(cell, step - (first && !is_interior(cell))));
            }
        }
        OK(taglane_halo_close(&halo));
        free(wind);
    }
}

static void use_window(void *own, size_t len) {
    taglane_window window;
    taglane_request arrival, request;
    taglane_status status;
    void *memory;
    size_t theirs;
    unsigned char *out = pattern(LARGE, rank), *in = malloc(LARGE);
    OK(taglane_window_open(world, own, len, &window));
    OK(taglane_window_memory(window, &memory));
    OK(taglane_window_len(window, right, &theirs));
    CHECK((!own || memory == own) && theirs == LARGE + (size_t)right);
    unsigned char *bytes = memory;
    taglane_counters before = counters();

    OK(taglane_notification_init(window, TAGLANE_ANY, 5, 2, &arrival));
    OK(taglane_start(arrival));
    OK(taglane_put(window, out, 100, right, 0, 5, NULL));
    OK(taglane_iput(window, out + 100, LARGE - 100, right, 100, 5, NULL, &request));
    OK(taglane_wait(&request, FOREVER, NULL));
    OK(taglane_wait(&arrival, FOREVER, &status));
    CHECK(status.source == left && status.tag == 5 && has_pattern(bytes, LARGE, left));
    size_t offset;
    OK(taglane_notification_offset(arrival, &offset));
    CHECK(offset == 100 && status.len == LARGE - 100);

    OK(taglane_start_all(&arrival, 1));
    OK(taglane_get(window, in, 100, right, 0, 5, NULL));
    OK(taglane_iget(window, in + 100, LARGE - 100, right, 100, 5, NULL, &request));
    OK(taglane_wait(&request, FOREVER, NULL));
    OK(taglane_wait(&arrival, FOREVER, NULL));
    CHECK(has_pattern(in, LARGE, rank));
    CHECK(counters().puts == before.puts + 2 && counters().put_bytes == before.put_bytes + LARGE);
    CHECK(counters().gets == before.gets + 2 && counters().get_bytes == before.get_bytes + LARGE);
    OK(taglane_request_free(&arrival));
    OK(taglane_comm_barrier(world));

    const taglane_options *alternate =
        OPTIONS(.block = 1, .stride = 2, .mode = TAGLANE_MODE_IMMEDIATE);
    int code;
    do code = taglane_put(window, "a-b-c", 3, right, 7, TAGLANE_NO_TAG, alternate);
    while (code == TAGLANE_ERROR_BUSY);
    OK(code);
    OK(taglane_window_iflush(window, right, &request));
    OK(taglane_wait(&request, FOREVER, NULL));
    OK(taglane_comm_barrier(world));
    CHECK(memcmp(bytes + 7, "abc", 3) == 0);

    for (unsigned char way = 0; way < 5; way++) {
        OK(taglane_put(window, &way, 1, right, 20u + way, TAGLANE_NO_TAG, NULL));
        if (way == 4) {
            OK(taglane_window_fence(window));
        } else {
            OK(taglane_window_flush(window, way & 1 ? right : TAGLANE_ANY,
                                    way & 2 ? FOREVER : 60000 * MILLISECOND));
            OK(taglane_comm_barrier(world));
        }
        CHECK(bytes[20 + way] == way);
    }

    FAILS(taglane_put(window, out, 2, right, theirs - 1, TAGLANE_NO_TAG, NULL), INVALID, "outside");
    FAILS(taglane_get(window, in, 2, right, SIZE_MAX, TAGLANE_NO_TAG, NULL), INVALID, "outside");
    FAILS(taglane_put(window, out, 2, size, 0, TAGLANE_NO_TAG, NULL), INVALID, "is not in");
    FAILS(taglane_put(window, out, 2, right, 0, -1, NULL), INVALID, "tag -1");
    FAILS(taglane_put(window, out, 2, right, 0, 0, OPTIONS(.mode = TAGLANE_MODE_READY)), INVALID,
          "mode");
    OK(taglane_window_close(&window));
    free(in);
    free(out);
}

CASE(a_window_of_the_librarys_memory_takes_notified_accesses) {
    use_window(NULL, LARGE + (size_t)rank);
}

CASE(a_window_of_the_callers_memory_takes_notified_accesses) {
    size_t len = LARGE + (size_t)rank;
    void *own = calloc(len, 1);
    use_window(own, len);
    free(own);
}
