/* Sends that end at once and share a request, and starts that share a signal, on two ranks. */
#include "harness.h"

enum { SENDS = 3 };

static void send_at_once(MPI_Request *requests) {
    for (int i = 0; i < SENDS; i++) {
        int done;
        MPI_Status status;
        MPI_Isend(&rank, 1, MPI_INT, peer, i, WORLD, &requests[i]);
        do MPI_Request_get_status(requests[i], &done, &status);
        while (!done);
        CHECK(requests[i] != MPI_REQUEST_NULL && !was_cancelled(&status));
    }
}

/* Each handle is a request of its own to the program: it is reported once, at its own index. */
CASE(sends_that_have_ended) {
    for (int call = 0; call < 7; call++) {
        MPI_Request requests[1 + SENDS] = {MPI_REQUEST_NULL}, *sends = requests + 1;
        MPI_Status statuses[1 + SENDS];
        int index, done = 1, count, indices[1 + SENDS], value;
        send_at_once(sends);
        if (call < 2) {
            for (int i = 1; i <= SENDS + 1; i++) {
                if (call == 0) MPI_Waitany(1 + SENDS, requests, &index, statuses);
                if (call == 1) MPI_Testany(1 + SENDS, requests, &index, &done, statuses);
                CHECK(done && index == (i <= SENDS ? i : MPI_UNDEFINED));
            }
        } else if (call < 4) {
            (call == 2 ? MPI_Waitsome : MPI_Testsome)(1 + SENDS, requests, &count, indices,
                                                      statuses);
            CHECK(count == SENDS);
            for (int i = 0; i < SENDS; i++)
                CHECK(indices[i] == 1 + i && statuses[i].MPI_ERROR == MPI_SUCCESS);
        } else if (call == 4) {
            for (int i = 0; i < SENDS; i++) MPI_Request_free(&sends[i]);
        } else {
            for (int i = 0; i < SENDS; i++) {
                if (call == 5) MPI_Cancel(&sends[i]);
                if (call == 6) sends[i] = MPI_Request_f2c(MPI_Request_c2f(sends[i]));
                CHECK(sends[i] != MPI_REQUEST_NULL);
                MPI_Wait(&sends[i], statuses);
                CHECK(!was_cancelled(statuses));
            }
        }
        for (int i = 0; i < SENDS; i++) {
            MPI_Recv(&value, 1, MPI_INT, peer, MPI_ANY_TAG, WORLD, statuses);
            CHECK(sends[i] == MPI_REQUEST_NULL && statuses[0].MPI_TAG == i && value == peer);
        }
    }
}

/* One MPI_Startall has sends of every mode, length and layout, and all have one tag. */
CASE(started_sends_keep_their_order) {
    enum { COUNT = 24, MOST = 20000 };
    static int out[COUNT][2 * MOST], in[COUNT][MOST];
    Start *inits[] = {MPI_Send_init, MPI_Send_init, MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init};
    const int counts[] = {1, 1, 2, 12, 13, 128, 129, 1500, MOST};
    MPI_Datatype strided;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &strided);
    MPI_Type_commit(&strided);
    for (uint64_t seed = 0; seed < 40; seed++) {
        MPI_Request requests[2 * COUNT];
        MPI_Status statuses[2 * COUNT];
        int sent[COUNT];
        uint64_t state = seed;
        for (int i = 0; i < COUNT; i++) {
            Start *init = inits[next_random(&state) % LENGTH(inits)];
            MPI_Datatype type = next_random(&state) % 5 ? MPI_INT : strided;
            sent[i] = counts[next_random(&state) % LENGTH(counts)];
            MPI_Recv_init(in[i], MOST, MPI_INT, peer, 1, WORLD, &requests[2 * i]);
            init(out[i], sent[i], type, peer, 1, WORLD, &requests[2 * i + 1]);
        }
        for (int round = 0; round < 3; round++) {
            attach(sizeof out);
            for (int i = 0; i < COUNT; i++)
                for (int at = 0; at < 2 * sent[i]; at++) out[i][at] = COUNT * round + i;
            MPI_Startall(2 * COUNT, requests);
            MPI_Waitall(2 * COUNT, requests, statuses);
            for (int i = 0; i < COUNT; i++) {
                CHECK(count_of(&statuses[2 * i], MPI_INT) == sent[i]);
                for (int at = 0; at < sent[i]; at++) CHECK(in[i][at] == COUNT * round + i);
            }
            detach();
        }
        for (int i = 0; i < 2 * COUNT; i++) MPI_Request_free(&requests[i]);
    }
    MPI_Type_free(&strided);
}

/* The buffered send has no buffer. */
CASE(failed_start_strands_no_send) {
    MPI_Comm comm = forgiving_world();
    MPI_Request requests[3];
    int value = -1;
    for (int i = 0; i < 3; i++)
        (i == 1 ? MPI_Bsend_init : MPI_Send_init)(&rank, 1, MPI_INT, peer, i, comm, &requests[i]);
    MPI_Startall(3, requests);
    for (int tag = 0; tag <= 2; tag += 2) {
        MPI_Status status;
        MPI_Recv(&value, 1, MPI_INT, peer, MPI_ANY_TAG, comm, &status);
        CHECK(status.MPI_TAG == tag && value == peer);
    }
    for (int i = 0; i < 3; i++) {
        CHECK_CLASS(MPI_Wait(&requests[i], MPI_STATUS_IGNORE),
                    i == 1 ? MPI_ERR_BUFFER : MPI_SUCCESS);
        MPI_Request_free(&requests[i]);
    }
    MPI_Comm_free(&comm);
}

/* Programs test such a cancel at once, with no wait. */
CASE(cancel_to_itself) {
    uint8_t *bytes = pattern(LARGE, 0);
    for (int kind = 0; kind < 3; kind++) {
        MPI_Request request;
        MPI_Status status;
        int done, found;
        if (kind == 0) MPI_Irecv(bytes, 1, MPI_BYTE, MPI_ANY_SOURCE, 1, MPI_COMM_SELF, &request);
        if (kind == 1) MPI_Issend(bytes, 1, MPI_BYTE, 0, 1, MPI_COMM_SELF, &request);
        if (kind == 2) MPI_Isend(bytes, LARGE, MPI_BYTE, 0, 1, MPI_COMM_SELF, &request);
        MPI_Cancel(&request);
        MPI_Test(&request, &done, &status);
        MPI_Iprobe(0, 1, MPI_COMM_SELF, &found, MPI_STATUS_IGNORE);
        CHECK(done && was_cancelled(&status) && !found);
    }
    free(bytes);
}

/* The first receive is known to be complete. The second has ended inside the send that matched it. */
CASE(some_reports_the_receive_of_a_send_to_itself) {
    for (int call = 0; call < 2; call++) {
        MPI_Request requests[2];
        int in[2], indices[2], count;
        for (int i = 0; i < 2; i++) MPI_Irecv(&in[i], 1, MPI_INT, rank, i, WORLD, &requests[i]);
        MPI_Ssend(&call, 1, MPI_INT, rank, 0, WORLD);
        for (int done = 0; !done;) MPI_Request_get_status(requests[0], &done, MPI_STATUS_IGNORE);
        MPI_Ssend(&call, 1, MPI_INT, rank, 1, WORLD);
        (call ? MPI_Waitsome : MPI_Testsome)(2, requests, &count, indices, MPI_STATUSES_IGNORE);
        CHECK(count == 2 && in[0] == call && in[1] == call);
    }
}

/* Messages come one at a time, so each is next in its ring when it is looked for. A probe, a blocking
 * receive or a wait must leave it to an older receive, and must take an older message first. */
CASE(messages_taken_from_the_ring_keep_their_order) {
    enum { ROUNDS = 600, MOST = 200 };
    int out[MOST] = {0}, in[MOST], older;
    uint64_t state = 1;
    for (int round = 0; round < ROUNDS; round++) {
        int count = 1 + next_random(&state) % MOST, rival = next_random(&state) % 3;
        int way = next_random(&state) % 3;
        bool probes = way == 0, is_synchronous = next_random(&state) % 2;
        if (rank == 0) {
            out[0] = out[count - 1] = round;
            if (rival == 2) MPI_Send(&round, 1, MPI_INT, peer, 1, WORLD);
            MPI_Recv(NULL, 0, MPI_INT, peer, 0, WORLD, MPI_STATUS_IGNORE);
            if (rival == 1) MPI_Send(&round, 1, MPI_INT, peer, 1, WORLD);
            (is_synchronous ? MPI_Ssend : MPI_Send)(out, count, MPI_INT, peer, 2, WORLD);
            continue;
        }
        MPI_Request posted = MPI_REQUEST_NULL, request;
        MPI_Status status;
        if (rival == 1) MPI_Irecv(&older, 1, MPI_INT, peer, MPI_ANY_TAG, WORLD, &posted);
        if (rival == 2) MPI_Probe(peer, 1, WORLD, &status);
        MPI_Send(NULL, 0, MPI_INT, peer, 0, WORLD);
        for (int tag = rival == 2 ? 1 : 2; tag <= 2; tag++) {
            MPI_Message message;
            for (int found = !probes; !found;)
                MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &message, &status);
            if (probes) MPI_Mrecv(in, MOST, MPI_INT, &message, &status);
            if (way == 1) MPI_Recv(in, MOST, MPI_INT, peer, MPI_ANY_TAG, WORLD, &status);
            if (way == 2) MPI_Irecv(in, MOST, MPI_INT, peer, MPI_ANY_TAG, WORLD, &request);
            if (way == 2) MPI_Wait(&request, &status);
            int got = count_of(&status, MPI_INT);
            CHECK(status.MPI_SOURCE == peer && status.MPI_TAG == tag);
            CHECK(got == (tag == 1 ? 1 : count) && in[0] == round && in[got - 1] == round);
        }
        MPI_Wait(&posted, &status);
        CHECK(rival != 1 || (status.MPI_TAG == 1 && older == round));
    }
}

/* One MPI_Waitall frees runs of requests together, and with them the last holds on two freed
 * communicators. Their numbers are then used again. */
CASE(requests_freed_together_release_their_communicators) {
    enum { COUNT = 24 };
    int first_number = -1;
    for (uint64_t seed = 0; seed < 20; seed++) {
        MPI_Comm comms[2];
        MPI_Request requests[2 * COUNT];
        int in[COUNT], out[COUNT];
        uint64_t state = seed;
        for (int c = 0; c < 2; c++) MPI_Comm_dup(WORLD, &comms[c]);
        if (seed == 0) first_number = MPI_Comm_c2f(comms[1]);
        CHECK(MPI_Comm_c2f(comms[1]) == first_number);
        for (int i = 0, c = 0; i < COUNT; i++) {
            if (next_random(&state) % 4 == 0) c = !c;
            out[i] = i;
            MPI_Irecv(&in[i], 1, MPI_INT, peer, i, comms[c], &requests[2 * i]);
            (next_random(&state) % 4 ? MPI_Isend : MPI_Issend)(&out[i], 1, MPI_INT, peer, i,
                                                               comms[c], &requests[2 * i + 1]);
            if (next_random(&state) % 8 == 0) (void)MPI_Request_c2f(requests[2 * i]);
        }
        for (int c = 0; c < 2; c++) MPI_Comm_free(&comms[c]);
        MPI_Waitall(2 * COUNT, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < 2 * COUNT; i++) CHECK(requests[i] == MPI_REQUEST_NULL);
        for (int i = 0; i < COUNT; i++) CHECK(in[i] == i);
    }
}

/* It must come first, on three ranks, so that ranks 1 and 2 are not yet connected. Rank 2 makes no
 * call until rank 1's sends have returned. */
CASE(first_sends_end_locally) {
    enum { FIRST_SENDS = 100 };
    for (int i = 0; rank == 1 && i < FIRST_SENDS; i++) MPI_Send(&i, 1, MPI_INT, 2, 1, WORLD);
    if (rank == 1) CHECK(fclose(fopen("sent", "w")) == 0);
    while (rank == 2 && access("sent", F_OK) != 0) usleep(1000);
    for (int i = 0, value; rank == 2 && i < FIRST_SENDS; i++) {
        MPI_Recv(&value, 1, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(value == i);
    }
}
