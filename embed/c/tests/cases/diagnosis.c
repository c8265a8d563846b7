// Counters, reports, the descriptor and dead peers.
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "harness.h"

CASE(the_version_is_the_headers) { CHECK(strcmp(taglane_version(), TAGLANE_VERSION) == 0); }

CASE(counters_follow_traffic_and_queues) {
    taglane_counters before = {.struct_size = sizeof before}, after = before;
    char data[24] = {0};
    OK(taglane_worker_counters(worker, NULL, &before));
    OK(taglane_send(world, data, sizeof data, right, 1, NULL));
    OK(taglane_probe(world, left, 1, FOREVER, NULL));
    OK(taglane_worker_counters(worker, getenv("TAGLANE_TRANSPORTS"), &after));
    CHECK(after.unexpected > 0 && after.unexpected_peak >= after.unexpected && after.posted == 0);
    CHECK(after.connections > 0 && after.received_bytes >= sizeof data && after.eager_messages > 0);
    OK(taglane_worker_counters(worker, NULL, &after));
    CHECK(after.eager_messages == before.eager_messages + 1);
    CHECK(after.eager_bytes == before.eager_bytes + sizeof data);
    FAILS(taglane_worker_counters(worker, "pigeon", &after), INVALID, "pigeon");
    OK(taglane_recv(world, data, sizeof data, left, 1, NULL, NULL));
}

CASE(a_report_points_at_the_near_miss) {
    taglane_request receive;
    const char *report;
    char expected[80];
    OK(taglane_irecv(world, NULL, 0, left, 7, NULL, &receive));
    OK(taglane_send(world, NULL, 0, right, 8, NULL));
    OK(taglane_probe(world, left, 8, FOREVER, NULL));
    OK(taglane_worker_report(worker, &report));
    snprintf(expected, sizeof expected, "tag 7 from rank %d; rank %d sent tag 8", left, left);
    CHECK(strstr(report, expected));
    OK(taglane_cancel(receive));
    OK(taglane_wait(&receive, FOREVER, NULL));
    OK(taglane_recv(world, NULL, 0, left, 8, NULL, NULL));
}

CASE(the_descriptor_wakes_an_event_loop) {
    if (rank == 1) {
        usleep(30000);
        OK(taglane_send(world, &rank, sizeof rank, 0, 9, NULL));
    }
    if (rank != 0) return;
    int value = 0, code;
    taglane_request receive;
    struct pollfd watched = {.events = POLLIN};
    OK(taglane_worker_descriptor(worker, &watched.fd));
    OK(taglane_irecv(world, &value, sizeof value, 1, 9, NULL, &receive));
    for (;;) {
        OK(taglane_worker_prepare_sleep(worker));
        code = taglane_wait(&receive, TAGLANE_NOW, NULL);
        if (code != TAGLANE_ERROR_TIMEOUT) break;
        CHECK(poll(&watched, 1, 60000) == 1);
    }
    CHECK(code == TAGLANE_OK && value == 1);
}

CASE(progress_alone_moves_a_message) {
    int value = 0, busy = 0;
    taglane_request receive;
    OK(taglane_irecv(world, &value, sizeof value, rank, 10, NULL, &receive));
    OK(taglane_send(world, &size, sizeof size, rank, 10, NULL));
    while (value == 0) OK(taglane_worker_progress(worker, &busy));
    CHECK(value == size);
    OK(taglane_wait(&receive, TAGLANE_NOW, NULL));
}

#define BLAMES_RANK_2(call)                                                                        \
    (FAILS(call, PEER_GONE, "rank 2"),                                                             \
     CHECK(taglane_error_rank() == 2 && taglane_error_departure() == TAGLANE_DEPARTURE_LOST))

// Three ranks, with --keep-going.
SCRIPT(a_killed_rank_is_named) {
    taglane_lane lane;
    taglane_halo halo;
    taglane_window window;
    taglane_request request;
    taglane_status status;
    taglane_field field = {NULL, 8};
    const void *slot;
    int value = 0, gone[3];
    size_t count;
    join(NULL);
    taglane_grid grid = {.struct_size = sizeof grid,
                         .levels = 1,
                         .interior = {2, 2},
                         .halo = {1, 0},
                         .west = rank == 2 ? 0 : TAGLANE_NULL_RANK,
                         .east = rank == 0 ? 2 : TAGLANE_NULL_RANK,
                         .south = TAGLANE_NULL_RANK,
                         .north = TAGLANE_NULL_RANK};
    OK(taglane_lane_open(world, 8, right, left, 0, NULL, &lane));
    OK(taglane_lane_connect(lane, FOREVER));
    OK(taglane_halo_open(world, &grid, &field, 1, 0, FOREVER, &halo));
    taglane_departed departed = {0};
    FAILS(taglane_comm_next_departure(world, -2, &departed), INVALID, "timeout");
    OK(taglane_lane_slot_len(lane, &count));
    CHECK(count == 8);
    void *cells;
    FAILS(taglane_halo_cells(halo, 1, &cells), INVALID, "only 1 fields");
    OK(taglane_halo_cells(halo, 0, &cells));
    CHECK(cells == field.cells);
    OK(taglane_halo_field_count(halo, &count));
    CHECK(count == 1 && taglane_error_departure() == TAGLANE_DEPARTURE_NONE);
    OK(taglane_window_open(world, NULL, 8, &window));
    if (rank == 2) {
        for (int i = 0; i < 2; i++) OK(taglane_recv(world, NULL, 0, i, 0, NULL, NULL));
        OK(taglane_send(world, &rank, sizeof rank, 0, 1, NULL));
        raise(SIGKILL);
    }
    OK(taglane_irecv(world, NULL, 0, 2, 2, NULL, &request));
    OK(taglane_send(world, NULL, 0, 2, 0, NULL));
    BLAMES_RANK_2(taglane_wait(&request, FOREVER, &status));
    CHECK(status.error == TAGLANE_ERROR_PEER_GONE && !request.id);
    BLAMES_RANK_2(taglane_send(world, NULL, 0, 2, 0, NULL));
    BLAMES_RANK_2(taglane_put(window, "", 1, 2, 0, TAGLANE_NO_TAG, NULL));
    OK(taglane_worker_gone_ranks(worker, gone, LENGTH(gone), &count));
    CHECK(count == 1 && gone[0] == 2);
    if (rank == 0) {
        OK(taglane_recv(world, &value, sizeof value, 2, 1, NULL, NULL));
        CHECK(value == 2);
        BLAMES_RANK_2(taglane_lane_receive(lane, FOREVER, &slot, NULL));
        int code = taglane_halo_start(halo, 0, 1);
        BLAMES_RANK_2(code == TAGLANE_OK ? taglane_halo_finish(halo, FOREVER) : code);
    }
    BLAMES_RANK_2(taglane_window_close(&window));
    OK(taglane_sendrecv(world, &rank, sizeof rank, 1 - rank, 3, NULL, &value, sizeof value,
                        1 - rank, 3, NULL, NULL));
    CHECK(value == 1 - rank);
    printf("rank %d carried on\n", rank);
}

// Two ranks. The setting makes rank 0 print a report before it gives up.
SCRIPT(a_stall_is_reported) {
    const char *settings[] = {"TAGLANE_STALL_REPORT=400ms", NULL};
    taglane_worker_options options = {.struct_size = sizeof options, .settings = settings};
    join(&options);
    if (rank == 0) {
        taglane_request receive;
        OK(taglane_probe(world, 1, 8, FOREVER, NULL));
        OK(taglane_irecv(world, NULL, 0, 1, 7, NULL, &receive));
        // A report takes several of the checks that come every 100 ms, and each wait has one.
        for (int i = 0; i < 12; i++) FAILS(taglane_wait(&receive, 110 * MILLISECOND, NULL), TIMEOUT, "");
    } else {
        OK(taglane_send(world, NULL, 0, 0, 8, NULL));
    }
    OK(taglane_comm_barrier(world));
}
