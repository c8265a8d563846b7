/* Atomic accesses, for which osc/pt2pt holds a lock across the component's requests. */
#include "harness.h"

enum { CELLS = 6000 };
static int cells[CELLS];

static MPI_Win open_window(void) {
    MPI_Win window;
    memset(cells, 0, sizeof cells);
    MPI_Win_create(cells, sizeof cells, sizeof *cells, MPI_INFO_NULL, WORLD, &window);
    return window;
}

/* The target's answer is counted for the fence only if its status holds its tag. */
CASE(fetches_between_fences) {
    static int ones[CELLS], old[CELLS];
    const int counts[] = {1, 100, CELLS};
    MPI_Win window = open_window();
    for (int i = 0; i < CELLS; i++) ones[i] = 1;
    for (int round = 0; round < LENGTH(counts); round++) {
        int count = counts[round];
        MPI_Win_fence(0, window);
        MPI_Get_accumulate(ones, count, MPI_INT, old, count, MPI_INT, (rank + 1) % size, 0, count,
                           MPI_INT, MPI_SUM, window);
        MPI_Win_fence(0, window);
        CHECK(old[0] == round && cells[0] == round + 1 && cells[count - 1] >= 1);
    }
    MPI_Win_free(&window);
}

/* The target answers each with a blocking send, while more of them have arrived. */
CASE(many_swaps_in_one_epoch) {
    static int old[CELLS];
    MPI_Win window = open_window();
    for (int round = 0, next = 1; rank == 0 && round < 3; round++, next++) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
        for (int i = 0; i < CELLS; i++)
            MPI_Compare_and_swap(&next, &round, &old[i], MPI_INT, 1, i, window);
        MPI_Win_unlock(1, window);
        for (int i = 0; i < CELLS; i++) CHECK(old[i] == round);
    }
    MPI_Win_free(&window);
    for (int i = 0; rank == 1 && i < CELLS; i++) CHECK(cells[i] == 3);
}

/* A datatype this long travels as a message of its own, whose callback takes the lock. The target
 * comes late, so that many requests end in one poll. */
CASE(accumulates_with_long_datatypes) {
    enum { COUNT = CELLS / 2, ADDS = 8 };
    static int places[COUNT], ones[COUNT];
    MPI_Datatype sparse;
    for (int i = 0; i < COUNT; i++) places[i] = 2 * i + i % 2, ones[i] = 1;
    MPI_Type_create_indexed_block(COUNT, 1, places, MPI_INT, &sparse);
    MPI_Type_commit(&sparse);
    MPI_Win window = open_window();
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    MPI_Barrier(WORLD);
    if (rank == 1) usleep(100000);
    for (int i = 0; rank == 0 && i < ADDS; i++)
        MPI_Accumulate(ones, COUNT, MPI_INT, 1, 0, 1, sparse, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    for (int i = 0; rank == 1 && i < COUNT; i++) CHECK(cells[places[i]] == ADDS);
    MPI_Type_free(&sparse);
}

/* A long accumulate holds the lock until its data has come, and the short ones behind it, which
 * fill several messages, must still apply in order. */
CASE(short_accumulates_follow_a_long_one) {
    enum { LONG = LARGE / sizeof(int), SHORT = 1000 };
    static int exposed[LONG], zeros[LONG], steps[SHORT], old[SHORT];
    MPI_Win window;
    MPI_Win_create(exposed, sizeof exposed, sizeof(int), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    MPI_Barrier(WORLD);
    if (rank == 1) usleep(100000);
    if (rank == 0) MPI_Accumulate(zeros, LONG, MPI_INT, 1, 0, LONG, MPI_INT, MPI_SUM, window);
    for (int i = 0; rank == 0 && i < SHORT; i++) {
        steps[i] = i + 1;
        MPI_Fetch_and_op(&steps[i], &old[i], MPI_INT, 1, 0, MPI_REPLACE, window);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    for (int i = 0; rank == 0 && i < SHORT; i++) CHECK(old[i] == i);
}

/* The target acknowledges an unlock, and frees the window without waiting for that send. A callback
 * that came later would write to one of the blocks that are allocated next. The ranks share a core,
 * so that the end of that send and the origin's part of the freeing arrive together. */
CASE(windows_end_with_their_acks) {
    enum { BLOCKS = 256, STEP = 16 };
    for (int round = 0; round < 40; round++) {
        MPI_Win window = open_window();
        if (rank == round % 2) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, peer, 0, window);
            MPI_Accumulate(&round, 1, MPI_INT, peer, 0, 1, MPI_INT, MPI_SUM, window);
            MPI_Win_unlock(peer, window);
        }
        MPI_Win_free(&window);
        uint8_t *blocks[BLOCKS];
        for (int i = 0; i < BLOCKS; i++) blocks[i] = pattern(STEP * i, i);
        MPI_Barrier(WORLD);
        for (int i = 0; i < BLOCKS; i++) CHECK(has_pattern(blocks[i], STEP * i, i)), free(blocks[i]);
        CHECK(cells[0] == (rank == round % 2 ? 0 : round));
    }
}
