/* Seeded random programs whose results MPI fixes, so that two PMLs must print the same digest.
 *
 * Every rank draws the same list of messages and plays its own part. Receives are posted in the
 * order of the list, so a wildcard tag is always safe; a wildcard source gets a tag of its own. */
#include "harness.h"

enum { SEEDS = 25, MESSAGES = 120, COMMS = 3, MAX_INTS = 40000 };

struct message {
    int from, to, comm, tag, count, mode, receive;
    bool strided_out, strided_in, any_source, any_tag, cancelled_first;
    int *out, *in;
    MPI_Status status;
};

static MPI_Comm comms[COMMS];
static MPI_Datatype strided;
static uint64_t digest;

static void absorb(int value) {
    digest = (digest ^ (uint32_t)value) * 1099511628211u;
}

/* The last communicator has its ranks reversed. */
static int rank_in(int comm, int world_rank) {
    return comm == COMMS - 1 ? size - 1 - world_rank : world_rank;
}

static struct message draw(uint64_t *state, int index) {
    const int limits[] = {3, 40, 1200, 5000, MAX_INTS};
    struct message m = {0};
    m.from = next_random(state) % size;
    m.to = next_random(state) % size;
    m.comm = next_random(state) % COMMS;
    int limit = limits[next_random(state) % LENGTH(limits)];
    m.count = next_random(state) % limit;
    m.mode = next_random(state) % 6;
    m.receive = next_random(state) % 6;
    uint32_t bits = next_random(state);
    m.strided_out = bits % 4 == 0;
    m.strided_in = bits / 4 % 4 == 0;
    m.any_source = bits / 16 % 4 == 0;
    m.any_tag = !m.any_source && bits / 64 % 3 == 0;
    m.cancelled_first = bits / 256 % 8 == 0;
    m.tag = m.any_source ? 100 + index : (int)(bits / 2048 % 3);
    return m;
}

static MPI_Request start_send(struct message *m, int index) {
    int (*starts[])(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Send_init, MPI_Ssend_init, MPI_Isend};
    MPI_Request request;
    m->out = malloc((2 * m->count + 1) * sizeof(int));
    for (int i = 0; i < 2 * m->count; i++) m->out[i] = index * 100003 + i;
    starts[m->mode](m->out, m->count, m->strided_out ? strided : MPI_INT, rank_in(m->comm, m->to),
                    m->tag, comms[m->comm], &request);
    if (m->mode == 3 || m->mode == 4) MPI_Start(&request);
    if (m->mode == 5) MPI_Request_free(&request);
    return request;
}

/* Blocking here is safe: every send that comes earlier in the list is started without blocking. */
static MPI_Request start_receive(struct message *m) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Message handle;
    MPI_Comm comm = comms[m->comm];
    MPI_Datatype type = m->strided_in ? strided : MPI_INT;
    int from = m->any_source ? MPI_ANY_SOURCE : rank_in(m->comm, m->from);
    int tag = m->any_tag ? MPI_ANY_TAG : m->tag, room = m->count + 3;
    m->in = calloc(2 * room, sizeof(int));
    if (m->cancelled_first) {
        MPI_Irecv(m->in, room, type, from, 99, comm, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    if (m->receive == 0) {
        MPI_Recv(m->in, room, type, from, tag, comm, &m->status);
    } else if (m->receive == 1) {
        MPI_Mprobe(from, tag, comm, &handle, MPI_STATUS_IGNORE);
        MPI_Imrecv(m->in, room, type, &handle, &request);
    } else if (m->receive == 2) {
        MPI_Recv_init(m->in, room, type, from, tag, comm, &request);
        MPI_Start(&request);
    } else {
        if (m->receive == 3) MPI_Probe(from, tag, comm, &m->status);
        if (m->receive == 3) absorb(count_of(&m->status, MPI_INT));
        MPI_Irecv(m->in, room, type, from, tag, comm, &request);
    }
    return request;
}

static void run_program(uint64_t state) {
    static struct message messages[MESSAGES];
    MPI_Request requests[2 * MESSAGES];
    MPI_Status statuses[2 * MESSAGES];
    int indices[2 * MESSAGES], count = 0;
    for (int i = 0; i < MESSAGES; i++) {
        struct message *m = &messages[i];
        *m = draw(&state, i);
        requests[MESSAGES + i] = m->from == rank ? start_send(m, i) : MPI_REQUEST_NULL;
        requests[i] = m->to == rank ? start_receive(m) : MPI_REQUEST_NULL;
        if (next_random(&state) % 20 == 0) {
            int total;
            MPI_Allreduce(&(int){rank * i}, &total, 1, MPI_INT, MPI_SUM, comms[m->comm]);
            absorb(total);
        }
    }
    while (count != MPI_UNDEFINED) {
        MPI_Waitsome(2 * MESSAGES, requests, &count, indices, statuses);
        for (int n = 0; n < count; n++)
            if (indices[n] < MESSAGES) messages[indices[n]].status = statuses[n];
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < 2 * MESSAGES; i++)
        if (requests[i] != MPI_REQUEST_NULL) MPI_Request_free(&requests[i]);
    for (struct message *m = messages; m < messages + MESSAGES; m++) {
        if (m->to == rank) {
            CHECK(m->status.MPI_TAG == m->tag && count_of(&m->status, MPI_INT) == m->count);
            absorb(m->status.MPI_SOURCE);
            for (int i = 0; i < 2 * (m->count + 3); i++) absorb(m->in[i]);
        }
        free(m->in), free(m->out);
    }
}

CASE(random_programs) {
    int room = MESSAGES * (MAX_INTS * sizeof(int) + MPI_BSEND_OVERHEAD);
    void *attached = malloc(room);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &strided);
    MPI_Type_commit(&strided);
    comms[0] = WORLD;
    MPI_Comm_dup(WORLD, &comms[1]);
    MPI_Comm_split(WORLD, 0, -rank, &comms[2]);
    for (int seed = 1; seed <= SEEDS; seed++) {
        uint64_t combined;
        digest = rank;
        MPI_Buffer_attach(attached, room);
        run_program(seed);
        MPI_Buffer_detach(&attached, &room);
        MPI_Reduce(&digest, &combined, 1, MPI_UINT64_T, MPI_BXOR, 0, WORLD);
        if (rank == 0) printf("seed %d digest %016llx\n", seed, (unsigned long long)combined);
    }
    MPI_Comm_free(&comms[1]), MPI_Comm_free(&comms[2]);
    MPI_Type_free(&strided);
    free(attached);
}
