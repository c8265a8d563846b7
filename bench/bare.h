/* What every timed program shares and that needs no MPI, the placement probe above all.
 *
 * A virtual machine's host moves its cores between placements (one physical core, one shared
 * cache, none shared), which changes every figure up to fivefold. So two ranks time a bare
 * exchange of one cache line around each round, and compare.py sets like beside like.
 */
#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { ROUNDS = 9, WORDS_PER_LINE = 8, PROBE_TRIPS = 2000 };

static double now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

/* One word in each cache line, so that nobody is timed on data that never moved. */
static void stamp(uint64_t *words, size_t bytes, uint64_t value) {
    for (size_t i = 0; i < bytes / 8; i += WORDS_PER_LINE) words[i] = value;
}

/* Nanoseconds for one line to pass between ranks 0 and 1, which both map `page`. */
static double probe_placement(_Atomic uint64_t *page, int rank) {
    static uint64_t count;
    double start = 0;
    for (int trip = -2; trip < PROBE_TRIPS; trip++) {
        if (trip == 0) start = now_ns();
        _Atomic uint64_t *word = page + (trip & 1) * 64;
        count++;
        if (rank == (trip & 1)) atomic_store_explicit(word, count, memory_order_release);
        else while (atomic_load_explicit(word, memory_order_acquire) != count) {}
    }
    return (now_ns() - start) / PROBE_TRIPS;
}

static void print_round(const char *name, double ns, double probe_before, double probe_after) {
    printf("%s %.1f %.1f %.1f\n", name, ns, probe_before, probe_after);
}

static int selected(const char *name, int argc, char **argv) {
    for (int i = 1; i < argc; i++)
        if (strncmp(name, argv[i], strlen(argv[i])) == 0) return 1;
    return argc == 1;
}

static void pin_to_nth_cpu(int n) {
    cpu_set_t allowed, one;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&one);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && n-- == 0) CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
}
