/* The coll component: calls that move data, their order, and the communicators that they use. */
#include "harness.h"

#include <pthread.h>
#include <sys/mman.h>

enum { GAP = -1, SHAPES = 5 };

/* Equal blocks of ints, in one of several shapes that have the same signature. */
struct array {
    int *memory, *first, stride, length;
    /* The arguments that describe one block, and how many ints one element of the type has. */
    void *buffer;
    int count, unit;
    MPI_Datatype type;
};

static struct array array_of(int shape, int block, int blocks) {
    /* Open MPI's own calls, which take the long blocks, fail on a negative extent. */
    const int strides[SHAPES] = {1, 2, block <= 256 ? -1 : 1, 3, 1};
    struct array array = {.stride = strides[shape % SHAPES], .length = block * blocks};
    int room = 3 * array.length + 2;
    array.memory = malloc(room * sizeof(int));
    for (int i = 0; i < room; i++) array.memory[i] = GAP;
    array.buffer = array.first = array.memory + 1 + (array.stride < 0 ? array.length : 0);
    /* The last two shapes have a whole block in an element, and the very last its address too. */
    array.unit = shape % SHAPES < 3 ? 1 : block;
    array.count = shape % SHAPES < 3 ? block : 1;
    MPI_Datatype vector, placed;
    MPI_Aint address = 0;
    if (shape % SHAPES == 4) MPI_Get_address(array.first, &address), array.buffer = MPI_BOTTOM;
    MPI_Type_vector(array.unit, 1, array.stride, MPI_INT, &vector);
    MPI_Type_create_hindexed_block(1, 1, &address, vector, &placed);
    MPI_Type_create_resized(placed, address, array.unit * array.stride * 4L, &array.type);
    MPI_Type_commit(&array.type);
    MPI_Type_free(&vector), MPI_Type_free(&placed);
    return array;
}

static int word_of(int from, int to, int index) {
    return (from * 16 + to) << 20 | index;
}

static void fill(struct array *array, int at, int len, int from, int to) {
    for (int i = 0; i < len; i++) array->first[(at + i) * array->stride] = word_of(from, to, i);
}

/* Checks some ints, and makes them gaps. */
static void take(struct array *array, int at, int len, int from, int to) {
    for (int i = 0; i < len; i++) {
        CHECK(array->first[(at + i) * array->stride] == word_of(from, to, i));
        array->first[(at + i) * array->stride] = GAP;
    }
}

/* The types are freed while the call may be pending. */
static void await(MPI_Request *request, struct array *input, struct array *output) {
    MPI_Type_free(&input->type), MPI_Type_free(&output->type);
    MPI_Wait(request, MPI_STATUS_IGNORE);
}

enum call { BCAST, GATHER, SCATTER, ALLGATHER, ALLGATHERV, ALLTOALL, CALLS };

#define EITHER(now, later, ...) (blocking ? now(__VA_ARGS__) : later(__VA_ARGS__, &request))
#define OF(array) array.buffer, array.count, array.type
#define IN_PLACE_OR(array) (in_place ? MPI_IN_PLACE : array.buffer), array.count, array.type

static void move(enum call call, int block, int round) {
    int root = round % size, counts[size], starts[size];
    bool blocking = round & 1, has_root = call == GATHER || call == SCATTER;
    bool in_place = round & 2 && (!has_root || rank == root);
    struct array input = array_of(rank + round, block, size);
    struct array output = array_of(2 * rank + round / 4, block, size);
    MPI_Request request = MPI_REQUEST_NULL;
    switch (call) {
    case BCAST:
        if (rank == root) fill(&output, 0, block, root, 0);
        EITHER(MPI_Bcast, MPI_Ibcast, OF(output), root, WORLD);
        await(&request, &input, &output);
        take(&output, 0, block, root, 0);
        break;
    case GATHER:
    case ALLGATHER:
        fill(in_place ? &output : &input, in_place ? rank * block : 0, block, rank, 0);
        if (call == GATHER)
            EITHER(MPI_Gather, MPI_Igather, IN_PLACE_OR(input), OF(output), root, WORLD);
        else
            EITHER(MPI_Allgather, MPI_Iallgather, IN_PLACE_OR(input), OF(output), WORLD);
        await(&request, &input, &output);
        for (int i = 0; i < size && (call == ALLGATHER || rank == root); i++)
            take(&output, i * block, block, i, 0);
        break;
    case SCATTER:
        for (int i = 0; i < size; i++) fill(&input, i * block, block, rank, i);
        EITHER(MPI_Scatter, MPI_Iscatter, OF(input), IN_PLACE_OR(output), root, WORLD);
        await(&request, &input, &output);
        take(in_place ? &input : &output, in_place ? rank * block : 0, block, root, rank);
        break;
    case ALLGATHERV: /* The blocks lie in reverse order, and the root's is a hole. */
        for (int i = 0; i < size; i++)
            counts[i] = i == root ? 0 : output.count, starts[i] = (size - 1 - i) * output.count;
        if (rank == root) input.count = 0;
        if (rank != root)
            fill(in_place ? &output : &input, in_place * (size - 1 - rank) * block, block, rank, 0);
        EITHER(MPI_Allgatherv, MPI_Iallgatherv, IN_PLACE_OR(input), output.buffer, counts, starts,
               output.type, WORLD);
        await(&request, &input, &output);
        for (int i = 0; i < size; i++)
            if (i != root) take(&output, (size - 1 - i) * block, block, i, 0);
        break;
    default:
        for (int i = 0; i < size; i++) fill(in_place ? &output : &input, i * block, block, rank, i);
        EITHER(MPI_Alltoall, MPI_Ialltoall, IN_PLACE_OR(input), OF(output), WORLD);
        await(&request, &input, &output);
        for (int i = 0; i < size; i++) take(&output, i * block, block, i, rank);
    }
    for (int i = 0; i < 3 * output.length + 2; i++) CHECK(output.memory[i] == GAP);
    free(input.memory), free(output.memory);
}

/* With no ints, some ranks count zero and the others have an empty type. */
CASE(members_differ_in_datatypes) {
    const int blocks[] = {0, 1, 7, 256, 1500};
    for (enum call call = 0; call < CALLS; call++)
        for (int n = 0; n < LENGTH(blocks); n++)
            for (int round = 0; round < 4 * SHAPES; round++) move(call, blocks[n], round);
}

CASE(long_collectives) {
    for (enum call call = 0; call < CALLS; call++)
        for (int round = 0; round < 2; round++) move(call, round ? 140001 : 9000, 7 * round);
}

CASE(scatter_leaves_its_input_alone) {
    int *all = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int own = 0;
    for (int i = 0; i < size; i++) all[i] = i;
    CHECK(mprotect(all, 4096, PROT_READ) == 0);
    MPI_Scatter(all, 1, MPI_INT, rank ? &own : MPI_IN_PLACE, 1, MPI_INT, 0, WORLD);
    CHECK(own == rank);
    munmap(all, 4096);
}

CASE(gathered_blocks_may_overlap) {
    int counts[size], starts[size], any = GAP;
    for (int i = 0; i < size; i++) counts[i] = 1, starts[i] = 0;
    MPI_Allgatherv(&rank, 1, MPI_INT, &any, counts, starts, MPI_INT, WORLD);
    CHECK(any >= 0 && any < size);
}

CASE(barriers_wait_for_all) {
    for (int late = 0; late < size; late++) {
        MPI_Request request;
        int done;
        if (rank != late) {
            MPI_Ibarrier(WORLD, &request);
            for (int i = 0; i < 100; i++)
                MPI_Test(&request, &done, MPI_STATUS_IGNORE), CHECK(!done);
            MPI_Send(NULL, 0, MPI_INT, late, 1, WORLD);
        } else {
            for (int i = 1; i < size; i++)
                MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, MPI_STATUS_IGNORE);
            MPI_Ibarrier(WORLD, &request);
        }
        do MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        while (!done);
    }
}

static long sum_of(long value, MPI_Comm comm) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_LONG, MPI_SUM, comm);
    return value;
}

/* Calls of the engine and of Open MPI are pending together, and outlive their communicator. */
CASE(collectives_overlap) {
    enum { PENDING = 60 };
    MPI_Request requests[PENDING];
    long values[PENDING][size];
    MPI_Comm comm = forgiving_world();
    for (int n = 0; n < PENDING; n++) {
        for (int i = 0; i < size; i++) values[n][i] = n;
        if (n % 2)
            MPI_Iallreduce(MPI_IN_PLACE, values[n], 1, MPI_LONG, MPI_SUM, comm, &requests[n]);
        else
            MPI_Ireduce_scatter_block(MPI_IN_PLACE, values[n], 1, MPI_LONG, MPI_SUM, comm,
                                      &requests[n]);
        if (n % 25 == 0) CHECK(sum_of(n, comm) == n * size);
    }
    for (int n = PENDING - 2; n >= 0; n -= 2) MPI_Wait(&requests[n], MPI_STATUS_IGNORE);
    MPI_Request last;
    long root = rank;
    MPI_Ibcast(&root, 1, MPI_LONG, size - 1, comm, &last);
    MPI_Comm_free(&comm);
    MPI_Wait(&last, MPI_STATUS_IGNORE);
    MPI_Waitall(PENDING, requests, MPI_STATUSES_IGNORE);
    for (int n = 0; n < PENDING; n++) CHECK(values[n][0] == n * size && root == size - 1);
}

/* One rank drives the duplication before its next calls, and the others only during them. */
CASE(collectives_during_a_duplication) {
    for (int round = 0; round < 10; round++) {
        MPI_Request requests[2];
        MPI_Comm copy;
        int done, most = rank;
        MPI_Comm_idup(WORLD, &copy, &requests[0]);
        for (int i = 0; i < 50 && rank == round % size; i++)
            MPI_Request_get_status(requests[0], &done, MPI_STATUS_IGNORE);
        MPI_Iallreduce(MPI_IN_PLACE, &most, 1, MPI_INT, MPI_MAX, WORLD, &requests[1]);
        CHECK(sum_of(round, WORLD) == round * size);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(most == size - 1 && sum_of(1, copy) == size);
        MPI_Comm_free(&copy);
    }
}

static long resident_kib(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * (sysconf(_SC_PAGESIZE) / 1024);
}

static void use_for_long_data(MPI_Comm comm) {
    enum { WORDS = 16 << 10 };
    static long words[WORDS];
    for (int i = 0; i < WORDS; i++) words[i] = i;
    MPI_Allreduce(MPI_IN_PLACE, words, WORDS, MPI_LONG, MPI_SUM, comm);
    for (int i = 0; i < WORDS; i++) CHECK(words[i] == (long)i * size);
}

/* There are more than can have shared memory. If each kept 128 KiB, that would be 37 MiB. */
CASE(many_communicators) {
    enum { MANY = 300 };
    MPI_Comm comms[MANY];
    use_for_long_data(WORLD);
    long before = resident_kib();
    for (int i = 0; i < MANY; i++) use_for_long_data(comms[i] = forgiving_world());
    CHECK(resident_kib() - before < 16 << 10);
    for (int i = 0; i < MANY; i++) CHECK(sum_of(i, comms[i]) == i * size), MPI_Comm_free(&comms[i]);
    before = resident_kib();
    for (int i = 0; i < MANY; i++)
        use_for_long_data(*comms = forgiving_world()), MPI_Comm_free(comms);
    CHECK(resident_kib() - before < 4 << 10);
}

static void *call_collectives(void *argument) {
    MPI_Comm comm = *(MPI_Comm *)argument;
    for (int round = 0; round < 100; round++) {
        int block = round % 10 ? 3 : 5000;
        struct array own = array_of(round, block, 1), all = array_of(round + rank, block, size);
        MPI_Request request;
        fill(&own, 0, block, rank, round % 16);
        MPI_Iallgather(OF(own), OF(all), comm, &request);
        CHECK(sum_of(round, comm) == round * size);
        await(&request, &own, &all);
        for (int i = 0; i < size; i++) take(&all, i * block, block, i, round % 16);
        free(own.memory), free(all.memory);
        MPI_Barrier(comm);
    }
    return NULL;
}

CASE(threads_call_collectives) {
    pthread_t threads[3];
    MPI_Comm comms[3];
    for (int i = 0; i < 3; i++) comms[i] = forgiving_world();
    for (int i = 0; i < 3; i++)
        CHECK(!pthread_create(&threads[i], NULL, call_collectives, &comms[i]));
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < 3; i++) MPI_Comm_free(&comms[i]);
}

/* run.py counts the messages of these. The duplicates show that shared memory is given back. */
CASE(thousands_of_collectives) {
    for (int i = 0; i < 12; i++) {
        MPI_Comm comm = forgiving_world();
        for (int n = 0; n < (i == 11 ? 100 : 1); n++) use_for_long_data(comm);
        MPI_Comm_free(&comm);
    }
    for (int i = 0; i < 1000; i++) {
        MPI_Request request;
        int most = rank;
        MPI_Iallreduce(MPI_IN_PLACE, &most, 1, MPI_INT, MPI_MAX, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(most == size - 1 && sum_of(i, WORLD) == i * size);
    }
}

CASE(members_disagree) {
    MPI_Comm comm = forgiving_world();
    long values[2] = {0};
    CHECK_CLASS(MPI_Allreduce(MPI_IN_PLACE, values, 1 + rank % 2, MPI_LONG, MPI_SUM, comm),
                MPI_ERR_OTHER);
    MPI_Comm_free(&comm);
    CHECK(sum_of(1, WORLD) == size);
}
