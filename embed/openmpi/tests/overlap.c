/* Ranks that compute between their calls. Files in the job's folder tell a rank when to come back,
 * so that nothing depends on time. */
#include "harness.h"

static void tell(const char *file) {
    CHECK(fclose(fopen(file, "w")) == 0);
}

static void compute_until(const char *file) {
    while (access(file, F_OK) != 0) usleep(1000);
}

/* Every rank has been received from, and ranks 0 and 1 have nothing in flight. */
static void connect_all(void) {
    for (int step = 0; step < 8; step++) {
        int to = (rank + 1) % size, from = (rank + size - 1) % size;
        MPI_Sendrecv(NULL, 0, MPI_INT, to, 9, NULL, 0, MPI_INT, from, 9, WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(NULL, 0, MPI_INT, from, 9, NULL, 0, MPI_INT, to, 9, WORLD, MPI_STATUS_IGNORE);
    }
}

static void arrive_alone(const char *file, int count, int len) {
    uint8_t *bytes = pattern((size_t)len, (unsigned)rank);
    MPI_Request *requests = calloc((size_t)count, sizeof(MPI_Request));
    connect_all();
    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Isend(bytes, len, MPI_BYTE, 1, i, WORLD, &requests[i]);
    for (int i = 0; rank == 1 && i < count; i++) {
        MPI_Recv(bytes, len, MPI_BYTE, 0, i, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(bytes, (size_t)len, 0));
    }
    if (rank == 1) tell(file);
    if (rank == 0) compute_until(file);
    if (rank == 0) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    free(requests);
    free(bytes);
}

CASE(short_sends_arrive_alone) {
    arrive_alone("short", 60, 64);
}

CASE(one_face_arrives_alone) {
    arrive_alone("face", 1, 40000);
}

CASE(faces_arrive_alone) {
    arrive_alone("faces", 60, 120000);
}

CASE(a_long_burst_arrives_alone) {
    arrive_alone("burst", 5000, 100);
}

/* Rank 0 sends by each of two types, and rank 1 receives by the other. */
static void typed_faces_arrive(const char *file, MPI_Datatype types[2], const int counts[2]) {
    enum { FIELD = 4 << 20 };
    uint8_t *field = pattern(FIELD, 0), *got = malloc(FIELD), *wanted = malloc(FIELD);
    MPI_Request requests[2];
    for (int i = 0; rank == 0 && i < 2; i++)
        MPI_Isend(field, counts[i], types[i], 1, i, WORLD, &requests[i]);
    for (int i = 0; rank == 1 && i < 2; i++) {
        memset(got, 0, FIELD), memset(wanted, 0, FIELD);
        MPI_Recv(got, counts[!i], types[!i], 0, i, WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(field, counts[i], types[i], 0, 0, wanted, counts[!i], types[!i], 0, 0,
                     MPI_COMM_SELF, MPI_STATUS_IGNORE);
        CHECK(memcmp(got, wanted, FIELD) == 0);
    }
    if (rank == 1) tell(file);
    if (rank == 0) compute_until(file);
    if (rank == 0) MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    free(field), free(got), free(wanted);
}

/* A face of a cube beside a run of words, and then a type that only the convertor can pack. */
CASE(faces_with_gaps_arrive_alone) {
    enum { EDGE = 200, PAIRS = 30000 };
    if (rank > 1) return connect_all();
    MPI_Datatype face, pairs;
    MPI_Type_create_subarray(3, (int[]){EDGE, EDGE, 10}, (int[]){EDGE, EDGE, 1}, (int[]){0, 0, 3},
                             MPI_ORDER_C, MPI_UINT64_T, &face);
    MPI_Type_vector(PAIRS / 10, 10, 12, MPI_DOUBLE_INT, &pairs);
    MPI_Type_commit(&face), MPI_Type_commit(&pairs);
    connect_all();
    typed_faces_arrive("cube", (MPI_Datatype[]){face, MPI_UINT64_T}, (int[]){1, EDGE * EDGE});
    typed_faces_arrive("pairs", (MPI_Datatype[]){pairs, MPI_DOUBLE_INT}, (int[]){1, PAIRS});
    MPI_Type_free(&face), MPI_Type_free(&pairs);
}

CASE(one_test_fetches_a_message) {
    enum { LEN = 40 << 20 };
    uint8_t *bytes = pattern(rank < 2 ? LEN : 1, (unsigned)rank);
    MPI_Request request;
    int done;
    if (rank == 0) {
        MPI_Isend(bytes, LEN, MPI_BYTE, 1, 1, WORLD, &request);
        tell("started");
        compute_until("fetched");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        MPI_Irecv(bytes, LEN, MPI_BYTE, 0, 1, WORLD, &request);
        compute_until("started");
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        CHECK(done && has_pattern(bytes, LEN, 0));
        tell("fetched");
    }
    free(bytes);
}

/* Ranks 0 and 1 take turns at one test each. A device's get may end only after the test that began it,
 * and over TCP a test moves what the socket takes, so this allows any number of turns. */
CASE(tests_at_both_ends_move_a_message) {
    enum { LEN = 4 << 20 };
    if (rank > 1) return;
    uint8_t *bytes = pattern(LEN, (unsigned)rank);
    MPI_Request request;
    char turn[32];
    if (rank == 0) MPI_Isend(bytes, LEN, MPI_BYTE, 1, 1, WORLD, &request);
    if (rank == 1) MPI_Irecv(bytes, LEN, MPI_BYTE, 0, 1, WORLD, &request);
    for (int number = rank, done = 0; !done; number += 2) {
        sprintf(turn, "turn-%d", number);
        while (number > 0 && access(turn, F_OK) != 0 && access("tested", F_OK) != 0) usleep(100);
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        sprintf(turn, "turn-%d", number + 1);
        tell(done ? "tested" : turn);
    }
    CHECK(has_pattern(bytes, LEN, 0));
    free(bytes);
}

/* Rank 1 takes rank 0 past its budget, and rank 2 sends meanwhile. When rank 0 has received it all, short
 * sends by either must end while it computes. A throttled one would wait for it. */
CASE(a_throttle_ends_with_the_flood) {
    enum { COUNT = 2400, LEN = 30000, CHAT = 600 };
    static char record[LEN];
    static MPI_Request requests[COUNT];
    const int senders = size > 2 ? 2 : 1;
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_CHAR, 1, 2, WORLD, MPI_STATUS_IGNORE);
        if (senders == 2) MPI_Send(NULL, 0, MPI_CHAR, 2, 2, WORLD);
        for (int i = 0; senders == 2 && i < CHAT; i++)
            MPI_Recv(record, 8, MPI_CHAR, 2, 1, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < COUNT; i++)
            MPI_Recv(record, LEN, MPI_CHAR, 1, 1, WORLD, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        for (int i = 0; i < COUNT; i++) {
            MPI_Isend(record, LEN, MPI_CHAR, 0, 1, WORLD, &requests[i]);
            MPI_Request_get_status(requests[i], &(int){0}, MPI_STATUS_IGNORE);
        }
        MPI_Send(NULL, 0, MPI_CHAR, 0, 2, WORLD);
        MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
    } else if (rank == 2) {
        MPI_Recv(NULL, 0, MPI_CHAR, 0, 2, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < CHAT; i++) MPI_Send(record, 8, MPI_CHAR, 0, 1, WORLD);
    }
    for (int sender = 1; sender <= senders; sender++) {
        const char *file = sender == 1 ? "flooder" : "bystander";
        if (rank != 0 && rank != sender) continue;
        MPI_Sendrecv(NULL, 0, MPI_CHAR, sender - rank, 3, NULL, 0, MPI_CHAR, sender - rank, 3, WORLD,
                     MPI_STATUS_IGNORE);
        for (int tag = 4; rank != 0 && tag <= 5; tag++) MPI_Send(&tag, 1, MPI_INT, 0, tag, WORLD);
        (rank == 0 ? compute_until : tell)(file);
        for (int tag = 5, value; rank == 0 && tag >= 4; tag--) {
            MPI_Recv(&value, 1, MPI_INT, sender, tag, WORLD, MPI_STATUS_IGNORE);
            CHECK(value == tag);
        }
    }
}

/* Ranks 0 and 1 leave more than their budgets unreceived, and send before they receive. */
CASE(both_send_before_receiving) {
    enum { STEPS = 30, RECORDS = 100, LEN = 30000 };
    static char record[LEN];
    for (int step = 0, theirs; rank < 2 && step < STEPS; step++) {
        for (int i = 0; i < RECORDS; i++) MPI_Send(record, LEN, MPI_CHAR, peer, 2, WORLD);
        MPI_Send(&step, 1, MPI_INT, peer, 1, WORLD);
        MPI_Recv(&theirs, 1, MPI_INT, peer, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(theirs == step);
    }
    for (int i = 0; rank < 2 && i < STEPS * RECORDS; i++)
        MPI_Recv(record, LEN, MPI_CHAR, peer, 2, WORLD, MPI_STATUS_IGNORE);
}

/* Rank 1 has made no call since MPI_Init, so it cannot have connected. */
CASE(unconnected_bsends_free_their_room) {
    enum { COUNT = 200 };
    attach(MPI_BSEND_OVERHEAD + 256);
    for (int i = 0; rank == 0 && i < COUNT; i++) MPI_Bsend(&i, 1, MPI_INT, 1, 1, WORLD);
    if (rank == 0) tell("buffered");
    if (rank == 1) compute_until("buffered");
    for (int i = 0, value; rank == 1 && i < COUNT; i++) {
        MPI_Recv(&value, 1, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(value == i);
    }
    detach();
}

/* Rank 0 works through messages that have all come, so none of its calls has to wait. Rank 1's
 * access, which osc/pt2pt serves during those calls, must end before they run out. */
CASE(calls_that_never_wait_serve_windows) {
    enum { MESSAGES = 20000 };
    int cell = 0, found;
    MPI_Win window;
    MPI_Win_create(&cell, sizeof cell, sizeof cell, MPI_INFO_NULL, WORLD, &window);
    for (int probes = 0; probes < 2; probes++) {
        const char *busy = probes ? "probing" : "receiving", *served = probes ? "probed" : "received";
        for (int i = 0; rank == 1 && i < MESSAGES; i++) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        MPI_Sendrecv(NULL, 0, MPI_INT, peer, 1, NULL, 0, MPI_INT, peer, 1, WORLD, MPI_STATUS_IGNORE);
        int left = rank == 0 ? MESSAGES : 0;
        if (rank == 0) tell(busy);
        for (int calls = 1; rank == 0 && access(served, F_OK) != 0; calls++) {
            CHECK(calls < MESSAGES && usleep(500) == 0);
            if (probes) MPI_Iprobe(1, 0, WORLD, &found, MPI_STATUS_IGNORE);
            if (!probes) left--, MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        }
        while (left-- > 0) MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) {
            compute_until(busy);
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
            MPI_Accumulate(&rank, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
            MPI_Win_unlock(0, window);
            tell(served);
        }
    }
    MPI_Win_free(&window);
    CHECK(cell == (rank == 0 ? 2 : 0));
}
