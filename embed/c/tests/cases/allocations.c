// Memory that the other ranks of the host can map.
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
    FAILS(taglane_deallocate((char *)memory + 4096), INVALID, "did not come from");
    CHECK(pthread_create(&thread, NULL, deallocate, memory) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    FAILS(taglane_deallocate(memory), INVALID, "freed already");
}
