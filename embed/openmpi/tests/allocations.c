/* MPI_Alloc_mem. */
#include "harness.h"

#include <inttypes.h>
#include <pthread.h>
#include <sys/wait.h>

static uint8_t *allocate(size_t len, unsigned seed) {
    uint8_t *memory, *bytes = pattern(len, seed);
    MPI_Alloc_mem((MPI_Aint)len, MPI_INFO_NULL, &memory);
    if (len) memcpy(memory, bytes, len);
    free(bytes);
    return memory;
}

/* Whether an address lies in a mapping of the file that this rank's peers can map. */
static bool is_shared(const void *address) {
    FILE *maps = fopen("/proc/self/maps", "r");
    bool found = false;
    for (char line[1000]; fgets(line, sizeof line, maps);) {
        uintptr_t start, end;
        if (sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &start, &end) == 2 &&
            (uintptr_t)address - start < end - start)
            found = strstr(line, "memfd:taglane") && strstr(line, " rw-s ");
    }
    fclose(maps);
    return found;
}

static void exchange(const void *out, void *in, int len, int tag) {
    MPI_Sendrecv(out, len, MPI_BYTE, peer, tag, in, len, MPI_BYTE, peer, tag, WORLD,
                 MPI_STATUS_IGNORE);
}

/* The sender makes no call until its message, which no ring could hold, has arrived. */
CASE(allocations_are_shared) {
    uint8_t *memory = allocate(LARGE, rank), *few = allocate(100, 0), *hinted;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "mpool_hints", "page_size=2M");
    MPI_Alloc_mem(LARGE, info, &hinted);
    CHECK(is_shared(memory) && !is_shared(few) && !is_shared(hinted));
    if (rank == 0) {
        MPI_Request send;
        MPI_Isend(memory, LARGE, MPI_BYTE, 1, 1, WORLD, &send);
        while (access("arrived", F_OK) != 0) usleep(1000);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(memory, LARGE, MPI_BYTE, 0, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(memory, LARGE, 0) && fclose(fopen("arrived", "w")) == 0);
    }
    MPI_Info_free(&info);
    MPI_Free_mem(hinted);
    MPI_Free_mem(few);
    MPI_Free_mem(memory);
}

CASE(allocations_are_private) {
    uint8_t *memory = allocate(LARGE, 0);
    CHECK(!is_shared(memory));
    MPI_Free_mem(memory);
}

CASE(allocations_carry_messages) {
    for (int i = 0; i < LENGTH(LENGTHS); i++) {
        int len = LENGTHS[i];
        uint8_t *out = allocate(len, rank), *in = allocate(len, 7), *plain = pattern(len, 8);
        exchange(out, in, len, 1);
        exchange(in, plain, len, 1);
        exchange(plain, out, len, 1);
        CHECK(has_pattern(in, len, peer) && has_pattern(plain, len, rank));
        CHECK(has_pattern(out, len, peer));
        /* Open MPI allocates its own copy in the same way. */
        MPI_Sendrecv_replace(out, len, MPI_BYTE, peer, 1, peer, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(out, len, rank));
        free(plain);
        MPI_Free_mem(in);
        MPI_Free_mem(out);
    }
    void *none;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK_CLASS(MPI_Alloc_mem((MPI_Aint)1 << 60, MPI_INFO_NULL, &none), MPI_ERR_NO_MEM);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

CASE(allocations_serve_windows) {
    uint8_t *memory = allocate(LARGE, 7), *out = allocate(LARGE, rank);
    MPI_Win window;
    MPI_Win_create(memory, LARGE, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(out, LARGE, MPI_BYTE, peer, 0, LARGE, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(has_pattern(memory, LARGE, peer));
    MPI_Win_free(&window);
    MPI_Free_mem(out);
    MPI_Free_mem(memory);
}

/* Neither side of a fork sees what the other writes afterwards. */
CASE(allocations_and_fork) {
    uint8_t *parents = allocate(LARGE, 1), *childs = allocate(LARGE, 2);
    int written[2], status;
    CHECK(pipe(written) == 0);
    pid_t child = fork();
    if (child == 0) {
        memset(childs, 0, LARGE);
        _exit(read(written[0], &status, 1) != 1 || !has_pattern(parents, LARGE, 1));
    }
    memset(parents, 0, LARGE);
    CHECK(write(written[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    exchange(childs, parents, LARGE, 1);
    CHECK(has_pattern(parents, LARGE, 2));
    close(written[0]);
    close(written[1]);
    MPI_Free_mem(childs);
    MPI_Free_mem(parents);
}

static void *allocate_and_exchange(void *thread) {
    int tag = (int)(intptr_t)thread;
    for (int round = 0; round < 30; round++) {
        int len = 140000 + 9001 * round;
        uint8_t *out = allocate(len, tag + round), *in = allocate(len, 0);
        exchange(out, in, len, tag);
        CHECK(is_shared(in) && has_pattern(in, len, tag + round));
        MPI_Free_mem(out);
        MPI_Free_mem(in);
    }
    return NULL;
}

CASE(threads_allocate) {
    pthread_t threads[3];
    for (intptr_t i = 0; i < LENGTH(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, allocate_and_exchange, (void *)(i + 1)) == 0);
    for (int i = 0; i < LENGTH(threads); i++) pthread_join(threads[i], NULL);
}

static uint8_t *kept;

static void check_kept(void) {
    if (!has_pattern(kept, LARGE, peer)) _exit(1);
    memset(kept, 0, LARGE);
}

CASE(allocations_outlive_finalize) {
    kept = allocate(LARGE, 7);
    exchange(allocate(LARGE, rank), kept, LARGE, 1);
    atexit(check_kept);
}
