/* What is still open when some rank calls MPI_Finalize. Each case must come last in its job. */
#include "harness.h"

/* The one message that is received is sent just before MPI_Finalize. */
CASE(leftovers) {
    uint8_t *out = pattern(LARGE, 3), *in = malloc(LARGE);
    MPI_Comm comm = forgiving_world();
    MPI_Datatype strided;
    MPI_Request request;
    MPI_Message message;
    MPI_Type_vector(LARGE / 2, 1, 2, MPI_BYTE, &strided);
    MPI_Type_commit(&strided);
    MPI_Irecv(in, 1, strided, MPI_ANY_SOURCE, 1, comm, &request);
    MPI_Recv_init(in, 1, MPI_INT, peer, 1, WORLD, &request);
    MPI_Send(out, 8, MPI_BYTE, peer, 2, WORLD);
    MPI_Issend(out, 8, MPI_BYTE, peer, 2, comm, &request);
    MPI_Isend(out, 1, strided, peer, 3, WORLD, &request);
    MPI_Isend(out, LARGE, MPI_BYTE, peer, 4, WORLD, &request);
    MPI_Mprobe(peer, 4, WORLD, &message, MPI_STATUS_IGNORE);
    if (rank == 0) {
        MPI_Isend(out, LARGE, MPI_BYTE, 1, 5, WORLD, &request);
        MPI_Request_free(&request);
    } else {
        usleep(100000);
        MPI_Recv(in, LARGE, MPI_BYTE, 0, 5, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, LARGE, 3));
    }
}

/* Long enough for the others to reach MPI_Finalize, and for their leaving to be noticed. */
static const double LATE = 0.6;

/* A rank that has finalized is no error for calls that can end without it. */
CASE(others_finalize_first) {
    if (rank != 0) return;
    int sources[] = {MPI_ANY_SOURCE, 1}, found;
    MPI_Request requests[3];
    MPI_Status status;
    MPI_Message message;
    for (int i = 0; i < 2; i++) MPI_Irecv(NULL, 0, MPI_INT, sources[i], 1, WORLD, &requests[i]);
    for (double end = MPI_Wtime() + LATE; MPI_Wtime() < end; usleep(1000))
        for (int i = 0; i < 2; i++) {
            MPI_Iprobe(sources[i], MPI_ANY_TAG, WORLD, &found, &status);
            CHECK(!found);
            MPI_Improbe(sources[i], MPI_ANY_TAG, WORLD, &found, &message, &status);
            CHECK(!found);
        }
    MPI_Issend(NULL, 0, MPI_INT, 1, 1, WORLD, &requests[2]);
    for (int i = 0; i < 3; i++) {
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], &status);
        CHECK(was_cancelled(&status));
    }
}

/* The sender frees its requests and finalizes. Its receiver comes later than TAGLANE_LINGER. */
CASE(freed_sends_outlive_finalize) {
    Start *starts[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Send_init};
    MPI_Comm comm = forgiving_world();
    uint8_t *in = malloc(LARGE);
    if (rank == 0) attach(2 * LARGE);
    if (rank == 1) usleep(LATE * 1e6);
    for (int i = 0; i < LENGTH(LENGTHS); i++)
        for (int kind = 0; kind < LENGTH(starts); kind++) {
            int len = LENGTHS[i];
            MPI_Request request;
            if (rank == 0) {
                starts[kind](pattern(len, kind), len, MPI_BYTE, 1, 1, comm, &request);
                if (starts[kind] == MPI_Send_init) MPI_Start(&request);
                MPI_Request_free(&request);
            } else if (rank == 1) {
                CHECK(MPI_Recv(in, len, MPI_BYTE, 0, 1, comm, MPI_STATUS_IGNORE) == MPI_SUCCESS);
                CHECK(has_pattern(in, len, kind));
            }
        }
    MPI_Comm_free(&comm);
    free(in);
}
