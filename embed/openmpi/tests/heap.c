/* Counts the heap memory that the component holds, apart from what Open MPI does. A block is the
 * component's if the call that made it came from its code. */
#define _GNU_SOURCE
#include "harness.h"

#include <errno.h>
#include <pthread.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

static uintptr_t code_start, code_end;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block {
    void *start;
    size_t len;
    /* In how many periods realloc has lengthened it, and the last of those. */
    int growths, grown_in;
} blocks[1 << 14];
static int count, period = 1;

static void *add(struct block block, void *caller) {
    void *start = block.start;
    if (!start || (uintptr_t)caller < code_start || (uintptr_t)caller >= code_end) return start;
    pthread_mutex_lock(&lock);
    if (count == LENGTH(blocks)) abort();
    blocks[count++] = block;
    pthread_mutex_unlock(&lock);
    return start;
}

static void *add_new(void *start, size_t len, void *caller) {
    return add((struct block){.start = start, .len = len}, caller);
}

static struct block drop(void *start) {
    struct block found = {0};
    if (!code_end) return found;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < count; i++)
        if (blocks[i].start == start) found = blocks[i], blocks[i] = blocks[--count];
    pthread_mutex_unlock(&lock);
    return found;
}

#define CALLER __builtin_return_address(0)

void *malloc(size_t len) {
    return add_new(__libc_malloc(len), len, CALLER);
}

void *calloc(size_t items, size_t len) {
    return add_new(__libc_calloc(items, len), items * len, CALLER);
}

void *realloc(void *old, size_t len) {
    struct block block = drop(old);
    if (block.start && len > block.len && block.grown_in != period)
        block.growths++, block.grown_in = period;
    block.start = __libc_realloc(old, len), block.len = len;
    return add(block, CALLER);
}

int posix_memalign(void **start, size_t alignment, size_t len) {
    return (*start = add_new(__libc_memalign(alignment, len), len, CALLER)) ? 0 : ENOMEM;
}

void free(void *start) {
    drop(start);
    __libc_free(start);
}

void count_component_heap(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[4096]; fgets(line, sizeof line, maps);)
        if (strstr(line, " r-xp ") && strstr(line, "_taglane.so"))
            sscanf(line, "%lx-%lx", &code_start, &code_end);
    fclose(maps);
    CHECK(code_end);
}

long component_heap(void) {
    long total = 0;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < count; i++) total += (long)blocks[i].len;
    pthread_mutex_unlock(&lock);
    return total;
}

int end_heap_period(void) {
    int most = 0;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < count; i++) {
        if (period == 1) blocks[i].growths = 0;
        if (blocks[i].growths > most) most = blocks[i].growths;
    }
    period++;
    pthread_mutex_unlock(&lock);
    return most;
}
