/* Send modes, persistent requests, probes, cancels and completion calls, on two ranks. */
#include "harness.h"

CASE(send_modes) {
    int (*blocking[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {
        MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    Start *nonblocking[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    attach(2 * (LARGE + MPI_BSEND_OVERHEAD));
    for (int i = 0; i < LENGTH(LENGTHS); i++)
        for (int mode = 0; mode < 8; mode++) {
            int len = LENGTHS[i];
            uint8_t *out = pattern(len, rank + mode), *in = malloc(len + 8);
            MPI_Request receive, send = MPI_REQUEST_NULL;
            MPI_Status status = {.MPI_ERROR = 12345};
            MPI_Irecv(in, len + 8, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receive);
            MPI_Barrier(WORLD);
            if (mode < 4)
                blocking[mode](out, len, MPI_BYTE, peer, mode, WORLD);
            else
                nonblocking[mode - 4](out, len, MPI_BYTE, peer, mode, WORLD, &send);
            MPI_Wait(&send, MPI_STATUS_IGNORE);
            memset(out, 0, len);
            MPI_Wait(&receive, &status);
            CHECK(status.MPI_SOURCE == peer && status.MPI_TAG == mode && !was_cancelled(&status));
            CHECK(status.MPI_ERROR == 12345 && count_of(&status, MPI_BYTE) == len);
            CHECK(receive == MPI_REQUEST_NULL && has_pattern(in, len, peer + mode));
            free(out), free(in);
        }
    detach();
}

CASE(synchronous_sends_wait) {
    MPI_Request request;
    int done = 0;
    MPI_Issend(NULL, 0, MPI_BYTE, peer, 1, WORLD, &request);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 100 && !done; i++) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(NULL, 0, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

CASE(persistent_modes) {
    Start *inits[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    attach(2 * (LARGE + MPI_BSEND_OVERHEAD));
    for (int i = 0; i < LENGTH(LENGTHS); i++)
        for (int mode = 0; mode < 4; mode++) {
            int len = LENGTHS[i];
            uint8_t *out = malloc(len + 1), *in = malloc(len + 1);
            MPI_Request requests[3];
            MPI_Status statuses[3];
            MPI_Recv_init(in, len, MPI_BYTE, mode % 2 ? MPI_ANY_SOURCE : peer, 4, WORLD, requests);
            inits[mode](out, len, MPI_BYTE, peer, 4, WORLD, &requests[1]);
            inits[mode](out, len, MPI_BYTE, MPI_PROC_NULL, 4, WORLD, &requests[2]);
            MPI_Waitall(3, requests, statuses);
            CHECK(statuses[0].MPI_SOURCE == MPI_ANY_SOURCE && statuses[0].MPI_TAG == MPI_ANY_TAG);
            for (int round = 0; round < 3; round++) {
                memset(out, round + rank, len);
                MPI_Start(&requests[0]);
                MPI_Barrier(WORLD);
                MPI_Startall(2, &requests[1]);
                MPI_Waitall(3, requests, statuses);
                CHECK(statuses[0].MPI_SOURCE == peer && count_of(statuses, MPI_BYTE) == len);
                for (int at = 0; at < len; at++) CHECK(in[at] == round + peer);
            }
            for (int r = 0; r < 3; r++) MPI_Request_free(&requests[r]);
            free(out), free(in);
        }
    detach();
}

CASE(bsend_accounting) {
    MPI_Comm comm = forgiving_world();
    uint8_t *bytes = pattern(LARGE, 1);
    if (rank == 0) {
        MPI_Request request;
        CHECK_CLASS(MPI_Bsend(bytes, 8, MPI_BYTE, 1, 9, comm), MPI_ERR_BUFFER);
        attach(2 * (LARGE + MPI_BSEND_OVERHEAD));
        CHECK_CLASS(MPI_Bsend(bytes, LARGE, MPI_BYTE, 1, 1, comm), MPI_SUCCESS);
        CHECK_CLASS(MPI_Bsend(bytes, LARGE, MPI_BYTE, 1, 2, comm), MPI_SUCCESS);
        CHECK_CLASS(MPI_Ibsend(bytes, LARGE, MPI_BYTE, 1, 9, comm, &request), MPI_ERR_BUFFER);
        MPI_Bsend_init(bytes, LARGE, MPI_BYTE, 1, 9, comm, &request);
        MPI_Startall(1, &request);
        CHECK_CLASS(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_ERR_BUFFER);
        MPI_Request_free(&request);
        memset(bytes, 0, LARGE);
        MPI_Barrier(comm);
        detach();
    } else {
        MPI_Barrier(comm);
        for (int tag = 1; tag <= 2; tag++) {
            MPI_Status status;
            memset(bytes, 0, LARGE);
            MPI_Recv(bytes, LARGE, MPI_BYTE, 0, MPI_ANY_TAG, comm, &status);
            CHECK(status.MPI_TAG == tag && has_pattern(bytes, LARGE, 1));
        }
    }
    free(bytes);
    MPI_Comm_free(&comm);
}

CASE(probes) {
    for (int i = 0; i < LENGTH(LENGTHS); i++) {
        int len = LENGTHS[i], found = 1;
        uint8_t *out[] = {pattern(len, 0), pattern(len, 1), pattern(len, 2)}, *in = malloc(len + 1);
        MPI_Request sends[3], receive;
        MPI_Message first, second;
        MPI_Status status;
        MPI_Improbe(peer, 6, WORLD, &found, &first, &status);
        CHECK(!found);
        for (int n = 0; n < 3; n++) MPI_Isend(out[n], len, MPI_BYTE, peer, 5, WORLD, &sends[n]);
        while (!found) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
        CHECK(status.MPI_SOURCE == peer && count_of(&status, MPI_BYTE) == len);
        MPI_Mprobe(peer, 5, WORLD, &first, &status);
        for (found = 0; !found;) MPI_Improbe(peer, MPI_ANY_TAG, WORLD, &found, &second, &status);
        MPI_Probe(peer, 5, WORLD, &status);
        CHECK(status.MPI_TAG == 5 && count_of(&status, MPI_BYTE) == len);
        MPI_Recv(in, len, MPI_BYTE, peer, 5, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, len, 2));
        second = MPI_Message_f2c(MPI_Message_c2f(second));
        MPI_Imrecv(in, len, MPI_BYTE, &second, &receive);
        MPI_Wait(&receive, &status);
        CHECK(second == MPI_MESSAGE_NULL && status.MPI_TAG == 5 && has_pattern(in, len, 1));
        MPI_Mrecv(in, len, MPI_BYTE, &first, &status);
        CHECK(first == MPI_MESSAGE_NULL && status.MPI_SOURCE == peer && has_pattern(in, len, 0));
        MPI_Waitall(3, sends, MPI_STATUSES_IGNORE);
        MPI_Barrier(WORLD);
        free(out[0]), free(out[1]), free(out[2]), free(in);
    }
}

/* An unmatched synchronous or large send is withdrawn. Any other is withdrawn or delivered. */
CASE(cancel_sends) {
    Start *starts[] = {MPI_Isend, MPI_Issend, MPI_Ssend_init};
    uint8_t *bytes = pattern(LARGE, 0);
    for (int i = 0; i < LENGTH(LENGTHS); i++)
        for (int kind = 0; kind < 6; kind++) {
            int len = LENGTHS[i], cancelled = 0, found;
            MPI_Request request;
            MPI_Status status;
            if (rank == 0) starts[kind % 3](bytes, len, MPI_BYTE, 1, 1, WORLD, &request);
            if (rank == 0 && kind % 3 == 2) MPI_Start(&request);
            if (kind >= 3) MPI_Barrier(WORLD);
            if (rank == 0) {
                MPI_Cancel(&request);
                MPI_Wait(&request, &status);
                cancelled = was_cancelled(&status);
                CHECK(cancelled || (kind % 3 == 0 && len < LARGE) || kind < 3);
                CHECK(cancelled || kind % 3 == 0);
                if (kind % 3 == 2) MPI_Request_free(&request);
            }
            MPI_Bcast(&cancelled, 1, MPI_INT, 0, WORLD);
            if (rank == 1 && !cancelled) MPI_Recv(bytes, len, MPI_BYTE, 0, 1, WORLD, &status);
            MPI_Iprobe(peer, 1, WORLD, &found, &status);
            CHECK(!found);
            MPI_Barrier(WORLD);
        }
    free(bytes);
}

/* It needs TAGLANE_EAGER_LIMIT=0. */
CASE(cancel_short_sends) {
    MPI_Request request;
    MPI_Status status;
    MPI_Isend(&rank, 1, MPI_BYTE, peer, 1, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    CHECK(was_cancelled(&status));
}

CASE(cancel_receives) {
    int value = -1;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    CHECK(was_cancelled(&status) && request == MPI_REQUEST_NULL);

    MPI_Recv_init(&value, 1, MPI_INT, peer, 1, WORLD, &request);
    MPI_Start(&request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    CHECK(was_cancelled(&status) && value == -1);
    MPI_Barrier(WORLD);
    MPI_Start(&request);
    MPI_Ssend(&rank, 1, MPI_INT, peer, 1, WORLD);
    MPI_Barrier(WORLD);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    CHECK(!was_cancelled(&status) && value == peer);
    MPI_Request_free(&request);
}

CASE(null_process) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Message message;
    MPI_Irecv(&peer, 1, MPI_INT, MPI_PROC_NULL, 1, WORLD, &requests[0]);
    MPI_Recv_init(&peer, 1, MPI_INT, MPI_PROC_NULL, 1, WORLD, &requests[1]);
    MPI_Start(&requests[1]);
    MPI_Waitall(2, requests, statuses);
    for (int i = 0; i < 2; i++) {
        CHECK(statuses[i].MPI_SOURCE == MPI_PROC_NULL && statuses[i].MPI_TAG == MPI_ANY_TAG);
        CHECK(count_of(&statuses[i], MPI_INT) == 0);
    }
    MPI_Request_free(&requests[1]);
    MPI_Mprobe(MPI_PROC_NULL, 1, WORLD, &message, statuses);
    CHECK(message == MPI_MESSAGE_NO_PROC);
    MPI_Mrecv(NULL, 0, MPI_INT, &message, statuses);
    CHECK(statuses[0].MPI_SOURCE == MPI_PROC_NULL);
}

CASE(completion_calls) {
    int values[2], index, done, count, indices[4];
    MPI_Request requests[4] = {MPI_REQUEST_NULL};
    MPI_Status statuses[4];
    MPI_Recv_init(values, 1, MPI_INT, peer, 9, WORLD, &requests[1]);
    MPI_Waitany(2, requests, &index, statuses);
    CHECK(index == MPI_UNDEFINED && statuses[0].MPI_TAG == MPI_ANY_TAG);
    MPI_Testany(2, requests, &index, &done, statuses);
    CHECK(done && index == MPI_UNDEFINED);
    MPI_Waitsome(2, requests, &count, indices, statuses);
    CHECK(count == MPI_UNDEFINED);
    MPI_Testsome(2, requests, &count, indices, statuses);
    CHECK(count == MPI_UNDEFINED);

    for (int i = 0; i < 2; i++) MPI_Irecv(&values[i], 1, MPI_INT, peer, i, WORLD, &requests[2 + i]);
    MPI_Testany(4, requests, &index, &done, statuses);
    CHECK(!done && index == MPI_UNDEFINED);
    MPI_Testsome(4, requests, &count, indices, statuses);
    CHECK(count == 0);
    MPI_Barrier(WORLD);
    MPI_Send(&rank, 1, MPI_INT, peer, 1, WORLD);
    for (done = 0; !done;) MPI_Request_get_status(requests[3], &done, statuses);
    MPI_Testall(4, requests, &done, statuses);
    CHECK(!done && requests[3] != MPI_REQUEST_NULL);
    MPI_Waitsome(4, requests, &count, indices, statuses);
    CHECK(count == 1 && indices[0] == 3 && statuses[0].MPI_TAG == 1 && values[1] == peer);

    /* With another component's request among ours. */
    MPI_Ibarrier(WORLD, &requests[3]);
    MPI_Waitany(4, requests, &index, statuses);
    CHECK(index == 3);
    MPI_Barrier(WORLD);
    MPI_Isend(&rank, 1, MPI_INT, peer, 0, WORLD, &requests[0]);
    MPI_Ibarrier(WORLD, &requests[3]);
    MPI_Waitall(4, requests, statuses);
    CHECK(statuses[2].MPI_SOURCE == peer && values[0] == peer && requests[1] != MPI_REQUEST_NULL);
    MPI_Request_free(&requests[1]);
}

CASE(fortran_handles) {
    for (int round = 0; round < 1000; round++) {
        int value;
        MPI_Request requests[2];
        MPI_Irecv(&value, 1, MPI_INT, peer, 1, WORLD, &requests[0]);
        MPI_Isend(&round, 1, MPI_INT, peer, 1, WORLD, &requests[1]);
        for (int i = 0; i < 2; i++) {
            MPI_Fint handle = MPI_Request_c2f(requests[i]);
            CHECK(handle < 10 && MPI_Request_f2c(handle) == requests[i]);
        }
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(value == round);
    }
}

CASE(to_itself) {
    for (int i = 0; i < LENGTH(LENGTHS); i++) {
        int len = LENGTHS[i];
        uint8_t *out = pattern(len, i), *in = malloc(len + 1);
        MPI_Sendrecv(out, len, MPI_BYTE, 0, 1, in, len, MPI_BYTE, 0, 1, MPI_COMM_SELF,
                     MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, len, i));
        MPI_Sendrecv_replace(in, len, MPI_BYTE, rank, 2, rank, 2, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, len, i));
        free(out), free(in);
    }
}

/* Where the message is never received, only the cancel lets the buffer be detached. */
CASE(cancel_buffered_sends) {
    uint8_t *bytes = pattern(LARGE, 0);
    MPI_Request persistent;
    MPI_Bsend_init(bytes, LARGE, MPI_BYTE, peer, 1, WORLD, &persistent);
    for (int round = 0; round < 8; round++) {
        bool received = round & 2;
        MPI_Request request = persistent;
        MPI_Status status;
        int done, found;
        attach(LARGE + MPI_BSEND_OVERHEAD);
        if (round & 1)
            MPI_Start(&request);
        else
            MPI_Ibsend(bytes, LARGE, MPI_BYTE, peer, 1, WORLD, &request);
        MPI_Request_get_status(request, &done, &status);
        CHECK(done && !was_cancelled(&status));
        if (received) {
            uint8_t *in = malloc(LARGE);
            MPI_Recv(in, LARGE, MPI_BYTE, peer, 1, WORLD, &status);
            CHECK(has_pattern(in, LARGE, 0));
            free(in);
            detach();
        }
        MPI_Cancel(&request);
        if (round & 4) MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        CHECK(was_cancelled(&status) == !received);
        if (!received) detach();
        MPI_Barrier(WORLD);
        MPI_Iprobe(peer, 1, WORLD, &found, &status);
        CHECK(!found);
        MPI_Barrier(WORLD);
    }
    MPI_Request_free(&persistent);
    free(bytes);
}
