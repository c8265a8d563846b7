// Collective calls, in each of their forms.
#include "harness.h"

enum { MOST = 16 };

#define REDUCTION(...) (&(taglane_reduction){.struct_size = sizeof(taglane_reduction), __VA_ARGS__})
#define SUM REDUCTION(.operation = TAGLANE_REDUCE_SUM, .number = TAGLANE_NUMBER_INT32)

// The ranks of a job use different forms in each call, and each gets to use all three.
static int form;
static taglane_request request;
#define EACH_FORM for (int turn = 0; form = (rank + turn) % 3, turn < 3; turn++)
#define CALL(name, ...) (OK(taglane_##name(__VA_ARGS__, form, &request)), finish())

static void finish(void) {
    if (form == TAGLANE_PERSISTENT) OK(taglane_start(request));
    if (form != TAGLANE_BLOCKING) OK(taglane_wait(&request, FOREVER, NULL));
    if (form == TAGLANE_PERSISTENT) OK(taglane_request_free(&request));
}

CASE(a_broadcast_reaches_every_member) {
    EACH_FORM for (size_t i = 0; i < LENGTH(LENGTHS); i++) {
        unsigned char *bytes = pattern(LENGTHS[i], rank);
        CALL(barrier, world);
        CALL(broadcast, world, bytes, LENGTHS[i], size - 1);
        CHECK(has_pattern(bytes, LENGTHS[i], size - 1));
        free(bytes);
    }
}

// Joins two numbers' digits, and so does not commute.
struct digits {
    long value, scale;
};

static void append(const void *lower, void *into, size_t count, void *calls) {
    const struct digits *from = lower;
    for (struct digits *to = into; count--; from++, to++) {
        *to = (struct digits){from->value * to->scale + to->value, from->scale * to->scale};
    }
    int unused;
    FAILS(taglane_comm_rank(world, &unused), INVALID, "callback");
    ++*(int *)calls;
}

static long first_digits(int count) { return count ? 10 * first_digits(count - 1) + count : 0; }

CASE(reductions_take_built_in_operations_and_callbacks) {
    int calls = 0;
    const taglane_reduction *joined =
        REDUCTION(.operation = TAGLANE_REDUCE_ORDERED, .element_size = sizeof(struct digits),
                  .callback = append, .context = &calls);
    EACH_FORM {
        int32_t own = rank + 1, sum = -1;
        CALL(reduce, world, &own, rank == 1 ? &sum : NULL, sizeof own, SUM, 1);
        CHECK(sum == (rank == 1 ? size * (size + 1) / 2 : -1));
        double most[2] = {rank, -rank};
        CALL(allreduce, world, most, most, sizeof most,
             REDUCTION(.operation = TAGLANE_REDUCE_MAX, .number = TAGLANE_NUMBER_DOUBLE));
        CHECK(most[0] == size - 1 && most[1] == 0);

        struct digits digit = {rank + 1, 10}, all, up_to, below = {0, 1};
        CALL(allreduce, world, &digit, &all, sizeof digit, joined);
        CALL(scan, world, &digit, &up_to, sizeof digit, joined);
        CALL(exclusive_scan, world, &digit, &below, sizeof digit, joined);
        CHECK(all.value == first_digits(size) && up_to.value == first_digits(rank + 1));
        CHECK(below.value == first_digits(rank));
    }
    OK(taglane_allreduce(world, &calls, &calls, sizeof calls, SUM, TAGLANE_BLOCKING, NULL));
    CHECK(calls > 0);
}

CASE(equal_blocks_are_gathered_scattered_and_exchanged) {
    CHECK(size <= MOST);
    EACH_FORM {
        int all[MOST] = {0}, own = 100 + rank;
        CALL(gather, world, &own, rank == 1 ? all : NULL, sizeof own, 1);
        own = 0;
        CALL(scatter, world, rank == 1 ? all : NULL, &own, sizeof own, 1);
        CHECK(own == 100 + rank);
        all[rank] = -rank;
        CALL(allgather, world, &all[rank], all, sizeof own);
        for (int i = 0; i < size; i++) {
            CHECK(all[i] == -i);
            all[i] = 100 * rank + i;
        }
        CALL(alltoall, world, all, all, sizeof own);
        for (int i = 0; i < size; i++) CHECK(all[i] == 100 * i + rank);
    }
}

// Rank r has r bytes, and the blocks lie backwards with gaps.
CASE(listed_blocks_are_gathered_scattered_and_exchanged) {
    size_t lens[MOST], offsets[MOST], same[MOST];
    for (int i = 0; i < size; i++) {
        lens[i] = (size_t)i;
        offsets[i] = (size_t)(size - 1 - i) * MOST;
        same[i] = (size_t)rank;
    }
    EACH_FORM {
        unsigned char all[MOST * MOST], own[MOST * MOST], *mine = pattern((size_t)rank, rank);
        CALL(gatherv, world, mine, (size_t)rank, rank ? NULL : all, rank ? NULL : lens, NULL, 0);
        CALL(scatterv, world, rank ? NULL : all, rank ? NULL : lens, NULL, own, (size_t)rank, 0);
        CHECK(has_pattern(own, (size_t)rank, rank));
        CALL(allgatherv, world, mine, (size_t)rank, all, lens, offsets);
        for (int i = 0; i < size; i++) CHECK(has_pattern(all + offsets[i], lens[i], i));
        memset(own, 0, sizeof own);
        CALL(alltoallv, world, all, lens, offsets, own, same, NULL);
        for (int i = 0; i < size; i++) CHECK(has_pattern(own + i * rank, (size_t)rank, rank));
        free(mine);
    }
}

CASE(a_split_by_host_has_those_who_share_memory) {
    taglane_comm host;
    int members;
    const char *transports = getenv("TAGLANE_TRANSPORTS");
    OK(taglane_comm_split_by_host(world, &host));
    OK(taglane_comm_size(host, &members));
    CHECK(members == (transports && strcmp(transports, "shm") != 0 ? 1 : size));
    OK(taglane_comm_free(&host));
}

CASE(wrong_collective_calls_are_named) {
    int32_t x[2] = {0};
    const int now = TAGLANE_BLOCKING;
    FAILS(taglane_barrier(world, 3, &request), INVALID, "form 3");
    FAILS(taglane_barrier(world, TAGLANE_NONBLOCKING, NULL), INVALID, "`request`");
    FAILS(taglane_broadcast(world, NULL, 1, 0, now, NULL), INVALID, "`data`");
    FAILS(taglane_broadcast(world, x, 1, -1, now, NULL), INVALID, "negative");
    FAILS(taglane_allgather(world, x, x, SIZE_MAX / 2, now, NULL), INVALID, "any memory");
    FAILS(taglane_allgatherv(world, x, 1, x, NULL, NULL, now, NULL), INVALID, "`lens`");
    FAILS(taglane_allreduce(world, x, x, 4, NULL, now, NULL), INVALID, "`reduction`");
    FAILS(taglane_allreduce(world, x, x, 6, SUM, now, NULL), INVALID, "elements of 4");
#define REFUSED(words, ...)                                                                        \
    FAILS(taglane_scan(world, x, x, 4, REDUCTION(__VA_ARGS__), now, NULL), INVALID, words)
    REFUSED("TAGLANE_REDUCE_", .number = TAGLANE_NUMBER_INT8);
    REFUSED("TAGLANE_NUMBER_", .operation = TAGLANE_REDUCE_SUM);
    REFUSED("only integers", .operation = TAGLANE_REDUCE_XOR, .number = TAGLANE_NUMBER_FLOAT);
    REFUSED("`callback`", .operation = TAGLANE_REDUCE_COMMUTATIVE, .element_size = 4);
    REFUSED("elements of 0", .operation = TAGLANE_REDUCE_COMMUTATIVE, .callback = append);

    taglane_comm comm;
    OK(taglane_comm_duplicate(world, &comm));
    FAILS(taglane_allreduce(comm, x, x, rank ? 4 : 8, SUM, now, NULL), MISMATCH, "same length");
    OK(taglane_comm_barrier(world));
    OK(taglane_comm_free(&comm));
}
