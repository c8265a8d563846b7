/* Threads, and what blocked calls cost, on two ranks. */
#define _GNU_SOURCE
#include "harness.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>

enum { THREADS = 4, ROUNDS = 300 };

static void run_threads(void *(*work)(void *)) {
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static MPI_Comm own_comms[THREADS];

static void *exchange(void *argument) {
    int tag = (int)(intptr_t)argument;
    for (int round = 0; round < ROUNDS; round++) {
        int len = LENGTHS[(round + tag) % (LENGTH(LENGTHS) - 1)], sum;
        uint8_t *out = pattern(len, round + tag), *in = malloc(len + 1);
        MPI_Request requests[3];
        MPI_Message message;
        (round % 2 ? MPI_Isend : MPI_Issend)(out, len, MPI_BYTE, peer, tag, WORLD, &requests[0]);
        MPI_Iallreduce(&round, &sum, 1, MPI_INT, MPI_SUM, own_comms[tag], &requests[1]);
        if (round % 3 == 0) {
            MPI_Mprobe(MPI_ANY_SOURCE, tag, WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Imrecv(in, len, MPI_BYTE, &message, &requests[2]);
        } else {
            MPI_Irecv(in, len, MPI_BYTE, peer, tag, WORLD, &requests[2]);
        }
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        CHECK(sum == 2 * round && has_pattern(in, len, round + tag));
        free(out), free(in);
    }
    return NULL;
}

CASE(threads_exchange) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &own_comms[i]);
    run_threads(exchange);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&own_comms[i]);
}

static void *wait_for_request(void *request) {
    MPI_Wait(request, MPI_STATUS_IGNORE);
    return NULL;
}

/* As MPI_THREAD_SERIALIZED allows, one thread ends what another has started. */
CASE(threads_take_turns) {
    for (int i = 0; i < LENGTH(LENGTHS); i++) {
        uint8_t *out = pattern(LENGTHS[i], i), *in = malloc(LENGTHS[i] + 1);
        MPI_Request requests[2];
        MPI_Irecv(in, LENGTHS[i], MPI_BYTE, peer, 1, WORLD, &requests[0]);
        MPI_Issend(out, LENGTHS[i], MPI_BYTE, peer, 1, WORLD, &requests[1]);
        for (int r = 0; r < 2; r++) {
            pthread_t thread;
            CHECK(!pthread_create(&thread, NULL, wait_for_request, &requests[r]));
            pthread_join(thread, NULL);
        }
        CHECK(has_pattern(in, LENGTHS[i], i));
        free(out), free(in);
    }
}

/* One thread polls without pause and one is blocked, until the two that send have finished. */
static void *poll_or_send(void *argument) {
    enum { MESSAGES = 20000, STOP = 100 };
    int role = (int)(intptr_t)argument, found = 0, value;
    if (role == 0)
        while (!found) MPI_Iprobe(rank, STOP + 2, WORLD, &found, MPI_STATUS_IGNORE);
    if (role < 2) {
        MPI_Recv(NULL, 0, MPI_INT, rank, STOP + 2 + role, WORLD, MPI_STATUS_IGNORE);
        return NULL;
    }
    for (int i = 0; i < MESSAGES; i++) MPI_Send(&i, 1, MPI_INT, peer, role, WORLD);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Recv(&value, 1, MPI_INT, peer, role, WORLD, MPI_STATUS_IGNORE);
        CHECK(value == i);
    }
    MPI_Ssend(NULL, 0, MPI_INT, rank, STOP + role, WORLD);
    return NULL;
}

CASE(pollers_starve_no_sender) {
    run_threads(poll_or_send);
}

/* Waits, with no MPI call, until a file has some words. Gives what follows them. */
static const char *await_words(const char *path, const char *words) {
    static char text[1 << 14];
    for (double end = MPI_Wtime() + 120;; usleep(1000)) {
        CHECK(MPI_Wtime() < end);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        text[fread(text, 1, sizeof text - 1, file)] = 0;
        fclose(file);
        if (strstr(text, words)) return strstr(text, words) + strlen(words);
    }
}

/* Waits until the main thread of a process has blocked ten more times. One that spins or yields
 * never does. */
static void await_sleeps(int process) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/status", process);
    const char *field = "\nvoluntary_ctxt_switches:";
    long goal = atol(await_words(path, field)) + 10;
    for (double end = MPI_Wtime() + 120; atol(await_words(path, field)) < goal; usleep(1000))
        CHECK(MPI_Wtime() < end);
}

enum call { RECV, WAITALL, WAITANY, PROBE, SSEND, ALLREDUCE, IBARRIER };

/* Rank 1's side blocks in the call until rank 0 does its own. */
static void meet_by(enum call call) {
    MPI_Request request;
    int value = 0;
    if (call == ALLREDUCE) {
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD);
    } else if (call == IBARRIER) {
        MPI_Ibarrier(WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if ((rank == 1) == (call == SSEND)) {
        MPI_Ssend(NULL, 0, MPI_INT, peer, 1, WORLD);
    } else if (call == WAITALL || call == WAITANY) {
        MPI_Irecv(NULL, 0, MPI_INT, peer, 1, WORLD, &request);
        if (call == WAITALL) MPI_Waitall(1, &request, MPI_STATUSES_IGNORE);
        if (call == WAITANY) MPI_Waitany(1, &request, &value, MPI_STATUS_IGNORE);
    } else {
        if (call == PROBE) MPI_Probe(peer, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(NULL, 0, MPI_INT, peer, 1, WORLD, MPI_STATUS_IGNORE);
    }
}

CASE(blocked_calls_sleep) {
    int sleeper = getpid();
    MPI_Bcast(&sleeper, 1, MPI_INT, 1, WORLD);
    for (enum call call = RECV; call <= IBARRIER; call++) {
        if (rank == 0) await_sleeps(sleeper);
        meet_by(call);
    }
}

static long times_slept(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

/* See creating_communicators in completion.c. Sleeping would take some hundreds of naps. */
CASE(duplication_stays_awake) {
    MPI_Comm comm;
    MPI_Request request;
    if (rank == 0) usleep(500000);
    long before = times_slept();
    MPI_Comm_idup(WORLD, &comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(times_slept() - before < 100);
    MPI_Comm_free(&comm);
}

/* For an osc component with a network of its own, which nothing would wake the target for.
 * Sleeping would take several naps for each access. */
CASE(passive_target_stays_awake) {
    enum { ADDS = 50 };
    static long cell;
    long one = 1, old;
    MPI_Win window;
    MPI_Win_create(&cell, sizeof cell, sizeof cell, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    MPI_Barrier(WORLD);
    long before = times_slept();
    for (int i = 0; rank == 1 && i < ADDS; i++) {
        usleep(5000);
        MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        CHECK(old == i);
    }
    if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 1, WORLD);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(rank == 1 || times_slept() - before < 2 * ADDS);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

/* Rank 1 waits for tag 7, with tag 8 in its queue, until it has said so on its standard error. */
CASE(late_message) {
    if (rank == 0) {
        MPI_Send(NULL, 0, MPI_INT, 1, 8, WORLD);
        await_words("errors", "sent tag 8");
        printf("rank 1 said:%s", await_words("errors", "taglane:"));
        MPI_Send(NULL, 0, MPI_INT, 1, 7, WORLD);
        return;
    }
    int usual = dup(STDERR_FILENO);
    CHECK(dup2(creat("errors", 0600), STDERR_FILENO) >= 0);
    for (int tag = 7; tag <= 8; tag++) MPI_Recv(NULL, 0, MPI_INT, 0, tag, WORLD, MPI_STATUS_IGNORE);
    CHECK(dup2(usual, STDERR_FILENO) >= 0);
}
