/* Reductions, against results that each rank works out by itself. */
#include "harness.h"

#include <complex.h>

enum call { ALLREDUCE, REDUCE, SCAN, EXSCAN, CALLS };

/* Counts on both sides of every change of algorithm. The longest of 8 bytes is the engine's between
 * hosts too, because Open MPI 4.1.4 compares MPI_UNSIGNED_LONG as if it had a sign. */
static const int COUNTS[] = {1, 3, 29, 700, 8001};

/* A variant is a call, its form, and whether it works in place. */
enum { VARIANTS = 4 * CALLS };

static int root_of(int variant) {
    return variant / CALLS % size;
}

/* How many ranks' inputs this rank's output stands for. */
static int contributors(int variant) {
    const int all[] = {size, rank == root_of(variant) ? size : 0, rank + 1, rank};
    return all[variant % CALLS];
}

/* `to` has a copy of the input, in case the variant works in place. */
static void reduce(int variant, const void *from, void *to, int count, MPI_Datatype type,
                   MPI_Op op) {
    bool blocking = variant / CALLS % 2, in_place = variant / CALLS / 2;
    int root = root_of(variant);
    MPI_Request request = MPI_REQUEST_NULL;
    if (variant % CALLS == REDUCE && rank != root)
        to = NULL;
    else if (in_place)
        from = MPI_IN_PLACE;
#define EITHER(now, later, ...) (blocking ? now(__VA_ARGS__) : later(__VA_ARGS__, &request))
    switch (variant % CALLS) {
    case ALLREDUCE: EITHER(MPI_Allreduce, MPI_Iallreduce, from, to, count, type, op, WORLD); break;
    case REDUCE: EITHER(MPI_Reduce, MPI_Ireduce, from, to, count, type, op, root, WORLD); break;
    case SCAN: EITHER(MPI_Scan, MPI_Iscan, from, to, count, type, op, WORLD); break;
    case EXSCAN: EITHER(MPI_Exscan, MPI_Iexscan, from, to, count, type, op, WORLD); break;
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* From -2 to 2, so that every sum and product is exact. */
static int value_of(int member, int index) {
    return (int)((unsigned)(member * 7919 + index) * 2654435761u >> 16) % 5 - 2;
}

/* Each use takes the next variant and count, whose numbers have no common factor. */
static int turn;

#define TRY(T, type, op, of, result, equal)                                                        \
    for (int tries = 0; tries < 7; tries++, turn++) {                                              \
        int variant = turn % VARIANTS, count = COUNTS[turn % LENGTH(COUNTS)];                      \
        T *from = calloc(count, sizeof(T)), *to = calloc(count, sizeof(T));                        \
        for (int i = 0, member = rank; i < count; i++) from[i] = to[i] = of;                       \
        reduce(variant, from, to, count, type, op);                                                \
        for (int i = 0; i < count && contributors(variant) > 0; i++) {                             \
            int member = 0;                                                                        \
            T a = of, b;                                                                           \
            while (++member < contributors(variant)) b = of, a = result;                           \
            b = to[i];                                                                             \
            CHECK(equal);                                                                          \
        }                                                                                          \
        free(from), free(to);                                                                      \
    }

#define NUMBER(T, type, op, result) TRY(T, type, op, (T)value_of(member, i), result, a == b)

#define ORDERED(T, type)                                                                           \
    NUMBER(T, type, MPI_SUM, a + b)                                                                \
    NUMBER(T, type, MPI_PROD, a * b)                                                               \
    NUMBER(T, type, MPI_MIN, a < b ? a : b)                                                        \
    NUMBER(T, type, MPI_MAX, a > b ? a : b)

#define INTEGER(T, type)                                                                           \
    ORDERED(T, type)                                                                               \
    NUMBER(T, type, MPI_BAND, a & b)                                                               \
    NUMBER(T, type, MPI_BOR, a | b)                                                                \
    NUMBER(T, type, MPI_BXOR, a ^ b)

#define LOCATED(V, type)                                                                           \
    {                                                                                              \
        typedef struct {                                                                           \
            V value;                                                                               \
            int index;                                                                             \
        } Pair;                                                                                    \
        TRY(Pair, type, MPI_MINLOC, ((Pair){value_of(member, i), member}),                         \
            b.value < a.value ? b : a, a.value == b.value && a.index == b.index)                   \
        TRY(Pair, type, MPI_MAXLOC, ((Pair){value_of(member, i), member}),                         \
            b.value > a.value ? b : a, a.value == b.value && a.index == b.index)                   \
    }

__attribute__((optimize("O0"))) static void try_every_type(void) {
    INTEGER(int8_t, MPI_INT8_T)
    INTEGER(uint8_t, MPI_UINT8_T)
    INTEGER(short, MPI_SHORT)
    INTEGER(unsigned short, MPI_UNSIGNED_SHORT)
    INTEGER(int, MPI_INT)
    INTEGER(unsigned, MPI_UNSIGNED)
    INTEGER(long, rank % 2 ? MPI_LONG : MPI_INT64_T)
    INTEGER(unsigned long, MPI_UNSIGNED_LONG)
    ORDERED(float, MPI_FLOAT)
    ORDERED(double, rank % 2 ? MPI_DOUBLE : MPI_DOUBLE_PRECISION)
    ORDERED(long double, MPI_LONG_DOUBLE)
    NUMBER(uint8_t, MPI_BYTE, MPI_BXOR, a ^ b)
    NUMBER(int, MPI_INT, MPI_LAND, a && b)
    NUMBER(int, MPI_INT, MPI_LOR, a || b)
    NUMBER(bool, MPI_C_BOOL, MPI_LXOR, a != b)
    TRY(double complex, MPI_C_DOUBLE_COMPLEX, MPI_PROD, value_of(member, i) + I, a * b, a == b)
    LOCATED(short, MPI_SHORT_INT)
    LOCATED(int, MPI_2INT)
    LOCATED(double, MPI_DOUBLE_INT)
    LOCATED(long double, MPI_LONG_DOUBLE_INT)
}

CASE(predefined_reductions) {
    try_every_type();
}

/* A map x -> scale * x + shift, with a gap between its two numbers. */
typedef struct {
    unsigned scale, gap, shift;
} Map;

static Map compose(Map a, Map b) {
    return (Map){a.scale * b.scale, b.gap, a.shift * b.scale + b.shift};
}

/* It does not commute, and it calls MPI. */
static void compose_all(void *left, void *into, int *count, MPI_Datatype *type) {
    int bytes;
    MPI_Type_size(*type, &bytes);
    CHECK(bytes == 2 * sizeof(unsigned));
    for (Map *a = left, *b = into; b < (Map *)into + *count; a++, b++) *b = compose(*a, *b);
}

CASE(user_reductions) {
    MPI_Datatype type;
    MPI_Op op;
    MPI_Type_vector(2, 1, 2, MPI_UNSIGNED, &type);
    MPI_Type_commit(&type);
    MPI_Op_create(compose_all, false, &op);
    for (int round = 0; round < 5; round++)
        TRY(Map, type, op, ((Map){3 + 2 * member, 0, member + i}), compose(a, b),
            a.scale == b.scale && a.shift == b.shift)
    MPI_Op_free(&op);
    MPI_Type_free(&type);
}

/* The terms differ so much in size that every order of adding them rounds differently. */
CASE(sums_are_reproducible) {
    uint64_t state = 5 + rank;
    for (int n = 0; n < LENGTH(COUNTS); n++) {
        int count = 9 * COUNTS[n], bytes = count * sizeof(double);
        double *terms = malloc(bytes), *first = malloc(bytes), *again = malloc(bytes);
        for (int i = 0; i < count; i++)
            terms[i] = next_random(&state) / 3.0 * (1L << next_random(&state) % 40);
        MPI_Allreduce(terms, first, count, MPI_DOUBLE, MPI_SUM, WORLD);
        MPI_Bcast(first, bytes, MPI_BYTE, 0, WORLD);
        for (int variant = ALLREDUCE; variant < VARIANTS; variant += CALLS) {
            usleep(next_random(&state) % 500);
            reduce(variant, terms, memcpy(again, terms, bytes), count, MPI_DOUBLE, MPI_SUM);
            CHECK(memcmp(first, again, bytes) == 0);
        }
        free(terms), free(first), free(again);
    }
}
