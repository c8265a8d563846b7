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
static struct {
    void *start;
    size_t len;
} blocks[1 << 14];
static int count;

static void *add(void *start, size_t len, void *caller) {
    if (!start || (uintptr_t)caller < code_start || (uintptr_t)caller >= code_end) return start;
    pthread_mutex_lock(&lock);
    if (count == LENGTH(blocks)) abort();
    blocks[count].start = start;
    blocks[count++].len = len;
    pthread_mutex_unlock(&lock);
    return start;
}

static void *drop(void *start) {
    if (!code_end) return start;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < count; i++)
        if (blocks[i].start == start) blocks[i] = blocks[--count];
    pthread_mutex_unlock(&lock);
    return start;
}

#define CALLER __builtin_return_address(0)

void *malloc(size_t len) {
    return add(__libc_malloc(len), len, CALLER);
}

void *calloc(size_t items, size_t len) {
    return add(__libc_calloc(items, len), items * len, CALLER);
}

void *realloc(void *old, size_t len) {
    return add(__libc_realloc(drop(old), len), len, CALLER);
}

int posix_memalign(void **start, size_t alignment, size_t len) {
    return (*start = add(__libc_memalign(alignment, len), len, CALLER)) ? 0 : ENOMEM;
}

void free(void *start) {
    __libc_free(drop(start));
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
