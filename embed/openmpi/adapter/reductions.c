/* MPI's predefined operations in the engine's terms. */
#include "collective.h"

/* How many pairs are padded at a time, on the stack. */
enum { PAIRS_AT_ONCE = 64, LONGEST_PAIR = 32 };

bool is_predefined_reduction(ompi_op_t *op, ompi_datatype_t *type) {
    return ompi_op_is_intrinsic(op) && ompi_datatype_is_predefined(type) &&
           ompi_op_ddt_map[type->id] >= 0 && op->o_func.intrinsic.fns[ompi_op_ddt_map[type->id]];
}

static int operator_of(const ompi_op_t *op) {
    switch (op->op_type) {
    case OMPI_OP_SUM: return TL_SUM;
    case OMPI_OP_PROD: return TL_PRODUCT;
    case OMPI_OP_MIN: return TL_MIN;
    case OMPI_OP_MAX: return TL_MAX;
    case OMPI_OP_BAND: return TL_AND;
    case OMPI_OP_BOR: return TL_OR;
    case OMPI_OP_BXOR: return TL_XOR;
    default: return -1;
    }
}

static int integer_of(size_t size, bool is_unsigned) {
    return size > 8 ? -1 : TL_I8 + 2 * __builtin_ctzl(size) + is_unsigned;
}

static int number_of(const ompi_datatype_t *type) {
    size_t size = type->super.size;
    switch (ompi_op_ddt_map[type->id]) {
    case OMPI_OP_BASE_TYPE_INT8_T:
    case OMPI_OP_BASE_TYPE_INT16_T:
    case OMPI_OP_BASE_TYPE_INT32_T:
    case OMPI_OP_BASE_TYPE_INT64_T:
    case OMPI_OP_BASE_TYPE_LONG:
    case OMPI_OP_BASE_TYPE_INTEGER:
    case OMPI_OP_BASE_TYPE_INTEGER1:
    case OMPI_OP_BASE_TYPE_INTEGER2:
    case OMPI_OP_BASE_TYPE_INTEGER4:
    case OMPI_OP_BASE_TYPE_INTEGER8: return integer_of(size, false);
    case OMPI_OP_BASE_TYPE_UINT8_T:
    case OMPI_OP_BASE_TYPE_UINT16_T:
    case OMPI_OP_BASE_TYPE_UINT32_T:
    case OMPI_OP_BASE_TYPE_UINT64_T:
    case OMPI_OP_BASE_TYPE_UNSIGNED_LONG:
    case OMPI_OP_BASE_TYPE_BYTE: return integer_of(size, true);
    case OMPI_OP_BASE_TYPE_FLOAT:
    case OMPI_OP_BASE_TYPE_DOUBLE:
    case OMPI_OP_BASE_TYPE_REAL:
    case OMPI_OP_BASE_TYPE_REAL4:
    case OMPI_OP_BASE_TYPE_REAL8:
    case OMPI_OP_BASE_TYPE_DOUBLE_PRECISION: return size == 4 ? TL_F32 : size == 8 ? TL_F64 : -1;
    default: return -1;
    }
}

bool choose_built_in(struct tl_call *call, const ompi_op_t *op, const ompi_datatype_t *type) {
    int operation = operator_of(op), number = number_of(type);
    call->operation = (uint8_t)operation;
    call->number = (uint8_t)number;
    return operation >= 0 && number >= 0;
}

static void combine_dense(const struct tl_combiner *super, const uint8_t *left, uint8_t *into,
                          size_t len) {
    const struct combiner *combiner = (const struct combiner *)super;
    ompi_op_reduce(combiner->op, (void *)left, into, len / super->element, combiner->type);
}

/* The types with gaps are the pairs of MPI_MINLOC and MPI_MAXLOC: a value, and then an int. The
 * engine has them packed, and Open MPI's functions take them padded. */
static void combine_pairs(const struct tl_combiner *super, const uint8_t *left, uint8_t *into,
                          size_t len) {
    const struct combiner *combiner = (const struct combiner *)super;
    const opal_datatype_t *type = &combiner->type->super;
    size_t size = type->size, value = size - sizeof(int), extent = (size_t)(type->ub - type->lb);
    size_t index_at = (size_t)type->true_ub - sizeof(int);
    _Alignas(16) uint8_t padded[2][PAIRS_AT_ONCE * LONGEST_PAIR];
    for (size_t count; len > 0; len -= count * size, left += count * size, into += count * size) {
        count = len / size < PAIRS_AT_ONCE ? len / size : PAIRS_AT_ONCE;
        for (size_t i = 0; i < 2 * count; i++) {
            const uint8_t *from = (i % 2 ? into : left) + i / 2 * size;
            uint8_t *to = padded[i % 2] + i / 2 * extent;
            memcpy(to, from, value);
            memcpy(to + index_at, from + value, sizeof(int));
        }
        ompi_op_reduce(combiner->op, padded[0], padded[1], count, combiner->type);
        for (size_t i = 0; i < count; i++) {
            memcpy(into + i * size, padded[1] + i * extent, value);
            memcpy(into + i * size + value, padded[1] + i * extent + index_at, sizeof(int));
        }
    }
}

struct combiner combiner_for(ompi_op_t *op, ompi_datatype_t *type) {
    const opal_datatype_t *layout = &type->super;
    bool dense = (size_t)(layout->ub - layout->lb) == layout->size;
    return (struct combiner){{dense ? combine_dense : combine_pairs, layout->size}, op, type};
}
