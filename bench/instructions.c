/* The first three cases of src/main.rs in plain MPI, for instructions.py to count.
 *
 *   instructions FIFO-0 FIFO-1     each rank sleeps on its own FIFO while the other has the turn
 */
#include <fcntl.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { SHORT_LOOP = 64, LONG_LOOP = 256, SAMPLES = 24, WINDOW = 64, FACES = 4 };
#define WORLD MPI_COMM_WORLD

static int leads, peer, own_fifo, peer_fifo;
static uint64_t words[WINDOW], faces[2 * FACES][8];
static MPI_Request requests[WINDOW];

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    MPI_Abort(WORLD, 1);
}

static void give_turn(void) { require(write(peer_fifo, "", 1) == 1, "cannot give the turn"); }
static void take_turn(void) { require(read(own_fifo, &(char){0}, 1) == 1, "cannot take the turn"); }

/* Callgrind knows these two by name. It counts inside the first, except for the second. */
__attribute__((noinline)) void counted(int rounds, void (*round)(uint64_t)) {
    for (int serial = 0; serial < rounds; serial++) round(serial);
}

__attribute__((noinline)) void pass_turn(void) {
    give_turn();
    take_turn();
}

static void sample(const char *name, int messages, void (*round)(uint64_t)) {
    MPI_Barrier(WORLD);
    if (!leads) take_turn();
    for (int n = 0; n < 2 * SAMPLES; n++) {
        int length = n % 2 ? LONG_LOOP : SHORT_LOOP;
        counted(length / messages, round);
        if (leads) printf("loop %s %d\n", name, length);
    }
    if (leads) give_turn();
}

static void pingpong(uint64_t serial) {
    if (leads) {
        MPI_Send(&serial, 8, MPI_BYTE, peer, 1, WORLD);
        pass_turn();
    }
    MPI_Recv(words, 8, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
    require(words[0] == serial, "wrong payload");
    if (!leads) {
        MPI_Send(&serial, 8, MPI_BYTE, peer, 1, WORLD);
        pass_turn();
    }
}

static void stream(uint64_t serial) {
    if (leads) {
        pass_turn();
        for (int w = 0; w < WINDOW; w++) {
            words[w] = serial;
            MPI_Isend(&words[w], 8, MPI_BYTE, peer, 1, WORLD, &requests[w]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        pass_turn();
        MPI_Recv(NULL, 0, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
        return;
    }
    for (int w = 0; w < WINDOW; w++) MPI_Irecv(&words[w], 8, MPI_BYTE, peer, 1, WORLD, &requests[w]);
    pass_turn();
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    for (int w = 0; w < WINDOW; w++) require(words[w] == serial, "wrong payload");
    MPI_Send(NULL, 0, MPI_BYTE, peer, 0, WORLD);
    pass_turn();
}

static void persistent(uint64_t serial) {
    for (int f = 0; f < FACES; f++) faces[FACES + f][0] = serial;
    MPI_Startall(2 * FACES, requests);
    if (leads) pass_turn();
    MPI_Waitall(2 * FACES, requests, MPI_STATUSES_IGNORE);
    for (int f = 0; f < FACES; f++) require(faces[f][0] == serial, "wrong payload");
    if (!leads) pass_turn();
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    require(ranks == 2 && argc == 3, "needs two ranks and two FIFOs");
    leads = rank == 0, peer = rank ^ 1;
    own_fifo = open(argv[1 + rank], O_RDWR), peer_fifo = open(argv[1 + peer], O_RDWR);
    require(own_fifo >= 0 && peer_fifo >= 0, "cannot open the FIFOs");

    CALLGRIND_START_INSTRUMENTATION;
    sample("pingpong-8", 2, pingpong);
    sample("stream-8", WINDOW, stream);
    for (int f = 0; f < FACES; f++) {
        MPI_Recv_init(faces[f], 64, MPI_BYTE, peer, f + 1, WORLD, &requests[f]);
        MPI_Send_init(faces[FACES + f], 64, MPI_BYTE, peer, f + 1, WORLD, &requests[FACES + f]);
    }
    sample("persistent-64", 2 * FACES, persistent);
    CALLGRIND_STOP_INSTRUMENTATION;

    for (int r = 0; r < 2 * FACES; r++) MPI_Request_free(&requests[r]);
    return MPI_Finalize();
}
