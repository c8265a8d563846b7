// Atomics, layouts, groups, locks, epochs and dynamic windows.
#include "harness.h"

static taglane_window open_window(size_t len, void *memory) {
    taglane_window window;
    OK(taglane_window_open(world, NULL, len, &window));
    OK(taglane_window_memory(window, memory));
    return window;
}

CASE(atomics_count_exactly_and_refuse_mistakes) {
    struct {
        int64_t counter;
        uint32_t owner;
        float most;
        double sums[3];
    } *own;
    taglane_window window = open_window(sizeof *own, &own);
    int route;
    void *theirs;
    OK(taglane_window_atomic_route(window, &route));
    OK(taglane_window_memory_of(window, 0, &theirs));
    CHECK(route != TAGLANE_ROUTE_MAPPED || theirs);

    const int64_t one = 1;
    for (int64_t step = 0, last = -1, old; step < 10; step++, last = old) {
        OK(taglane_fetch_and_op(window, TAGLANE_NUMBER_INT64, TAGLANE_ATOMIC_ADD, &one, NULL, NULL,
                                0, 0));
        OK(taglane_fetch_and_op(window, TAGLANE_NUMBER_INT64, TAGLANE_ATOMIC_READ, NULL, NULL, &old,
                                0, 0));
        CHECK(old > last && old > step);
    }
    uint32_t nobody = 0, name = (uint32_t)rank + 1, before;
    OK(taglane_fetch_and_op(window, TAGLANE_NUMBER_UINT32, TAGLANE_ATOMIC_COMPARE_SWAP, &name,
                            &nobody, &before, 0, 8));
    float mine = (float)rank + 0.5f;
    double parts[3] = {0.5, 1, -2};
    taglane_access both[] = {
        ACCESS(.kind = TAGLANE_ACCESS_ACCUMULATE, .offset = 12, .data = &mine, .len = sizeof mine,
               .number = TAGLANE_NUMBER_FLOAT, .op = TAGLANE_ATOMIC_MAX),
        ACCESS(.kind = TAGLANE_ACCESS_GET_ACCUMULATE, .rank = right, .offset = 16, .data = parts,
               .len = sizeof parts, .number = TAGLANE_NUMBER_DOUBLE, .op = TAGLANE_ATOMIC_ADD),
    };
    OK(taglane_window_access(window, both, 2, NULL, NULL));
    OK(taglane_window_fence(window));
    CHECK(parts[0] == 0 && parts[2] == 0 && own->sums[0] == 0.5 && own->sums[2] == -2);
    CHECK(rank != 0 || (own->counter == 10 * size && own->most == (float)size - 0.5f));
    CHECK(!theirs || *(int64_t *)theirs == 10 * size);
    OK(taglane_get(window, &nobody, 4, 0, 8, TAGLANE_NO_TAG, NULL));
    CHECK(nobody == (before ? before : name));

#define ATOMIC(number, op, offset)                                                                 \
    taglane_fetch_and_op(window, number, op, &one, NULL, NULL, right, offset)
    FAILS(ATOMIC(TAGLANE_NUMBER_INT64, TAGLANE_ATOMIC_ADD, 4), INVALID, "not aligned");
    FAILS(ATOMIC(TAGLANE_NUMBER_INT64, TAGLANE_ATOMIC_ADD, sizeof *own), INVALID, "outside");
    FAILS(ATOMIC(TAGLANE_NUMBER_DOUBLE, TAGLANE_ATOMIC_XOR, 0), INVALID, "bitwise");
    FAILS(ATOMIC(TAGLANE_NUMBER_INT32, TAGLANE_ATOMIC_COMPARE_SWAP, 0), INVALID, "`expected`");
    FAILS(ATOMIC(0, TAGLANE_ATOMIC_ADD, 0), INVALID, "no type");
    FAILS(ATOMIC(TAGLANE_NUMBER_INT32, 0, 0), INVALID, "no atomic");
    both[1].len = 20;
    FAILS(taglane_window_access(window, &both[1], 1, NULL, NULL), INVALID, "no whole number");
    OK(taglane_window_close(&window));
}

CASE(a_group_has_layouts_at_both_ends) {
    char *own, first[] = "abc", second[] = "defgh", back[17] = "................";
    taglane_window window = open_window(32, &own);
    taglane_request local, remote, arrival;
    taglane_status status;
    const taglane_layout *cube =
        LAYOUT(.block = 1, .count = 3, .lengths = SIZES(2, 2, 2), .offsets = SIZES(2, 5, 16));
    taglane_access put = ACCESS(
        .rank = right, .offset = 1, .target_layout = cube, .notifies = 1, .tag = 3,
        .layout = LAYOUT(.count = 2, .lengths = SIZES(3, 5),
                         .offsets = SIZES((size_t)first, (size_t)second)));
    taglane_access nowhere = ACCESS(.rank = right, .layout = cube);
    FAILS(taglane_window_access(window, &nowhere, 1, NULL, NULL), INVALID, "null pointer");
    OK(taglane_notification_init(window, left, 3, 1, &arrival));
    OK(taglane_start(arrival));
    OK(taglane_window_access(window, &put, 1, &local, &remote));
    OK(taglane_wait(&local, FOREVER, NULL));
    OK(taglane_wait(&remote, FOREVER, NULL));
    OK(taglane_wait(&arrival, FOREVER, &status));
    OK(taglane_request_free(&arrival));
    CHECK(status.len == 8 && own[1] == 'a' && own[2] == 0 && own[6] == 'c' && own[24] == 'h');

    taglane_access get = ACCESS(
        .kind = TAGLANE_ACCESS_GET, .rank = right, .offset = 1, .target_layout = cube, .data = back,
        .layout = LAYOUT(.block = 2, .count = 1, .lengths = SIZES(4), .offsets = SIZES(4)));
    OK(taglane_window_access(window, &get, 1, NULL, NULL));
    CHECK(strcmp(back, "ab..cd..ef..gh..") == 0);
    get.offset = 9;
    FAILS(taglane_window_access(window, &get, 1, &local, NULL), INVALID, "outside");
    get.layout = NULL;
    FAILS(taglane_window_access(window, &get, 1, NULL, NULL), INVALID, "the target's layout");
    CHECK(local.id == 0);
    put.mode = TAGLANE_MODE_BUFFERED;
    FAILS(taglane_window_access(window, &put, 1, NULL, NULL), INVALID, "no mode 2");
    put.mode = TAGLANE_MODE_IMMEDIATE;
    put.notifies = 0;
    int code;
    while ((code = taglane_window_access(window, &put, 1, NULL, NULL)) == TAGLANE_ERROR_BUSY) {
        OK(taglane_window_flush(window, right, FOREVER));
    }
    OK(code);
    OK(taglane_window_close(&window));
}

CASE(locks_and_epochs_order_accesses) {
    int *own, count;
    taglane_window window = open_window(2 * sizeof(int), &own);
    for (int step = 0; step < 5; step++) {
        OK(taglane_window_lock(window, 0, TAGLANE_LOCK_EXCLUSIVE));
        OK(taglane_get(window, &count, sizeof count, 0, 0, TAGLANE_NO_TAG, NULL));
        count++;
        OK(taglane_put(window, &count, sizeof count, 0, 0, TAGLANE_NO_TAG, NULL));
        FAILS(taglane_put(window, &count, 1, 1, 0, TAGLANE_NO_TAG, NULL), INVALID, "any epoch");
        OK(taglane_window_unlock(window, 0));
    }
    FAILS(taglane_window_unlock(window, 0), INVALID, "does not hold");
    FAILS(taglane_window_lock(window, TAGLANE_ANY, TAGLANE_LOCK_EXCLUSIVE), INVALID, "is shared");
    OK(taglane_comm_barrier(world));
    OK(taglane_window_lock(window, TAGLANE_ANY, TAGLANE_LOCK_SHARED));
    OK(taglane_get(window, &count, sizeof count, 0, 0, TAGLANE_NO_TAG, NULL));
    FAILS(taglane_window_unlock(window, 0), INVALID, "at once");
    OK(taglane_window_unlock(window, TAGLANE_ANY));
    CHECK(count == 5 * size);

    FAILS(taglane_window_complete(window), INVALID, "has not started");
    OK(taglane_window_post(window, &left, 1));
    CHECK(taglane_window_wait(window, TAGLANE_NOW) == TAGLANE_ERROR_TIMEOUT);
    OK(taglane_comm_barrier(world));
    OK(taglane_window_start(window, &right, 1));
    OK(taglane_put(window, &rank, sizeof rank, right, sizeof(int), TAGLANE_NO_TAG, NULL));
    OK(taglane_window_complete(window));
    OK(taglane_window_wait(window, FOREVER));
    CHECK(own[1] == left);

    // Closing releases a lock for which the others wait.
    OK(taglane_window_lock(window, 0, TAGLANE_LOCK_EXCLUSIVE));
    OK(taglane_window_close(&window));
}

CASE(a_dynamic_window_reaches_only_what_is_attached) {
    taglane_window window;
    char *memory = calloc(8, 1);
    size_t own, theirs;
    OK(taglane_window_open_dynamic(world, &window));
    OK(taglane_window_attach(window, memory, 8, &own));
    OK(taglane_sendrecv(world, &own, sizeof own, left, 0, NULL, &theirs, sizeof theirs, right, 0,
                        NULL, NULL));
    OK(taglane_put(window, "dynamic", 8, right, theirs, TAGLANE_NO_TAG, NULL));
    FAILS(taglane_put(window, "12345678", 8, right, theirs + 1, TAGLANE_NO_TAG, NULL), INVALID,
          "has attached");
    OK(taglane_window_fence(window));
    OK(taglane_window_detach(window, own));
    CHECK(strcmp(memory, "dynamic") == 0);
    free(memory);
    OK(taglane_comm_barrier(world));
    FAILS(taglane_put(window, "x", 1, right, theirs, TAGLANE_NO_TAG, NULL), INVALID, "has attached");
    FAILS(taglane_window_detach(window, own), INVALID, "no region");
    FAILS(taglane_window_attach(window, NULL, 8, &own), INVALID, "null");
    OK(taglane_window_close(&window));
}

CASE(a_split_put_frees_its_data_before_it_is_visible) {
    taglane_window window;
    taglane_request local, remote;
    void *memory;
    unsigned char *data = pattern(LARGE, rank);
    OK(taglane_window_open(world, NULL, LARGE, &window));
    FAILS(taglane_iput_split(window, data, LARGE, right, 1, TAGLANE_NO_TAG, NULL, &local, &remote),
          INVALID, "");
    CHECK(!local.id && !remote.id);
    OK(taglane_iput_split(window, data, LARGE, right, 0, TAGLANE_NO_TAG, NULL, &local, &remote));
    OK(taglane_wait(&local, FOREVER, NULL));
    memset(data, 0, LARGE);
    OK(taglane_wait(&remote, FOREVER, NULL));
    OK(taglane_comm_barrier(world));
    OK(taglane_window_memory(window, &memory));
    CHECK(has_pattern(memory, LARGE, left));
    OK(taglane_window_close(&window));
    free(data);
}
