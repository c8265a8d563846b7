/* The rest of Open MPI on top of the component: communicators, collectives, windows and files. */
#include "harness.h"

static MPI_Request post_wildcard(MPI_Comm comm, int *value) {
    MPI_Request request;
    MPI_Irecv(value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &request);
    return request;
}

/* The wildcard has seen nothing, and takes the first message of a user. */
static void check_wildcard(MPI_Comm comm, MPI_Request request, const int *value) {
    MPI_Status status;
    int done, sent = 42;
    MPI_Test(&request, &done, &status);
    CHECK(!done);
    MPI_Barrier(comm);
    MPI_Send(&sent, 1, MPI_INT, (rank + 1) % size, 3, comm);
    MPI_Wait(&request, &status);
    CHECK(*value == 42 && status.MPI_TAG == 3);
}

CASE(wildcard_beside_rolling_tags) {
    enum { AT_ONCE = 128 };
    MPI_Request barriers[AT_ONCE];
    int value;
    MPI_Request wildcard = post_wildcard(WORLD, &value);
    for (long round = 0; round < (1 << 24) + 4096; round += AT_ONCE) {
        for (int i = 0; i < AT_ONCE; i++) MPI_Ibarrier(WORLD, &barriers[i]);
        MPI_Waitall(AT_ONCE, barriers, MPI_STATUSES_IGNORE);
    }
    check_wildcard(WORLD, wildcard, &value);
}

CASE(wildcard_beside_neighbors) {
    MPI_Comm ring;
    int value, out[2] = {2 * rank, 2 * rank + 1}, in[2];
    MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
    MPI_Request wildcard = post_wildcard(ring, &value);
    MPI_Neighbor_alltoall(out, 1, MPI_INT, in, 1, MPI_INT, ring);
    CHECK(in[0] == 2 * ((rank + size - 1) % size) + 1 && in[1] == 2 * ((rank + 1) % size));
    check_wildcard(ring, wildcard, &value);
    MPI_Comm_free(&ring);
}

/* Each rank but the first is blocked in a point-to-point call that ends only after the collective,
 * which needs several rounds of its help. */
CASE(blocking_calls_drive_collectives) {
    enum { COUNT = 100000 };
    int *values = malloc(COUNT * sizeof *values);
    for (int call = 0; call < 3; call++) {
        MPI_Request request;
        for (int i = 0; i < COUNT; i++) values[i] = i;
        MPI_Iallreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, WORLD, &request);
        if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int other = 1; other < size; other++) {
            if (rank != 0 && rank != other) continue;
            int partner = rank ? 0 : other;
            if (rank != 0 && call == 1) MPI_Probe(0, 1, WORLD, MPI_STATUS_IGNORE);
            if ((rank == 0) == (call < 2))
                MPI_Ssend(NULL, 0, MPI_INT, partner, 1, WORLD);
            else
                MPI_Recv(NULL, 0, MPI_INT, partner, 1, WORLD, MPI_STATUS_IGNORE);
        }
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < COUNT; i++) CHECK(values[i] == i * size);
    }
    free(values);
}

CASE(collectives) {
    for (int i = 0; i < LENGTH(LENGTHS); i++) {
        int len = LENGTHS[i], root = i % size, sum = 0;
        uint8_t *bytes = pattern(len, rank);
        MPI_Request requests[2];
        MPI_Ibcast(bytes, len, MPI_BYTE, root, WORLD, &requests[0]);
        MPI_Ireduce(&rank, &sum, 1, MPI_INT, MPI_SUM, root, WORLD, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(has_pattern(bytes, len, root) && (rank != root || sum == size * (size - 1) / 2));
        free(bytes);
    }
}

CASE(intercommunicators) {
    MPI_Comm half, inter, copy, merged;
    int own, others, sum, value;
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    int last = size - 1, leader = last % 2 == rank % 2 ? last - 1 : last;
    MPI_Intercomm_create(half, 0, WORLD, leader, 5, &inter);
    MPI_Comm_dup(inter, &copy);
    MPI_Comm_rank(copy, &own);
    MPI_Comm_remote_size(copy, &others);
    for (int to = 0; to < others; to++) MPI_Send(&own, 1, MPI_INT, to, rank, copy);
    for (int n = 0; n < others; n++) {
        MPI_Status status;
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, copy, &status);
        CHECK(status.MPI_SOURCE == value && status.MPI_TAG == leader - 2 * value);
    }
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, inter);
    CHECK(sum == others);
    MPI_Intercomm_merge(inter, rank % 2, &merged);
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, merged);
    CHECK(sum == size);
    MPI_Comm_free(&merged), MPI_Comm_free(&copy), MPI_Comm_free(&inter), MPI_Comm_free(&half);
}

/* Contexts are reused by changing sets of ranks. Each time a message is left unreceived, and the
 * first is sent while the others may still be creating the communicator. */
CASE(contexts_are_reused) {
    uint64_t state = 7;
    for (int round = 0; round < 200; round++) {
        MPI_Comm comm;
        MPI_Request request;
        MPI_Group world, group;
        int own, members, value, left_out = next_random(&state) % size;
        MPI_Comm_group(WORLD, &world);
        MPI_Group_excl(world, 1, &left_out, &group);
        switch (next_random(&state) % 5) {
        case 0: MPI_Comm_split(WORLD, rank == left_out ? MPI_UNDEFINED : 0, -rank, &comm); break;
        case 1: MPI_Comm_split(WORLD, rank == left_out, rank, &comm); break;
        case 2: MPI_Comm_create(WORLD, group, &comm); break;
        case 3: MPI_Cart_create(WORLD, 1, (int[]){size - 1}, (int[]){0}, 0, &comm); break;
        default: MPI_Comm_idup(WORLD, &comm, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        MPI_Group_free(&group), MPI_Group_free(&world);
        if (comm == MPI_COMM_NULL) continue;
        MPI_Comm_rank(comm, &own);
        MPI_Comm_size(comm, &members);
        for (int n = 0; n < 2; n++) MPI_Send(&round, 1, MPI_INT, (own + 1) % members, 1, comm);
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 1, comm, MPI_STATUS_IGNORE);
        CHECK(value == round);
        MPI_Comm_free(&comm);
    }
}

CASE(windows) {
    enum { COUNT = 50000, ADDS = 200 };
    int right = (rank + 1) % size, left = (rank + size - 1) % size, old;
    int *exposed = calloc(COUNT, sizeof(int)), *values = malloc(COUNT * sizeof(int));
    MPI_Win window;
    MPI_Win_create(exposed, COUNT * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    for (int i = 0; i < COUNT; i++) values[i] = i * size + rank;
    MPI_Win_fence(0, window);
    MPI_Put(values + 2, COUNT - 2, MPI_INT, right, 2, COUNT - 2, MPI_INT, window);
    MPI_Win_fence(0, window);
    for (int i = 2; i < COUNT; i++) CHECK(exposed[i] == i * size + left);
    MPI_Get(values, COUNT, MPI_INT, left, 0, COUNT, MPI_INT, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(values[COUNT - 1] == (COUNT - 1) * size + (left + size - 1) % size);

    /* The target does nothing but wait in a receive, and accumulates keep their order. */
    if (rank != 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        for (int i = 0; i < ADDS; i++) {
            values[i] = i;
            MPI_Accumulate(&(int){1}, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
            MPI_Win_flush_local(0, window);
            MPI_Accumulate(&values[i], 1, MPI_INT, 0, 1, 1, MPI_INT, MPI_REPLACE, window);
        }
        MPI_Fetch_and_op(NULL, &old, MPI_INT, 0, 1, MPI_NO_OP, window);
        MPI_Win_unlock(0, window);
        CHECK(old == ADDS - 1);
        MPI_Send(NULL, 0, MPI_INT, 0, 1, WORLD);
    }
    for (int other = 1; rank == 0 && other < size; other++)
        MPI_Recv(NULL, 0, MPI_INT, other, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Win_free(&window);
    CHECK(rank != 0 || exposed[0] == ADDS * (size - 1));
    free(exposed), free(values);
}

CASE(files) {
    enum { COUNT = 20000 };
    int *values = malloc(COUNT * size * sizeof(int));
    MPI_Datatype interleaved;
    MPI_Request request;
    MPI_File file;
    MPI_Type_create_resized(MPI_INT, 0, size * sizeof(int), &interleaved);
    MPI_Type_commit(&interleaved);
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE;
    CHECK(MPI_File_open(WORLD, "file.bin", mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    MPI_File_set_view(file, rank * sizeof(int), MPI_INT, interleaved, "native", MPI_INFO_NULL);
    for (int i = 0; i < COUNT; i++) values[i] = i * size + rank;
    MPI_File_write_all(file, values, COUNT, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_sync(file);
    MPI_Barrier(WORLD);
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    MPI_File_iread_at(file, 0, values, COUNT * size, MPI_INT, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT * size; i++) CHECK(values[i] == i);
    MPI_File_close(&file);
    MPI_Type_free(&interleaved);
    free(values);
}

/* Ranks 0 and 1 meet through a port, as two jobs would. */
CASE(ports_within_a_job) {
    char port[MPI_MAX_PORT_NAME] = {0};
    MPI_Comm other;
    int value = -1;
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    if (rank > 1) return;
    (rank ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
    MPI_Sendrecv(&rank, 1, MPI_INT, 0, 1, &value, 1, MPI_INT, 0, 1, other, MPI_STATUS_IGNORE);
    CHECK(value == peer);
    MPI_Comm_disconnect(&other);
    if (rank == 0) MPI_Close_port(port);
}
