/* The timing loop of the MPI programs. The sender stamps every payload and the receiver checks it.
 *
 *   PROGRAM [CASE-PREFIX...]     prints "case nanoseconds probe-before probe-after" for each round
 *
 * With YARDSTICK_IDLE set, every rank talks to every other once, and then all but two sleep.
 * With YARDSTICK_THREADS set, MPI starts with MPI_THREAD_MULTIPLE, as under mpi4py.
 */
#include "bare.h"

#include <fcntl.h>
#include <mpi.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_BYTES ((size_t)16 << 20)
#define WORLD busy_ranks

/* `run` repeats its pattern and returns how many operations that was. */
struct test_case {
    const char *name;
    long (*run)(size_t size, int repeats);
    size_t size;
    int repeats;
};

static MPI_Comm busy_ranks;
static int rank, ranks, peer;
static uint64_t *out, *in, serial;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, what);
    MPI_Abort(WORLD, 1);
}

static void check(const uint64_t *words, size_t bytes, uint64_t value) {
    uint64_t wrong = 0;
    for (size_t i = 0; i < bytes / 8; i += WORDS_PER_LINE) wrong |= words[i] ^ value;
    require(!wrong, "wrong payload");
}

static _Atomic uint64_t *open_probe(void) {
    char name[40];
    snprintf(name, sizeof name, "/yardstick-%d", (int)getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, WORLD);
    int file = shm_open(name, O_CREAT | O_RDWR, 0600);
    require(file >= 0 && ftruncate(file, 4096) == 0, "no shared memory for the probe");
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(page != MAP_FAILED, "cannot map the probe");
    MPI_Barrier(WORLD);
    if (rank == 0) shm_unlink(name);
    close(file);
    return page;
}

/* Placement is probed only between two ranks; with more, there is no page and this gives 0. */
static double probe(_Atomic uint64_t *page) {
    if (!page) return 0;
    MPI_Barrier(WORLD);
    return probe_placement(page, rank);
}

static void time_cases(const struct test_case *cases, size_t count, int argc, char **argv) {
    MPI_Comm_size(WORLD, &ranks);
    out = aligned_alloc(4096, MAX_BYTES);
    in = aligned_alloc(4096, MAX_BYTES);
    require(ranks % 2 == 0 && out && in, "needs an even number of ranks, and 32 MiB for each");
    peer = rank ^ 1;
    memset(out, 0, MAX_BYTES);
    memset(in, 0, MAX_BYTES);
    _Atomic uint64_t *page = ranks == 2 ? open_probe() : NULL;
    for (const struct test_case *c = cases; c < cases + count; c++) {
        if (!selected(c->name, argc, argv)) continue;
        double spent = 0;
        c->run(c->size, c->repeats);
        for (int round = 0; round < ROUNDS && spent < 0.5; round++) { /* fewer for a very slow library */
            double before = probe(page);
            MPI_Barrier(WORLD);
            double start = MPI_Wtime();
            long operations = c->run(c->size, c->repeats);
            double elapsed = MPI_Wtime() - start, after = probe(page);
            if (rank == 0) print_round(c->name, elapsed * 1e9 / operations, before, after);
            spent += elapsed;
            MPI_Bcast(&spent, 1, MPI_DOUBLE, 0, WORLD);
        }
    }
}

static void time_cases_among_idle_ranks(const struct test_case *cases, size_t count, int argc, char **argv) {
    int all;
    MPI_Comm_size(MPI_COMM_WORLD, &all);
    for (int step = 1; step < all; step++)
        MPI_Sendrecv(NULL, 0, MPI_BYTE, (rank + step) % all, 0, NULL, 0, MPI_BYTE, (rank + all - step) % all, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Comm_split(MPI_COMM_WORLD, rank < 2, rank, &busy_ranks);
    if (rank >= 2) {
        MPI_Request end;
        MPI_Irecv(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &end);
        for (int done = 0; !done; MPI_Test(&end, &done, MPI_STATUS_IGNORE)) usleep(500000);
        return;
    }
    pin_to_nth_cpu(rank);
    time_cases(cases, count, argc, argv);
    for (int other = 2; rank == 0 && other < all; other++) MPI_Send(NULL, 0, MPI_BYTE, other, 1, MPI_COMM_WORLD);
}

static int run_cases(const struct test_case *cases, size_t count, int argc, char **argv) {
    int level, wanted = getenv("YARDSTICK_THREADS") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    MPI_Init_thread(&argc, &argv, wanted, &level);
    busy_ranks = MPI_COMM_WORLD;
    MPI_Comm_rank(WORLD, &rank);
    require(level == wanted || wanted == MPI_THREAD_SINGLE, "MPI_THREAD_MULTIPLE was refused");
    (getenv("YARDSTICK_IDLE") ? time_cases_among_idle_ranks : time_cases)(cases, count, argc, argv);
    return MPI_Finalize();
}
