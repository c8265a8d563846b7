// Memory that the other ranks of the host can map, and receives that allocate.
#include "harness.h"

#include <pthread.h>
#include <stdint.h>

CASE(allocated_memory_carries_every_length) {
    for (size_t i = 0; i < LENGTH(LENGTHS); i++) {
        size_t len = LENGTHS[i];
        unsigned char *plain = pattern(len, rank);
        void *first, *second;
        OK(taglane_allocate(worker, len, &first));
        OK(taglane_allocate(worker, len, &second));
        CHECK(first && first != second && (uintptr_t)first % 16 == 0);
        // Out of plain memory, between two allocations, and back into plain memory.
        void *path[] = {plain, first, second, plain};
        for (int step = 0; step < 3; step++) {
            taglane_request receive;
            OK(taglane_irecv(world, path[step + 1], len, left, 1, NULL, &receive));
            OK(taglane_send(world, path[step], len, right, 1, NULL));
            OK(taglane_wait(&receive, FOREVER, NULL));
            CHECK(has_pattern(path[step + 1], len, (rank + 3 * size - step - 1) % size));
        }
        OK(taglane_deallocate(first));
        OK(taglane_deallocate(second));
        free(plain);
    }
}

static void *deallocate(void *memory) {
    OK(taglane_deallocate(memory));
    return NULL;
}

CASE(an_allocation_is_freed_once_on_any_thread) {
    void *memory;
    pthread_t thread;
    FAILS(taglane_allocate(worker, SIZE_MAX, &memory), EXHAUSTED, "no memory");
    CHECK(!memory);
    FAILS(taglane_allocate(worker, 1, NULL), INVALID, "memory");
    OK(taglane_deallocate(NULL));
    OK(taglane_allocate(worker, LARGE, &memory));
    int is_shared;
    const char *open;
    OK(taglane_worker_transports(worker, &open));
    OK(taglane_allocation_is_shared(memory, &is_shared));
    CHECK(is_shared == (strstr(open, "shm") != NULL));
    CHECK(!getenv("TAGLANE_TRANSPORTS") || strstr(open, getenv("TAGLANE_TRANSPORTS")));
    FAILS(taglane_allocation_is_shared(&thread, &is_shared), INVALID, "did not come from");
    FAILS(taglane_deallocate((char *)memory + 4096), INVALID, "did not come from");
    CHECK(pthread_create(&thread, NULL, deallocate, memory) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    FAILS(taglane_deallocate(memory), INVALID, "freed already");
}

#define RECV(limit, from, tag, if_longer, timeout)                                                 \
    taglane_recv_alloc(world, limit, from, tag, TAGLANE_##if_longer##_LONGER, timeout, &data, &status)

CASE(a_receive_allocates_every_length_and_a_timeout_loses_nothing) {
    unsigned char *out = pattern(LARGE, rank);
    taglane_request sends[LENGTH(LENGTHS)];
    taglane_status status;
    void *data = out;
    FAILS(RECV(LARGE, left, TAGLANE_ANY, KEEP, MILLISECOND), TIMEOUT, "");
    CHECK(!data && status.source == TAGLANE_NULL_RANK && status.error == TAGLANE_ERROR_TIMEOUT);
    OK(taglane_comm_barrier(world));
    for (size_t i = LENGTH(LENGTHS); i--;) {
        OK(taglane_isend(world, out, LENGTHS[i], right, (int)i, NULL, &sends[i]));
    }
    for (size_t i = LENGTH(LENGTHS); i--;) {
        int code;
        while ((code = RECV(LARGE, TAGLANE_ANY, TAGLANE_ANY, KEEP, TAGLANE_NOW)) == TAGLANE_ERROR_TIMEOUT) {}
        CHECK(code == TAGLANE_OK && status.source == left && status.tag == (int)i);
        CHECK(status.len == LENGTHS[i] && !data == !status.len && (uintptr_t)data % 8 == 0);
        CHECK(has_pattern(data, status.len, left));
        OK(taglane_deallocate(data));
    }
    OK(taglane_wait_all(sends, LENGTH(sends), FOREVER, NULL));
    OK(RECV(0, TAGLANE_NULL_RANK, 0, KEEP, FOREVER));
    FAILS(taglane_recv_alloc(world, 0, left, 0, 2, FOREVER, &data, NULL), INVALID, "`if_longer` is 2");
    FAILS(taglane_recv_alloc(world, 0, left, 0, 0, FOREVER, NULL, NULL), INVALID, "`data`");
    FAILS(RECV(0, size, 0, KEEP, FOREVER), INVALID, "rank");
    free(out);
}

typedef struct {
    enum { GIVES, FAILS_TO, GIVES_NULL } answer;
    int calls;
    void *memory;
} allocator_state;

static int allocate_own(void *context, size_t len, void **memory) {
    allocator_state *state = context;
    state->calls++;
    FAILS(taglane_worker_progress(worker, NULL), INVALID, "callback");
    if (state->answer == GIVES && len) *memory = state->memory = malloc(len);
    return state->answer == FAILS_TO;
}

static void recv_with_own_memory(taglane_comm comm) {
    unsigned char *out = pattern(LARGE, rank);
    taglane_request sends[LENGTH(LENGTHS)];
    for (size_t i = 0; i < LENGTH(LENGTHS); i++) {
        OK(taglane_isend(world, out, LENGTHS[i], right, (int)i, NULL, &sends[i]));
    }
    for (size_t i = 0; i < LENGTH(LENGTHS); i++) {
        // A null pointer is enough for an empty message.
        for (int answer = LENGTHS[i] ? GIVES_NULL : FAILS_TO; answer >= GIVES; answer--) {
            allocator_state state = {answer, 0, NULL};
            taglane_status status;
            int code;
            do {
                code = taglane_recv_alloc_with(comm, LARGE, left, TAGLANE_ANY, TAGLANE_DROP_LONGER,
                                               TAGLANE_NOW, allocate_own, &state, &status);
            } while (code == TAGLANE_ERROR_TIMEOUT);
            CHECK(state.calls == 1 && status.tag == (int)i && status.len == LENGTHS[i]);
            if (answer == GIVES) {
                CHECK(code == TAGLANE_OK && has_pattern(state.memory, status.len, left));
            } else {
                FAILS(code, EXHAUSTED, "stays in its queue");
            }
            free(state.memory);
        }
    }
    OK(taglane_wait_all(sends, LENGTH(sends), FOREVER, NULL));
    FAILS(taglane_recv_alloc_with(comm, 0, left, 0, 0, FOREVER, NULL, NULL, NULL), INVALID, "`allocator`");
    free(out);
}

CASE(a_message_stays_in_its_queue_until_the_callers_allocator_has_room) {
    recv_with_own_memory(world);
}

SCRIPT(a_shared_communicator_takes_an_allocator) {
    taglane_comm shared;
    join(NULL);
    OK(taglane_comm_share(world, &shared));
    recv_with_own_memory(shared);
    OK(taglane_comm_free(&shared));
}

CASE(a_message_over_the_limit_is_kept_or_dropped) {
    unsigned char *out = pattern(LARGE, rank);
    for (size_t i = 2; i < LENGTH(LENGTHS); i++) {
        size_t len = LENGTHS[i], lens[] = {len, len, len - 1};
        taglane_request sends[3];
        taglane_message message;
        taglane_status status;
        void *data;
        for (int n = 0; n < 3; n++) OK(taglane_isend(world, out, lens[n], right, n, NULL, &sends[n]));
        FAILS(RECV(len - 1, left, TAGLANE_ANY, KEEP, FOREVER), TOO_LONG, "over the limit");
        CHECK(!data && status.source == left && status.tag == 0 && status.len == len);
        OK(taglane_mprobe(world, left, TAGLANE_ANY, FOREVER, &message, NULL));
        OK(taglane_mrecv_alloc(&message, &data, &status));
        CHECK(!message.id && status.tag == 0 && status.len == len && has_pattern(data, len, left));
        OK(taglane_deallocate(data));
        FAILS(taglane_deallocate(data), INVALID, "freed already");
        FAILS(taglane_mrecv_alloc(&message, &data, NULL), STALE, "null");

        FAILS(RECV(len - 1, left, TAGLANE_ANY, DROP, FOREVER), TOO_LONG, "over the limit");
        CHECK(status.tag == 1 && status.error == TAGLANE_ERROR_TOO_LONG);
        OK(RECV(len - 1, left, TAGLANE_ANY, DROP, FOREVER));
        CHECK(status.tag == 2 && has_pattern(data, len - 1, left));
        OK(taglane_deallocate(data));
        OK(taglane_wait_all(sends, 3, FOREVER, NULL));
    }
    free(out);
}
