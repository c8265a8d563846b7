// Shared communicators and windows, and the progress thread.
#include <pthread.h>
#include <unistd.h>

#include "harness.h"

enum { THREADS = 4, ROUNDS = 20 };
// The window has a counter, a word for each thread, and then three sums.
enum { SUMS = 8 + 8 * THREADS };

static taglane_comm shared;
static taglane_window window, shared_window;

static void on_threads(void *(*body)(void *), pthread_t threads[THREADS]) {
    for (size_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, body, (void *)i));
}

static void join_all(pthread_t threads[THREADS]) {
    for (size_t i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
}

// Each thread has a tag of its own, and its messages keep their order.
static void *pass_messages(void *number) {
    int tag = (int)(size_t)number, own = 100 + tag, kept;
    OK(taglane_send(shared, &own, sizeof own, rank, own, NULL));
    FAILS(taglane_sendrecv(shared, NULL, 0, size, own, NULL, &kept, sizeof kept, rank, own, NULL, NULL),
          INVALID, "rank");
    OK(taglane_recv(shared, &kept, sizeof kept, rank, own, NULL, NULL));
    CHECK(kept == own);
    for (int round = 0; round < ROUNDS; round++) {
        size_t len = LENGTHS[round < 5 ? round : round % 3], index;
        unsigned char *out = pattern(len, rank + tag + round), *in = malloc(len + 1);
        taglane_request pair[3] = {{0}};
        taglane_status status;
        if (round % 2) {
            OK(taglane_sendrecv(shared, out, len, right, tag, NULL, in, len, left, tag, NULL, &status));
        } else {
            OK(taglane_irecv(shared, in, len, left, tag, NULL, &pair[1]));
            OK(taglane_isend(shared, out, len, right, tag, NULL, &pair[2]));
            OK(taglane_wait_any(pair, 2, FOREVER, &index, &status));
            CHECK(index == 1 && !pair[1].id);
            OK(taglane_wait_all(pair, 3, FOREVER, NULL));
        }
        CHECK(status.len == len && status.tag == tag && has_pattern(in, len, left + tag + round));
        free(out), free(in);
    }
    return NULL;
}

static void *run_threads_and_free(void *unused) {
    pthread_t threads[THREADS];
    on_threads(pass_messages, threads);
    join_all(threads);
    OK(taglane_comm_free(&shared));
    return unused;
}

// A worker of its own, so that the other cases run with no lock.
SCRIPT(threads_share_a_worker) {
    taglane_request request, both[2];
    pthread_t thread;
    int value;
    join(NULL);
    OK(taglane_comm_share(world, &shared));
    taglane_outbox outbox;
    FAILS(taglane_outbox_open(world, right, 0, &outbox), STALE, "is not shared");
    FAILS(taglane_recv(shared, &value, sizeof value, left, 9, NULL, NULL), INVALID, "own thread");
    FAILS(taglane_recv_init(shared, NULL, 0, left, 9, NULL, &request), STALE, "is shared");
    FAILS(taglane_isend(shared, NULL, 0, size, 9, NULL, &request), INVALID, "rank");
    CHECK(!request.id);
    OK(taglane_irecv(shared, &value, sizeof value, left, 9, NULL, &both[0]));
    OK(taglane_irecv(world, NULL, 0, TAGLANE_NULL_RANK, 9, NULL, &both[1]));
    FAILS(taglane_wait_all(both, 2, TAGLANE_NOW, NULL), STALE, "not shared");
    FAILS(taglane_wait(&both[0], TAGLANE_NOW, NULL), TIMEOUT, "");
    FAILS(taglane_wait(&both[0], FOREVER, NULL), INVALID, "own thread");
    OK(taglane_cancel(both[0]));
    OK(taglane_wait(&both[0], TAGLANE_NOW, NULL));

    CHECK(!pthread_create(&thread, NULL, run_threads_and_free, NULL));
    OK(taglane_worker_serve(worker));
    CHECK(!pthread_join(thread, NULL));
}

static taglane_thread progress;

static void open_progress_thread(void) {
    OK(taglane_thread_open(NULL, &progress));
    OK(taglane_thread_world(progress, &shared));
    OK(taglane_comm_rank(shared, &rank));
    OK(taglane_comm_size(shared, &size));
    left = (rank + size - 1) % size;
    right = (rank + 1) % size;
}

static int open_window(void *unused, taglane_worker own) {
    taglane_comm comm;
    (void)unused;
    FAILS(taglane_worker_close(&own), INVALID, "taglane_thread_close");
    FAILS(taglane_thread_close(&progress), ACTIVE, "running a task");
    OK(taglane_worker_world(own, &comm));
    OK(taglane_window_open(comm, NULL, SUMS + 3 * sizeof(double), &window));
    return taglane_window_share(window, &shared_window);
}

static int close_window(void *unused, taglane_worker own) {
    (void)unused, (void)own;
    return taglane_window_close(&window);
}

static void *use_window(void *number) {
    uint64_t one = 1, old, value = 100 + (size_t)number, got;
    size_t offset = 8 + 8 * (size_t)number;
    taglane_request requests[2];
    for (int round = 0; round < ROUNDS; round++) {
        OK(taglane_fetch_and_op(shared_window, TAGLANE_NUMBER_UINT64, TAGLANE_ATOMIC_ADD, &one, NULL,
                                round % 2 ? &old : NULL, 0, 0));
    }
    OK(taglane_notified(shared_window, left, (int)offset, 1, &requests[0]));
    OK(taglane_iput(shared_window, &value, 8, right, offset, (int)offset, NULL, &requests[1]));
    size_t told;
    taglane_status status;
    FAILS(taglane_wait_notified(&requests[1], FOREVER, &told, NULL), INVALID, "not one for notif");
    OK(taglane_wait_notified(&requests[0], FOREVER, &told, &status));
    CHECK(told == offset && status.len == 8 && status.source == left && !requests[0].id);
    OK(taglane_wait_all(requests, 2, FOREVER, NULL));
    OK(taglane_get(shared_window, &got, 8, rank, offset, TAGLANE_NO_TAG, NULL));
    CHECK(got == value);
    OK(taglane_window_flush(shared_window, TAGLANE_ANY, FOREVER));
    return NULL;
}

#define SUM(what, to, values)                                                                      \
    ACCESS(.kind = TAGLANE_ACCESS_##what, .rank = to, .offset = SUMS, .data = values,              \
           .len = sizeof values, .number = TAGLANE_NUMBER_DOUBLE, .op = TAGLANE_ATOMIC_ADD)

// Each round adds to both neighbours, with each choice of the two requests.
static void *accumulate(void *unused) {
    double last = -1;
    for (int round = 0; round < ROUNDS; round++) {
        double parts[3] = {1, 2, 3}, fetched[3] = {1, 2, 3};
        taglane_access both[] = {SUM(ACCUMULATE, left, parts), SUM(GET_ACCUMULATE, right, fetched)};
        taglane_request requests[2] = {{0}};
        OK(taglane_window_access(shared_window, both, 2, round & 1 ? &requests[0] : NULL,
                                 round & 2 ? &requests[1] : NULL));
        OK(taglane_wait_all(requests, 2, FOREVER, NULL));
        CHECK(fetched[0] > last && fetched[0] >= round);
        last = fetched[0];
    }
    OK(taglane_window_flush(shared_window, TAGLANE_ANY, FOREVER));
    return unused;
}

// The access before one that is refused takes effect, and the one after it does not.
static void check_sums(void) {
    double parts[3] = {1, 2, 3}, got[2], total = 2 * THREADS * ROUNDS + 2;
    taglane_access list[] = {SUM(ACCUMULATE, right, parts), SUM(ACCUMULATE, right, parts),
                             SUM(ACCUMULATE, right, parts)};
    taglane_request local, remote;
    list[1].offset += 8;
    FAILS(taglane_window_access(shared_window, list, 3, &local, &remote), INVALID, "outside");
    CHECK(!local.id && !remote.id);
    list[1].op = 0;
    FAILS(taglane_window_access(shared_window, list, 3, NULL, NULL), INVALID, "no atomic");
    OK(taglane_window_access(shared_window, NULL, 0, NULL, NULL));
    OK(taglane_comm_barrier(shared));
    taglane_access ends = ACCESS(
        .kind = TAGLANE_ACCESS_GET, .rank = left, .offset = SUMS, .data = got, .len = sizeof got,
        .target_layout = LAYOUT(.block = 8, .count = 1, .lengths = SIZES(2), .offsets = SIZES(16)));
    OK(taglane_window_access(shared_window, &ends, 1, NULL, NULL));
    CHECK(got[0] == total && got[1] == 3 * total);
}

// Threads draw on one stream, in which every third message is too long, until each gets an empty one.
static size_t drawn, dropped;

static void *draw_messages(void *unused) {
    for (taglane_status status = {.len = 1}; status.len;) {
        void *data;
        int code = taglane_recv_alloc(shared, LARGE / 2, left, 70, TAGLANE_DROP_LONGER, FOREVER, &data,
                                      &status);
        CHECK(code == (status.len == LARGE ? TAGLANE_ERROR_TOO_LONG : TAGLANE_OK));
        CHECK(code || has_pattern(data, status.len, 2));
        __atomic_add_fetch(code ? &dropped : &drawn, 1, __ATOMIC_RELAXED);
        OK(taglane_deallocate(data));
    }
    return unused;
}

static void fill_an_outbox(void) {
    pthread_t threads[THREADS];
    taglane_outbox outbox;
    unsigned char *bytes = pattern(LARGE, 2), *spoilt = pattern(LARGE / 2, 2);
    FAILS(taglane_outbox_open(shared, size, LARGE, &outbox), INVALID, "not in a communicator");
    OK(taglane_outbox_open(shared, right, LARGE, &outbox));
    FAILS(taglane_outbox_send(outbox, bytes, 1, -1, FOREVER), INVALID, "tag");
    // Nobody receives yet, so two long messages fill it.
    for (int i = 0; i < 2; i++) OK(taglane_outbox_send(outbox, spoilt, LARGE / 2, 70, TAGLANE_NOW));
    memset(spoilt, 0, LARGE / 2);
    FAILS(taglane_outbox_send(outbox, bytes, 1, 70, MILLISECOND), TIMEOUT, "");
    FAILS(taglane_outbox_flush(outbox, TAGLANE_NOW), TIMEOUT, "");
    OK(taglane_comm_barrier(shared));
    on_threads(draw_messages, threads);
    for (size_t i = 0; i < 9; i++) OK(taglane_outbox_send(outbox, bytes, LENGTHS[2 + i % 3], 70, FOREVER));
    OK(taglane_outbox_flush(outbox, FOREVER));
    for (int i = 0; i < THREADS; i++) OK(taglane_outbox_send(outbox, NULL, 0, 70, FOREVER));
    OK(taglane_outbox_send(outbox, bytes, LARGE, 71, FOREVER));
    OK(taglane_outbox_close(&outbox));
    FAILS(taglane_outbox_flush(outbox, FOREVER), STALE, "outbox handle is null");
    join_all(threads);
    CHECK(drawn == 2 + 6 + THREADS && dropped == 3);

    // What a closed outbox still held is delivered.
    taglane_message message;
    void *data;
    OK(taglane_mprobe(shared, left, 71, FOREVER, &message, NULL));
    OK(taglane_mrecv_alloc(&message, &data, NULL));
    CHECK(has_pattern(data, LARGE, 2));
    OK(taglane_deallocate(data));
    free(bytes), free(spoilt);
}

static int give_up(void *unused, taglane_worker own) {
    (void)unused, (void)own;
    return taglane_error_set(TAGLANE_ERROR_BUSY, "the task's own words");
}

// Threads race for the same messages, of lengths that they do not know, until each gets an empty one.
static void *take_unknown_lengths(void *unused) {
    static size_t taken;
    for (taglane_status status = {.len = 1}; status.len;) {
        taglane_message message;
        OK(taglane_mprobe(shared, TAGLANE_ANY, 50, FOREVER, &message, &status));
        unsigned char *bytes = malloc(status.len + 1);
        OK(taglane_mrecv(&message, bytes, status.len, NULL, NULL));
        CHECK(has_pattern(bytes, status.len, 1));
        CHECK(__atomic_add_fetch(&taken, 1, __ATOMIC_RELAXED) > (status.len ? 0 : ROUNDS - THREADS));
        free(bytes);
    }
    return unused;
}

static void add_and_call(const void *from, void *into, size_t count, void *unused) {
    (void)unused;
    FAILS(taglane_comm_barrier(shared), INVALID, "callback");
    for (size_t i = 0; i < count; i++) ((int *)into)[i] += ((const int *)from)[i];
}

static void *wait_for_nothing(void *unused) {
    CHECK(taglane_recv(shared, NULL, 0, rank, 99, NULL, NULL) == TAGLANE_ERROR_STALE);
    return unused;
}

SCRIPT(a_progress_thread_serves_every_thread) {
    pthread_t threads[THREADS];
    taglane_request request;
    const char *wrong[] = {"TAGLANE_SPIN=soon", NULL};
    taglane_worker_options options = {.struct_size = sizeof options, .settings = wrong};
    FAILS(taglane_thread_open(&options, &progress), SETTINGS, "TAGLANE_SPIN");
    open_progress_thread();
    FAILS(taglane_comm_free(&shared), INVALID, "closing its thread");
    on_threads(pass_messages, threads);
    join_all(threads);

    unsigned char *bytes = pattern(ROUNDS * 3000, 1);
    on_threads(take_unknown_lengths, threads);
    for (size_t i = 1; i <= ROUNDS + THREADS; i++) {
        OK(taglane_send(shared, bytes, i <= ROUNDS ? i * 3000 : 0, right, 50, NULL));
    }
    join_all(threads);
    free(bytes);

    fill_an_outbox();
    FAILS(taglane_thread_run(progress, give_up, NULL), BUSY, "the task's own words");

    // A receive that is freed still takes its message.
    int first = 0, second = 0, total;
    OK(taglane_irecv(shared, &first, sizeof first, rank, 60, NULL, &request));
    OK(taglane_request_free(&request));
    for (int i = 1; i <= 2; i++) OK(taglane_send(shared, &i, sizeof i, rank, 60, NULL));
    OK(taglane_probe(shared, rank, 60, FOREVER, NULL));
    OK(taglane_recv(shared, &second, sizeof second, rank, 60, NULL, NULL));
    CHECK(first == 1 && second == 2);
    FAILS(taglane_probe(shared, rank, 60, MILLISECOND, NULL), TIMEOUT, "");

    taglane_reduction sum = {sizeof sum, TAGLANE_REDUCE_COMMUTATIVE, 0, sizeof(int), add_and_call, NULL};
    OK(taglane_allreduce(shared, &second, &total, sizeof total, &sum, TAGLANE_NONBLOCKING, &request));
    memset(&sum, 0, sizeof sum);
    OK(taglane_wait(&request, FOREVER, NULL));
    CHECK(total == 2 * size);
    FAILS(taglane_barrier(shared, TAGLANE_PERSISTENT, &request), INVALID, "no persistent");

    uint64_t count;
    OK(taglane_thread_run(progress, open_window, NULL));
    on_threads(use_window, threads);
    join_all(threads);
    OK(taglane_comm_barrier(shared));
    OK(taglane_get(shared_window, &count, 8, 0, 0, TAGLANE_NO_TAG, NULL));
    CHECK(count == (uint64_t)size * THREADS * ROUNDS);
    on_threads(accumulate, threads);
    join_all(threads);
    check_sums();
    FAILS(taglane_thread_run(progress, close_window, NULL), INVALID, "shared handles");
    OK(taglane_window_close(&shared_window));
    OK(taglane_thread_run(progress, close_window, NULL));

    on_threads(wait_for_nothing, threads);
    usleep(20000);
    OK(taglane_thread_close(&progress));
    join_all(threads);
    FAILS(taglane_comm_barrier(shared), STALE, "worker was closed");
}

// Two ranks. Rank 1 exits with its thread open and a long send queued, and rank 0 sees it leave.
SCRIPT(an_exit_closes_a_progress_thread) {
    taglane_departed gone = {0};
    taglane_request request;
    static unsigned char *bytes;
    open_progress_thread();
    bytes = pattern(LARGE, rank);
    OK(taglane_comm_keep_inbox_open(shared));
    if (rank == 0) FAILS(taglane_comm_next_departure(shared, TAGLANE_NOW, &gone), TIMEOUT, "");
    OK(taglane_comm_barrier(shared));
    if (rank == 1) {
        OK(taglane_isend(shared, bytes, LARGE, 0, 1, NULL, &request));
        exit(EXIT_SUCCESS);
    }
    usleep(100000);
    OK(taglane_recv(shared, bytes, LARGE, 1, 1, NULL, NULL));
    CHECK(has_pattern(bytes, LARGE, 1));
    OK(taglane_comm_next_departure(shared, FOREVER, &gone));
    CHECK(gone.rank == 1 && gone.departure != TAGLANE_DEPARTURE_LOST);
    FAILS(taglane_comm_next_departure(shared, MILLISECOND, &gone), TIMEOUT, "");
    FAILS(taglane_probe(shared, TAGLANE_ANY, 1, MILLISECOND, NULL), TIMEOUT, "");

    // A stream ends with its sender, and an outbox tells of each failed send once.
    taglane_status status;
    taglane_outbox outbox;
    void *data;
    FAILS(taglane_recv_alloc(shared, LARGE, 1, 1, 0, FOREVER, &data, &status), PEER_GONE, "rank 1");
    CHECK(status.source == TAGLANE_NULL_RANK);
    OK(taglane_outbox_open(shared, 1, 0, &outbox));
    OK(taglane_outbox_send(outbox, bytes, LARGE, 1, FOREVER));
    FAILS(taglane_outbox_send(outbox, bytes, LARGE, 1, FOREVER), PEER_GONE, "rank 1");
    OK(taglane_outbox_flush(outbox, FOREVER));
}
