/* What only Open MPI 5 has: sessions, partitioned messages and accelerators. */
#define _GNU_SOURCE
#include "harness.h"

#if OMPI_MAJOR_VERSION >= 5
#include <dlfcn.h>
#include <pthread.h>

static MPI_Session session_for(const char *level) {
    MPI_Session session;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", level);
    MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Info_free(&info);
    return session;
}

static MPI_Comm from_group(MPI_Group group, const char *name) {
    MPI_Comm comm;
    MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    return comm;
}

static MPI_Comm from_set(MPI_Session session, const char *set, const char *name) {
    MPI_Group group;
    MPI_Group_from_session_pset(session, set, &group);
    MPI_Comm comm = from_group(group, name);
    MPI_Group_free(&group);
    return comm;
}

static MPI_Session only_session;

MPI_Comm start_session(void) {
    only_session = session_for("MPI_THREAD_SINGLE");
    return from_set(only_session, "mpi://WORLD", "cases");
}

void end_session(void) {
    MPI_Comm_free(&WORLD);
    MPI_Session_finalize(&only_session);
}

static void pass_round(MPI_Comm comm, int value) {
    int own, members, got = -1, sum;
    MPI_Comm_rank(comm, &own);
    MPI_Comm_size(comm, &members);
    MPI_Sendrecv(&value, 1, MPI_INT, (own + 1) % members, 1, &got, 1, MPI_INT, MPI_ANY_SOURCE, 1,
                 comm, MPI_STATUS_IGNORE);
    MPI_Allreduce(&got, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(got == value && sum == members * value);
}

/* Each rank has other contexts in use, so no first choice suits them all. */
CASE(groups_agree_on_contexts) {
    MPI_Session session = session_for("MPI_THREAD_SINGLE");
    MPI_Comm alone[12], made[3], between, merged;
    MPI_Comm self = from_set(session, "mpi://SELF", (char[]){'a' + (char)rank, 0});
    for (int i = 0; i < LENGTH(alone); i++) MPI_Comm_dup(self, &alone[i]);
    for (int i = rank; i < LENGTH(alone); i += size) MPI_Comm_free(&alone[i]);
    for (int i = 0; i < LENGTH(made); i++)
        made[i] = from_set(session, "mpi://WORLD", (char[]){'0' + (char)i, 0});
    for (int i = 0; i < LENGTH(made); i++) pass_round(made[i], i);
    for (int i = 0; i < LENGTH(alone); i++)
        if (alone[i] != MPI_COMM_NULL) pass_round(alone[i], i), MPI_Comm_free(&alone[i]);

    MPI_Group all, first, rest;
    MPI_Comm_group(made[0], &all);
    MPI_Group_incl(all, 1, (int[]){0}, &first);
    MPI_Group_excl(all, 1, (int[]){0}, &rest);
    MPI_Intercomm_create_from_groups(rank ? rest : first, 0, rank ? first : rest, 0, "between",
                                     MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &between);
    MPI_Intercomm_merge(between, rank, &merged);
    pass_round(merged, 7);
    MPI_Comm_free(&merged), MPI_Comm_free(&between), MPI_Comm_free(&self);
    for (int i = 0; i < LENGTH(made); i++) MPI_Comm_free(&made[i]);
    MPI_Group_free(&all), MPI_Group_free(&first), MPI_Group_free(&rest);
    MPI_Session_finalize(&session);
}

static void *pass_many(void *comm) {
    for (int i = 0; i < 300; i++) pass_round(comm, i);
    return NULL;
}

CASE(a_later_session_has_threads) {
    MPI_Session session = session_for("MPI_THREAD_MULTIPLE");
    MPI_Comm comms[] = {from_set(session, "mpi://WORLD", "one"),
                        from_set(session, "mpi://WORLD", "two")};
    pthread_t other;
    CHECK(pthread_create(&other, NULL, pass_many, comms[0]) == 0);
    pass_many(comms[1]);
    pthread_join(other, NULL);
    MPI_Comm_free(&comms[0]), MPI_Comm_free(&comms[1]);
    MPI_Session_finalize(&session);
}

static void *use_a_session_with_threads(void *unused) {
    MPI_Session session = session_for("MPI_THREAD_MULTIPLE");
    MPI_Comm comm = from_set(session, "mpi://WORLD", "aside");
    pass_many(comm);
    MPI_Comm_free(&comm);
    MPI_Session_finalize(&session);
    return unused;
}

CASE(another_thread_opens_a_session) {
    pthread_t other;
    CHECK(pthread_create(&other, NULL, use_a_session_with_threads, NULL) == 0);
    pthread_join(other, NULL);
}

/* With --session, this closes the engine and opens another. */
CASE(sessions_follow_each_other) {
    int (*is_connected)(void) = dlsym(RTLD_DEFAULT, "PMIx_Initialized");
    pass_round(WORLD, 2);
    end_session();
    CHECK(is_connected && is_connected());
    WORLD = start_session();
    pass_round(WORLD, 3);
}

/* Open MPI takes itself to have threads from now on. The case must leave the ranks unconnected. */
CASE(unconnected_session_asks_for_threads) {
    MPI_Session session = session_for("MPI_THREAD_MULTIPLE");
    MPI_Session_finalize(&session);
}

CASE(partitioned_messages) {
    enum { PARTS = 4, EACH = 50000 };
    if (rank > 1) return;
    uint8_t *bytes = calloc(PARTS, EACH);
    MPI_Request request;
    if (rank == 0)
        MPI_Psend_init(bytes, PARTS, EACH, MPI_BYTE, 1, 5, WORLD, MPI_INFO_NULL, &request);
    else
        MPI_Precv_init(bytes, PARTS, EACH, MPI_BYTE, 0, 5, WORLD, MPI_INFO_NULL, &request);
    for (unsigned round = 0; round < 3; round++) {
        uint8_t *expected = pattern(PARTS * EACH, round);
        if (rank == 0) memcpy(bytes, expected, PARTS * EACH);
        MPI_Start(&request);
        for (int part = PARTS; rank == 0 && part-- > 0;) MPI_Pready(part, request);
        for (int arrived = 0; rank == 1 && round == 1 && !arrived;)
            MPI_Parrived(request, 2, &arrived);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(has_pattern(bytes, PARTS * EACH, round));
        free(expected);
    }
    MPI_Request_free(&request);
    free(bytes);
}

/* The stand-in accelerator's memory, and the same bytes where the test can reach them. */
static uint8_t *device, *view;
enum { SECOND_HALF = 32 << 20 };

static void find_device(void) {
    void *stand_in = dlopen(getenv("STAND_IN_ACCELERATOR"), RTLD_NOW | RTLD_NOLOAD);
    CHECK(stand_in);
    device = *(uint8_t **)dlsym(stand_in, "stand_in_device");
    view = *(uint8_t **)dlsym(stand_in, "stand_in_view");
}

static void fill_device(size_t len, unsigned seed) {
    uint8_t *bytes = pattern(len, seed);
    memcpy(view, bytes, len);
    memset(view + SECOND_HALF, 0, len);
    free(bytes);
}

enum Way { BLOCKING, NONBLOCKING, PERSISTENT, MATCHED, BUFFERED, WAYS };

static void swap_by(enum Way way, int count, MPI_Datatype type) {
    void *in = device + SECOND_HALF;
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Message message;
    switch (way) {
    case BLOCKING:
        for (int turn = 0; turn < 2; turn++)
            if (turn == rank)
                MPI_Send(device, count, type, peer, 1, WORLD);
            else
                MPI_Recv(in, count, type, peer, 1, WORLD, MPI_STATUS_IGNORE);
        return;
    case PERSISTENT:
        MPI_Recv_init(in, count, type, peer, 1, WORLD, &requests[0]);
        MPI_Send_init(device, count, type, peer, 1, WORLD, &requests[1]);
        MPI_Startall(2, requests);
        break;
    case MATCHED:
        MPI_Isend(device, count, type, peer, 1, WORLD, &requests[1]);
        MPI_Mprobe(peer, 1, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(in, count, type, &message, MPI_STATUS_IGNORE);
        break;
    default:
        MPI_Irecv(in, count, type, peer, 1, WORLD, &requests[0]);
        Start *start = way == BUFFERED ? MPI_Ibsend : MPI_Isend;
        start(device, count, type, peer, 1, WORLD, &requests[1]);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    if (way == PERSISTENT) MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
}

CASE(device_messages) {
    find_device();
    MPI_Datatype every_other;
    MPI_Type_vector(20000, 8, 16, MPI_BYTE, &every_other);
    MPI_Type_commit(&every_other);
    attach(3 * LARGE);
    uint8_t *theirs = pattern(16 * 20000, (unsigned)peer);
    for (enum Way way = 0; way < WAYS; way++) {
        for (int i = 0; i < LENGTH(LENGTHS); i++) {
            fill_device((size_t)LENGTHS[i], (unsigned)rank);
            swap_by(way, LENGTHS[i], MPI_BYTE);
            CHECK(has_pattern(view + SECOND_HALF, (size_t)LENGTHS[i], (unsigned)peer));
        }
        fill_device(16 * 20000, (unsigned)rank);
        swap_by(way, 1, every_other);
        for (int at = 0; at < 16 * 20000; at++)
            CHECK(view[SECOND_HALF + at] == (at % 16 < 8 ? theirs[at] : 0));
    }
    detach();
    free(theirs);
    MPI_Type_free(&every_other);
}

/* Only rank 0's buffers are on the device. */
CASE(device_collectives) {
    find_device();
    int *in = (int *)view, *out = (int *)(view + SECOND_HALF);
    void *input = rank ? view : device, *output = (rank ? view : device) + SECOND_HALF;
    for (int count = 1; count <= 100000; count *= 10) {
        for (int i = 0; i < size * count; i++) in[i] = i + rank;
        MPI_Allreduce(input, output, count, MPI_INT, MPI_SUM, WORLD);
        for (int i = 0; i < count; i++) CHECK(out[i] == size * i + size * (size - 1) / 2);
        MPI_Allgather(input, count, MPI_INT, output, count, MPI_INT, WORLD);
        for (int i = 0; i < size * count; i++) CHECK(out[i] == i % count + i / count);
        MPI_Alltoall(input, count, MPI_INT, output, count, MPI_INT, WORLD);
        for (int i = 0; i < size * count; i++)
            CHECK(out[i] == rank * count + i % count + i / count);
        MPI_Bcast(input, count, MPI_INT, 1, WORLD);
        for (int i = 0; i < count; i++) CHECK(in[i] == i + 1);
    }
}

#else

MPI_Comm start_session(void) {
    fail(__FILE__, __LINE__, "OMPI_MAJOR_VERSION >= 5");
}

void end_session(void) {}

#endif
