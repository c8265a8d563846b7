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

CASE(faces_arrive_alone) {
    arrive_alone("face", 1, 40000);
    arrive_alone("faces", 60, 120000);
    arrive_alone("burst", 5000, 100);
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

/* It must come first, so that ranks 1 and 2 are not yet connected. */
CASE(first_bsends_free_their_room) {
    enum { COUNT = 200 };
    attach(MPI_BSEND_OVERHEAD + 256);
    for (int i = 0; rank == 1 && i < COUNT; i++) MPI_Bsend(&i, 1, MPI_INT, 2, 1, WORLD);
    if (rank == 1) tell("buffered");
    if (rank == 2) compute_until("buffered");
    for (int i = 0, value; rank == 2 && i < COUNT; i++) {
        MPI_Recv(&value, 1, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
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
