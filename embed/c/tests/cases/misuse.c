// Wrong arguments and stale handles.
#include <pthread.h>

#include "harness.h"

#define NULL_POINTER(call) FAILS(call, INVALID, "null pointer")

CASE(null_pointers_are_errors) {
    taglane_request request = {0};
    taglane_message message = {0};
    taglane_lane lane = {0};
    taglane_halo halo;
    taglane_window window = {0};
    size_t count;
    NULL_POINTER(taglane_worker_open(NULL, NULL));
    NULL_POINTER(taglane_worker_close(NULL));
    NULL_POINTER(taglane_worker_world(worker, NULL));
    NULL_POINTER(taglane_worker_descriptor(worker, NULL));
    NULL_POINTER(taglane_worker_report(worker, NULL));
    NULL_POINTER(taglane_worker_counters(worker, NULL, NULL));
    NULL_POINTER(taglane_worker_gone_ranks(worker, NULL, 1, &count));
    NULL_POINTER(taglane_worker_gone_ranks(worker, NULL, 0, NULL));
    NULL_POINTER(taglane_comm_rank(world, NULL));
    NULL_POINTER(taglane_comm_size(world, NULL));
    NULL_POINTER(taglane_comm_job_rank(world, 0, NULL));
    NULL_POINTER(taglane_comm_duplicate(world, NULL));
    NULL_POINTER(taglane_comm_split(world, 0, 0, NULL));
    NULL_POINTER(taglane_comm_free(NULL));
    NULL_POINTER(taglane_send(world, NULL, 1, 0, 0, NULL));
    NULL_POINTER(taglane_recv(world, NULL, 1, 0, 0, NULL, NULL));
    NULL_POINTER(taglane_sendrecv(world, "", 1, 0, 0, NULL, NULL, 1, 0, 0, NULL, NULL));
    NULL_POINTER(taglane_isend(world, "", 1, 0, 0, NULL, NULL));
    NULL_POINTER(taglane_irecv(world, NULL, 1, 0, 0, NULL, &request));
    NULL_POINTER(taglane_send_init(world, NULL, 1, 0, 0, NULL, &request));
    NULL_POINTER(taglane_recv_init(world, NULL, 0, 0, 0, NULL, NULL));
    NULL_POINTER(taglane_mprobe(world, 0, 0, FOREVER, NULL, NULL));
    NULL_POINTER(taglane_mrecv(NULL, NULL, 0, NULL, NULL));
    NULL_POINTER(taglane_imrecv(&message, NULL, 0, NULL, NULL));
    NULL_POINTER(taglane_message_free(NULL));
    NULL_POINTER(taglane_start_all(NULL, 1));
    NULL_POINTER(taglane_request_free(NULL));
    NULL_POINTER(taglane_wait(NULL, FOREVER, NULL));
    NULL_POINTER(taglane_wait_all(NULL, 1, FOREVER, NULL));
    NULL_POINTER(taglane_wait_any(&request, 1, FOREVER, NULL, NULL));
    NULL_POINTER(taglane_wait_some(&request, 1, FOREVER, &count, NULL, NULL));
    NULL_POINTER(taglane_lane_open(world, 8, 0, 0, 0, NULL, NULL));
    NULL_POINTER(taglane_lane_acquire(lane, FOREVER, NULL));
    NULL_POINTER(taglane_lane_receive(lane, FOREVER, NULL, NULL));
    NULL_POINTER(taglane_lane_close(NULL));
    NULL_POINTER(taglane_halo_open(world, NULL, NULL, 0, 0, FOREVER, &halo));
    NULL_POINTER(taglane_halo_close(NULL));
    NULL_POINTER(taglane_window_open(world, NULL, 8, NULL));
    NULL_POINTER(taglane_put(window, NULL, 1, 0, 0, 0, NULL));
    NULL_POINTER(taglane_window_close(NULL));
}

CASE(wrong_numbers_are_errors_that_name_them) {
    char data[8] = {0};
    int job_rank;
    taglane_request request = {1};
    FAILS(taglane_send(world, data, 8, size, 0, NULL), INVALID, "is not in a communicator");
    FAILS(taglane_comm_job_rank(world, size, &job_rank), INVALID, "is not in a communicator");
    FAILS(taglane_send(world, data, 8, -1, 0, NULL), INVALID, "rank -1");
    FAILS(taglane_recv(world, data, 8, -1, 0, NULL, NULL), INVALID, "rank -1");
    FAILS(taglane_send(world, data, 8, TAGLANE_ANY, 0, NULL), INVALID, "TAGLANE_ANY");
    FAILS(taglane_send(world, data, 8, 0, TAGLANE_MAX_TAG + 1, NULL), INVALID, "8388607");
    FAILS(taglane_irecv(world, data, 8, 0, -1, NULL, &request), INVALID, "tag -1");
    CHECK(!request.id && taglane_error_rank() == TAGLANE_NULL_RANK);
    FAILS(taglane_send(world, data, SIZE_MAX, 0, 0, NULL), INVALID, "more than any memory");
    FAILS(taglane_probe(world, 0, 0, -2, NULL), INVALID, "timeout of -2");
    FAILS(taglane_comm_free(&world), INVALID, "closing its worker");

    FAILS(taglane_send(world, data, 8, 0, 0, OPTIONS(.mode = 99)), INVALID, "mode 99");
    FAILS(taglane_recv(world, data, 8, 0, 0, OPTIONS(.mode = 1), NULL), INVALID, "mode 1");
    FAILS(taglane_send(world, data, 8, 0, 0, OPTIONS(.block = 3, .stride = 4)), INVALID, "3-byte");
    FAILS(taglane_send(world, data, 8, 0, 0, OPTIONS(.block = 4)), INVALID, "stride of 0");
    FAILS(taglane_send(world, data, 8, 0, 0, OPTIONS(.stride = 4)), INVALID, "block of 0");
    FAILS(taglane_send(world, data, 8, 0, 0, OPTIONS(.block = 1, .stride = SIZE_MAX)), INVALID,
          "larger than any memory");

    OK(taglane_irecv(world, data, 8, TAGLANE_NULL_RANK, 0, NULL, &request));
    FAILS(taglane_start(request), INVALID, "persistent");
    FAILS(taglane_start_all(&request, 1), INVALID, "persistent");
    OK(taglane_request_free(&request));
}

CASE(wrong_lanes_and_plans_are_errors) {
    taglane_lane lane;
    taglane_lane_options options = {.struct_size = sizeof options, .depth = SIZE_MAX};
    FAILS(taglane_lane_open(world, 8, 0, 0, 0, &options, &lane), INVALID, "depth");
    options.depth = 0;
    options.send_rail = -1;
    FAILS(taglane_lane_open(world, 8, 0, 0, 0, &options, &lane), INVALID, "rail -1");
    FAILS(taglane_lane_open(world, SIZE_MAX, 0, 0, 0, NULL, &lane), INVALID, "");

    taglane_halo halo;
    taglane_field field = {NULL, 0};
    taglane_grid grid = {.struct_size = sizeof grid, .interior = {2, 2}};
    FAILS(taglane_halo_open(world, &grid, &field, 1, 0, FOREVER, &halo), INVALID, "no cells");
    grid.levels = 1;
    FAILS(taglane_halo_open(world, &grid, &field, 1, 0, FOREVER, &halo), INVALID, "no size");
    field.cell_size = SIZE_MAX;
    FAILS(taglane_halo_open(world, &grid, &field, 1, 0, FOREVER, &halo), INVALID, "any memory");
    grid.method = 3;
    FAILS(taglane_halo_open(world, &grid, &field, 1, 0, FOREVER, &halo), INVALID, "method 3");
}

// A struct of the first release that grows must go on accepting its size there, as taglane_options
// does. These have not grown.
CASE(the_other_structs_of_the_first_release_have_its_sizes) {
    CHECK(sizeof(taglane_worker_options) == 40 && sizeof(taglane_counters) == 176);
    CHECK(sizeof(taglane_lane_options) == 40 && sizeof(taglane_grid) == 72);
    CHECK(sizeof(taglane_status) == 24 && sizeof(taglane_field) == 16);
}

CASE(a_program_can_set_the_last_error) {
    CHECK(taglane_error_set(99, "the first and the second") == 99);
    FAILS(taglane_error_set(TAGLANE_ERROR_BUSY, taglane_error_message() + 14), BUSY, "");
    CHECK(!strcmp(taglane_error_message(), "the second"));
    char *endless = calloc(5000, 1);
    taglane_error_set(1, memset(endless, 'x', 4999));
    CHECK(strlen(taglane_error_message()) == 2047);
    free(endless);
    taglane_error_set(1, NULL);
    CHECK(!*taglane_error_message() && taglane_error_rank() == TAGLANE_NULL_RANK);
}

CASE(structs_of_a_later_header_work_unless_they_ask_for_more) {
    struct {
        taglane_options known;
        uint64_t later;
    } options = {{0}, 0};
    FAILS(taglane_send(world, NULL, 0, TAGLANE_NULL_RANK, 0, &options.known), INVALID,
          "sizeof(taglane_options)");
    options.known.struct_size = sizeof options;
    OK(taglane_send(world, NULL, 0, TAGLANE_NULL_RANK, 0, &options.known));
    options.later = 1;
    FAILS(taglane_send(world, NULL, 0, TAGLANE_NULL_RANK, 0, &options.known), INVALID, "version");

    struct {
        taglane_counters known;
        uint64_t later;
    } counters = {{.struct_size = sizeof counters}, 1};
    OK(taglane_worker_counters(worker, NULL, &counters.known));
    CHECK(counters.later == 0 && counters.known.struct_size == sizeof counters);
}

CASE(a_stale_handle_never_names_another_object) {
    taglane_request request, copy;
    OK(taglane_irecv(world, NULL, 0, TAGLANE_NULL_RANK, 0, NULL, &request));
    copy = request;
    OK(taglane_wait(&request, FOREVER, NULL));
    FAILS(taglane_wait(&request, FOREVER, NULL), STALE, "request handle is null");
    OK(taglane_irecv(world, NULL, 0, TAGLANE_NULL_RANK, 0, NULL, &request));
    FAILS(taglane_cancel(copy), STALE, "freed already");
    FAILS(taglane_request_free(&copy), STALE, "freed already");
    taglane_request both[2] = {request, copy};
    FAILS(taglane_wait_all(both, 2, FOREVER, NULL), STALE, "freed already");
    OK(taglane_wait(&request, FOREVER, NULL));

    uint64_t made_up[] = {0, 1, UINT64_MAX, worker.id, copy.id};
    for (size_t i = 0; i < LENGTH(made_up); i++) {
        FAILS(taglane_comm_barrier((taglane_comm){made_up[i]}), STALE, "communicator");
    }
}

static int gather_alone(void *context, const void *mine, size_t len, void *all) {
    (void)context;
    memcpy(all, mine, len);
    return 0;
}

static const taglane_worker_options ALONE = {
    .struct_size = sizeof ALONE, .all_gather = gather_alone, .size = 1};

static void *use_the_main_threads_world(void *unused) {
    // With a worker of its own, this thread has the same slots in use as the main one.
    taglane_worker own;
    OK(taglane_worker_open(&ALONE, &own));
    FAILS(taglane_comm_barrier(world), STALE, "another thread");
    OK(taglane_worker_close(&own));
    return unused;
}

CASE(another_threads_handle_is_an_error) {
    pthread_t thread;
    NULL_POINTER(taglane_comm_free(NULL));
    CHECK(pthread_create(&thread, NULL, use_the_main_threads_world, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK(strstr(taglane_error_message(), "`comm` is a null pointer"));
}

CASE(closing_a_worker_frees_its_handles_and_no_others) {
    taglane_worker other, copy;
    taglane_comm comm;
    taglane_request requests[2];
    taglane_message message;
    taglane_lane lane;
    taglane_halo halo;
    taglane_window window;
    taglane_grid grid = {
        .struct_size = sizeof grid, .levels = 1, .interior = {2, 2}, .halo = {1, 1}};
    taglane_field field = {NULL, 8};
    char *memory = calloc(64, 1);
    OK(taglane_worker_open(&ALONE, &other));
    OK(taglane_worker_world(other, &comm));
    OK(taglane_irecv(comm, memory, 8, 0, 1, NULL, &requests[0]));
    OK(taglane_irecv(world, NULL, 0, TAGLANE_NULL_RANK, 0, NULL, &requests[1]));
    FAILS(taglane_wait_all(requests, 2, FOREVER, NULL), INVALID, "different workers");
    OK(taglane_send(comm, "", 1, 0, 2, NULL));
    OK(taglane_mprobe(comm, 0, 2, FOREVER, &message, NULL));
    OK(taglane_lane_open(comm, 8, 0, 0, 0, NULL, &lane));
    OK(taglane_halo_open(comm, &grid, &field, 1, 0, FOREVER, &halo));
    OK(taglane_halo_start(halo, 0, 1));
    OK(taglane_window_open(comm, memory + 32, 32, &window));

    copy = other;
    OK(taglane_worker_close(&other));
    free(memory);
    FAILS(taglane_worker_close(&other), STALE, "worker handle is null");
    FAILS(taglane_worker_progress(copy, NULL), STALE, "worker");
    FAILS(taglane_send(comm, "", 1, 0, 2, NULL), STALE, "communicator");
    FAILS(taglane_wait(&requests[0], FOREVER, NULL), STALE, "request");
    FAILS(taglane_message_free(&message), STALE, "message");
    FAILS(taglane_lane_release(lane), STALE, "lane");
    FAILS(taglane_halo_finish(halo, FOREVER), STALE, "halo plan");
    FAILS(taglane_window_fence(window), STALE, "window");
    OK(taglane_wait(&requests[1], FOREVER, NULL));
}
