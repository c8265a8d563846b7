/* Derived datatypes on two ranks. MPI_Pack and MPI_Unpack say what should arrive. */
#include "harness.h"

static bool has_long_doubles;

/* Open MPI 5 may not copy the six bytes of padding in a long double, which then stay zero. */
static bool are_same(const uint8_t *a, const uint8_t *b, size_t len) {
    size_t skipped = 0, most = OMPI_MAJOR_VERSION >= 5 && has_long_doubles ? 6 : 0;
    if (!memcmp(a, b, len)) return true;
    for (size_t at = 0; at < len; at++) {
        skipped = a[at] == b[at] ? 0 : skipped + 1;
        if (skipped > most || (skipped && a[at] && b[at])) {
            fprintf(stderr, "byte %zu of %zu is %d and not %d\n", at, len, a[at], b[at]);
            return false;
        }
    }
    return true;
}

/* Sends `count` elements as the type and as packed bytes, each received both ways, and twice
 * through the same persistent requests. */
static void check_transfers(MPI_Datatype type, int count) {
    MPI_Aint lower, extent, true_lower, true_extent;
    int element, position = 0;
    MPI_Type_commit(&type);
    MPI_Type_size(type, &element);
    MPI_Type_get_extent(type, &lower, &extent);
    MPI_Type_get_true_extent(type, &true_lower, &true_extent);
    size_t span = true_lower + true_extent + extent * count + 64;
    int len = element * count;
    uint8_t *out = pattern(span, count), *packed = calloc(len + 1, 1), *expected = calloc(span, 1);
    uint8_t *in = malloc(span + len);
    MPI_Pack(out, count, type, packed, len, &position, WORLD);
    position = 0;
    if (len) MPI_Unpack(packed, len, &position, expected, count, type, WORLD);
    for (int way = 0; way < 3; way++) {
        MPI_Request requests[2];
        MPI_Status statuses[2];
        bool sends_packed = way == 1, receives_packed = way == 2;
        MPI_Recv_init(in, receives_packed ? len : count, receives_packed ? MPI_PACKED : type, peer,
                      way, WORLD, &requests[0]);
        MPI_Send_init(sends_packed ? packed : out, sends_packed ? len : count,
                      sends_packed ? MPI_PACKED : type, peer, way, WORLD, &requests[1]);
        for (int round = 0; round < 2; round++) {
            memset(in, 0, span + len);
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, statuses);
            CHECK(count_of(statuses, MPI_BYTE) == len);
            CHECK(receives_packed ? are_same(in, packed, len) : are_same(in, expected, span));
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
    }
    free(out), free(packed), free(expected), free(in);
}

static void check_counts(MPI_Datatype type) {
    const int counts[] = {0, 1, 2, 333, 5003, 40001};
    for (int i = 0; i < LENGTH(counts); i++) check_transfers(type, counts[i]);
    MPI_Type_free(&type);
}

CASE(resized_type) {
    MPI_Datatype shifted, resized;
    MPI_Type_create_hindexed_block(1, 3, (MPI_Aint[]){24}, MPI_INT, &shifted);
    for (int extent = 12; extent <= 64; extent += 52) {
        MPI_Type_create_resized(shifted, 0, extent, &resized);
        MPI_Type_commit(&resized);
        int out[16], in[16] = {0};
        for (int i = 0; i < 16; i++) out[i] = 100 + i;
        MPI_Send(out, 1, resized, peer, 1, WORLD);
        MPI_Recv(in, 1, resized, peer, 1, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < 16; i++) CHECK(in[i] == (i >= 6 && i < 9 ? 100 + i : 0));
        check_counts(resized);
    }
    check_counts(shifted);
}

/* Their odd sizes make pieces end inside basic elements. */
CASE(scattered_types) {
    MPI_Datatype type, inner;
    MPI_Type_vector(3, 2, 5, MPI_DOUBLE, &type);
    check_counts(type);
    MPI_Type_indexed(2, (int[]){1, 1}, (int[]){1, 0}, MPI_INT, &type);
    check_counts(type);
    MPI_Type_dup(MPI_SHORT_INT, &type);
    check_counts(type);
    MPI_Type_create_struct(3, (int[]){1, 2, 1}, (MPI_Aint[]){0, 8, 32},
                           (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE, MPI_C_LONG_DOUBLE_COMPLEX},
                           &inner);
    MPI_Type_vector(2, 1, 2, inner, &type);
    has_long_doubles = true;
    check_counts(type);
    check_counts(inner);
    has_long_doubles = false;
    MPI_Type_contiguous(0, MPI_INT, &type);
    check_counts(type);
    check_transfers(MPI_DOUBLE_INT, 10007);
}

/* The shapes that the engine packs by itself, and those at the edge of what it takes. */
CASE(shaped_types) {
    MPI_Datatype type, inner;
    for (int order = 0; order < 2; order++) {
        MPI_Type_create_subarray(4, (int[]){5, 40, 6, 70}, (int[]){3, 37, 2, 65},
                                 (int[]){1, 2, 3, 4}, order ? MPI_ORDER_C : MPI_ORDER_FORTRAN,
                                 MPI_FLOAT, &type);
        for (int count = 1; count <= 3; count++) check_transfers(type, count);
        MPI_Type_free(&type);
    }
    for (int block = 1; block < 600; block += 1 + block / 3) {
        MPI_Type_vector(211, block, block + 3, MPI_BYTE, &type);
        check_transfers(type, 2);
        MPI_Type_dup(type, &inner);
        MPI_Type_free(&type);
        check_transfers(inner, 1);
        MPI_Type_free(&inner);
    }
    MPI_Type_vector(4, 1, -3, MPI_INT, &inner);
    MPI_Type_create_hindexed_block(1, 1, (MPI_Aint[]){36}, inner, &type);
    MPI_Type_free(&inner);
    check_counts(type);

    enum { RUNS = 20000 };
    static int places[RUNS];
    for (int i = 0; i < RUNS; i++) places[i] = 3 * (i ^ 5) + i % 2;
    for (int runs = 8; runs <= RUNS; runs *= 50) {
        MPI_Type_create_indexed_block(runs, 1, places, MPI_SHORT, &inner);
        MPI_Type_vector(2 * RUNS / runs, 1, 2, inner, &type);
        check_transfers(inner, 3);
        check_transfers(type, 2);
        MPI_Type_free(&inner);
        MPI_Type_free(&type);
    }
}

CASE(random_types) {
    const MPI_Datatype basic[] = {
        MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_C_DOUBLE_COMPLEX, MPI_C_LONG_DOUBLE_COMPLEX};
    uint64_t state = 1;
    has_long_doubles = true;
    for (int round = 0; round < 60; round++) {
        int fields = 1 + next_random(&state) % 5, lengths[5], bytes;
        MPI_Aint offsets[5], end = 0;
        MPI_Datatype types[5], inner, outer;
        for (int f = 0; f < fields; f++) {
            types[f] = basic[next_random(&state) % LENGTH(basic)];
            lengths[f] = 1 + next_random(&state) % 4;
            offsets[f] = end + next_random(&state) % 3;
            MPI_Type_size(types[f], &bytes);
            end = offsets[f] + bytes * lengths[f];
        }
        MPI_Type_create_struct(fields, lengths, offsets, types, &inner);
        MPI_Type_vector(1 + next_random(&state) % 3, 1 + round % 2, 2, inner, &outer);
        check_transfers(outer, next_random(&state) % 1500);
        MPI_Type_free(&inner);
        MPI_Type_free(&outer);
    }
    has_long_doubles = false;
}

CASE(bottom) {
    static double far;
    int near;
    for (int fields = 1; fields <= 2; fields++) {
        MPI_Aint addresses[2];
        MPI_Datatype type;
        near = rank ? 0 : 7, far = rank ? 0 : 2.5;
        MPI_Get_address(&near, &addresses[0]);
        MPI_Get_address(&far, &addresses[1]);
        MPI_Type_create_struct(fields, (int[]){1, 1}, addresses,
                               (MPI_Datatype[]){MPI_INT, MPI_DOUBLE}, &type);
        MPI_Type_commit(&type);
        if (rank == 0)
            MPI_Send(MPI_BOTTOM, 1, type, 1, 1, WORLD);
        else
            MPI_Recv(MPI_BOTTOM, 1, type, 0, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(near == 7 && (fields == 1 || far == 2.5));
        MPI_Type_free(&type);
    }
}

/* The type, the communicator and the send's own request are all freed before any data moves. */
CASE(freed_while_pending) {
    enum { COUNT = 200000 };
    int *values = calloc(2 * COUNT, sizeof *values);
    MPI_Comm comm = forgiving_world();
    MPI_Datatype type;
    MPI_Request request;
    MPI_Type_vector(COUNT, 1, 2, MPI_INT, &type);
    MPI_Type_commit(&type);
    for (int i = 0; rank == 0 && i < 2 * COUNT; i++) values[i] = i;
    if (rank == 0)
        MPI_Send_init(values, 1, type, 1, 1, comm, &request);
    else
        MPI_Irecv(values, 1, type, 0, 1, comm, &request);
    MPI_Type_free(&type);
    MPI_Comm_free(&comm);
    comm = forgiving_world();
    if (rank == 0) {
        MPI_Start(&request);
        MPI_Request_free(&request);
    } else {
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < 2 * COUNT; i++) CHECK(values[i] == (i % 2 ? 0 : i));
    }
    MPI_Barrier(comm);
    MPI_Comm_free(&comm);
    free(values);
}
