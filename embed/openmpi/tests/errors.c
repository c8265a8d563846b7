/* Truncation, limits and error handlers, on two ranks. */
#include "harness.h"

#include <signal.h>

enum { GUARD = 8192, CALLS = 10 };

/* Completes one receive by the chosen call, and gives the error of the receive itself. */
static int complete_by(int call, MPI_Request *request, MPI_Status *status) {
    int done = 0, index, error = MPI_SUCCESS;
    while (!done && error == MPI_SUCCESS) switch (call) {
        case 0: return MPI_Wait(request, status);
        case 1: return MPI_Waitany(1, request, &index, status);
        case 2: error = MPI_Test(request, &done, status); break;
        case 3: error = MPI_Testany(1, request, &index, &done, status); break;
        case 4: error = MPI_Waitall(1, request, status), done = 1; break;
        case 5: error = MPI_Waitsome(1, request, &done, &index, status); break;
        case 6: error = MPI_Testall(1, request, &done, status); break;
        default: error = MPI_Testsome(1, request, &done, &index, status);
        }
    if (call < 4 || error == MPI_SUCCESS) return error;
    CHECK_CLASS(error, MPI_ERR_IN_STATUS);
    return status->MPI_ERROR;
}

static void receive_one_byte_short(MPI_Comm comm, int len, int call, bool early, bool strided) {
    int stride = strided ? 2 : 1, span = (len - 1) * stride, error;
    uint8_t *in = malloc(span + GUARD);
    MPI_Datatype type;
    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    MPI_Type_create_resized(MPI_BYTE, 0, stride, &type);
    MPI_Type_commit(&type);
    memset(in, 0xEE, span + GUARD);
    if (early && call < 8) MPI_Irecv(in, len - 1, type, 0, MPI_ANY_TAG, comm, &request);
    MPI_Barrier(comm);
    if (!early) MPI_Probe(0, 7, comm, &status);
    if (!early && call < 8) MPI_Irecv(in, len - 1, type, 0, MPI_ANY_TAG, comm, &request);
    if (call < 8) {
        error = complete_by(call, &request, &status);
        CHECK(request == MPI_REQUEST_NULL);
    } else if (call == 8) {
        error = MPI_Recv(in, len - 1, type, 0, 7, comm, &status);
    } else {
        MPI_Mprobe(0, 7, comm, &message, MPI_STATUS_IGNORE);
        error = MPI_Mrecv(in, len - 1, type, &message, &status);
    }
    CHECK_CLASS(error, MPI_ERR_TRUNCATE);
    CHECK(status.MPI_SOURCE == 0 && status.MPI_TAG == 7);
    for (int at = span; at < span + GUARD; at++) CHECK(in[at] == 0xEE);
    for (int at = 0; at < len - 1; at++) in[at] = in[at * stride];
    CHECK(has_pattern(in, len - 1, len));
    MPI_Type_free(&type);
    free(in);
}

CASE(truncation) {
    MPI_Comm comm = forgiving_world();
    for (int i = 1; i < LENGTH(LENGTHS) - 1; i++)
        for (int variant = 0; variant < 4 * CALLS; variant++) {
            int len = LENGTHS[i], next = variant;
            if (rank == 0) {
                uint8_t *out = pattern(len, len);
                MPI_Barrier(comm);
                int error = (variant % 3 ? MPI_Send : MPI_Ssend)(out, len, MPI_BYTE, 1, 7, comm);
                CHECK(error == MPI_SUCCESS);
                MPI_Send(&next, 1, MPI_INT, 1, 7, comm);
                free(out);
            } else {
                receive_one_byte_short(comm, len, variant / 4, variant & 1, variant & 2);
                CHECK(MPI_Recv(&next, 1, MPI_INT, 0, 7, comm, MPI_STATUS_IGNORE) == MPI_SUCCESS);
                CHECK(next == variant);
            }
        }
    MPI_Comm_free(&comm);
}

CASE(truncated_persistent_receives_restart) {
    MPI_Comm comm = forgiving_world();
    MPI_Request request;
    MPI_Status status;
    int value;
    MPI_Recv_init(&value, 1, MPI_INT, peer, 1, comm, &request);
    for (int call = 0; call < 8; call++)
        for (int count = 2; count > 0; count--) {
            int out[2] = {call + count, 0};
            MPI_Start(&request);
            MPI_Send(out, count, MPI_INT, peer, 1, comm);
            CHECK_CLASS(complete_by(call, &request, &status),
                        count == 2 ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
            CHECK(value == call + count && request != MPI_REQUEST_NULL);
        }
    MPI_Request_free(&request);
    CHECK(request == MPI_REQUEST_NULL);
    MPI_Comm_free(&comm);
}

static int handled_class;

static void note_error(MPI_Comm *comm, int *error, ...) {
    (void)comm;
    CHECK(handled_class == MPI_SUCCESS);
    handled_class = class_of(*error);
}

/* The handler runs once, and even if the communicator has been freed. */
CASE(error_handlers) {
    MPI_Comm comm = forgiving_world();
    MPI_Errhandler handler;
    MPI_Request requests[3];
    MPI_Status statuses[3];
    int in[3], out[2] = {1, 2};
    MPI_Comm_create_errhandler(note_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    for (int i = 0; i < 3; i++) MPI_Irecv(&in[i], 1, MPI_INT, peer, i, comm, &requests[i]);
    for (int i = 0; i < 3; i++) MPI_Send(out, i == 1 ? 2 : 1, MPI_INT, peer, i, comm);
    MPI_Comm_free(&comm);
    CHECK_CLASS(MPI_Waitall(3, requests, statuses), MPI_ERR_IN_STATUS);
    CHECK(handled_class == MPI_ERR_TRUNCATE);
    for (int i = 0; i < 3; i++) {
        CHECK_CLASS(statuses[i].MPI_ERROR, i == 1 ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
        CHECK(requests[i] == MPI_REQUEST_NULL && in[i] == 1);
    }
}

CASE(fatal_truncation) {
    int values[2] = {0};
    MPI_Sendrecv(values, 2, MPI_INT, peer, 1, &size, 1, MPI_INT, peer, 1, WORLD, MPI_STATUS_IGNORE);
}

CASE(largest_tag) {
    MPI_Comm comm = forgiving_world();
    MPI_Status status;
    int *limit, found, value;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &limit, &found);
    CHECK(found && *limit == 8388607);
    MPI_Sendrecv(&rank, 1, MPI_INT, peer, *limit, &value, 1, MPI_INT, peer, MPI_ANY_TAG, comm,
                 &status);
    CHECK(value == peer && status.MPI_TAG == *limit);
    CHECK_CLASS(MPI_Send(&rank, 1, MPI_INT, peer, *limit + 1, comm), MPI_ERR_TAG);
    CHECK_CLASS(MPI_Recv(&value, 1, MPI_INT, peer, *limit + 1, comm, &status), MPI_ERR_TAG);
    CHECK_CLASS(MPI_Iprobe(peer, *limit + 1, comm, &found, &status), MPI_ERR_TAG);
    CHECK_CLASS(MPI_Send(&rank, 1, MPI_INT, size, 0, comm), MPI_ERR_RANK);
    MPI_Comm_free(&comm);
}

CASE(contexts_run_out) {
    enum { CONTEXTS = 65536 };
    static MPI_Comm comms[CONTEXTS];
    MPI_Comm parent = forgiving_world();
    int made = 0, value;
    while (made < CONTEXTS && MPI_Comm_dup(parent, &comms[made]) == MPI_SUCCESS) made++;
    CHECK(made > 65000 && made < CONTEXTS);
    MPI_Comm_free(&comms[made - 1]);
    CHECK(MPI_Comm_dup(parent, &comms[made - 1]) == MPI_SUCCESS);
    MPI_Allreduce(&made, &value, 1, MPI_INT, MPI_SUM, comms[made - 1]);
    CHECK(value == made * size);
    while (made > 0) MPI_Comm_free(&comms[--made]);
}

/* It must come last, on three ranks. Rank 1 dies, and the others leave without MPI_Finalize. */
CASE(peer_dies) {
    MPI_Comm comm = forgiving_world();
    MPI_Request requests[2], tested[2];
    MPI_Status statuses[2];
    int value = rank, done;
    if (rank == 1) {
        /* A receive that is posted after the death is known fails at once, so those come first. */
        MPI_Recv(NULL, 0, MPI_INT, 0, 1, comm, statuses);
        MPI_Send(&value, 1, MPI_INT, 0, 1, comm);
        raise(SIGKILL);
    } else if (rank == 0) {
        for (int i = 0; i < 2; i++) MPI_Irecv(NULL, 0, MPI_INT, 2 - i, 2, comm, &requests[i]);
        MPI_Irecv(NULL, 0, MPI_INT, 1, 3, comm, &tested[1]);
        MPI_Send(NULL, 0, MPI_INT, 1, 1, comm);
        CHECK_CLASS(MPI_Waitall(2, requests, statuses), MPI_ERR_IN_STATUS);
        CHECK(statuses[0].MPI_ERROR == MPI_ERR_PENDING);
        CHECK_CLASS(statuses[1].MPI_ERROR, MPI_ERR_OTHER);
        tested[0] = requests[0];
        CHECK_CLASS(MPI_Testall(2, tested, &done, statuses), MPI_ERR_IN_STATUS);
        CHECK(!done && statuses[0].MPI_ERROR == MPI_ERR_PENDING);
        CHECK_CLASS(statuses[1].MPI_ERROR, MPI_ERR_OTHER);
        CHECK(MPI_Recv(&value, 1, MPI_INT, 1, 1, comm, statuses) == MPI_SUCCESS && value == 1);
        CHECK_CLASS(MPI_Ssend(NULL, 0, MPI_INT, 1, 1, comm), MPI_ERR_OTHER);
        CHECK(MPI_Send(NULL, 0, MPI_INT, 2, 2, comm) == MPI_SUCCESS);
        CHECK(MPI_Wait(requests, statuses) == MPI_SUCCESS);
    } else {
        CHECK(MPI_Recv(NULL, 0, MPI_INT, 0, 2, comm, statuses) == MPI_SUCCESS);
        CHECK(MPI_Send(NULL, 0, MPI_INT, 0, 2, comm) == MPI_SUCCESS);
    }
    printf("rank %d carried on\n", rank);
    exit(0);
}

/* The child runs no case, and fails in MPI_Init. */