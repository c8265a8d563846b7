// The lengths of collective calls, checked against the arrays that must hold them.

typedef void combiner(const void *left, void *into, size_t count, void *context);

static size_t members(call_state *call, taglane_comm comm) {
    int size = 1;
    if (!call->code) call->code = taglane_comm_size(comm, &size);
    return (size_t)size;
}

// In a call that has no root, every member does as the root would.
static bool is_root(call_state *call, taglane_comm comm, const int *root) {
    int rank = 0;
    if (root && !call->code) call->code = taglane_comm_rank(comm, &rank);
    return !root || *root == rank;
}

static void require(call_state *call, const span *bytes) {
    if (!bytes->array) refuse(call, "`%s` is missing, and this member needs it", bytes->name);
}

// The length of an input and of an output of the same type and size. An input that is left out is
// the output. A member that has no output gives NULL for it.
static size_t alike(call_state *call, span *input, const span *output) {
    require(call, output ? output : input);
    if (call->code || !output) return input->len;
    if (!input->array) {
        input->start = output->start;
    } else if (input->array->type != output->array->type) {
        refuse(call, "`input` and `output` differ in type or kind");
    } else if (input->len != output->len) {
        refuse(call, "`input` has %zu bytes, but `output` has %zu", input->len, output->len);
    }
    return output->len;
}

// The length of this member's block. The root's `all` must hold one of each member.
static size_t block_of(call_state *call, taglane_comm comm, const int *root, const span *own,
                       const span *all) {
    size_t count = members(call, comm);
    if (!is_root(call, comm, root)) return own->len;
    require(call, all);
    if (all->len / count < own->len) {
        refuse(call, "`%s` has %zu bytes, too few for %zu blocks of %zu", all->name, all->len, count,
               own->len);
    }
    return own->len;
}

static size_t share_of(call_state *call, taglane_comm comm, size_t len) {
    size_t count = members(call, comm);
    if (len % count) refuse(call, "%zu bytes cannot be shared equally by %zu members", len, count);
    return len / count;
}

typedef struct {
    size_t *lens, *offsets;
} blocks;

// Turns counts and displacements of elements into bytes. Without displacements the blocks adjoin.
static blocks blocks_of(call_state *call, taglane_comm comm, const int *root, const span *all,
                        const CFI_cdesc_t *counts, const CFI_cdesc_t *displacements) {
    size_t count = members(call, comm);
    if (!is_root(call, comm, root)) return (blocks){0};
    require(call, all);
    if (!counts) refuse(call, "`counts` is missing, and this member needs it");
    const int *lengths = entries(call, counts, count, "counts");
    const int *places = entries(call, displacements, count, "displacements");
    size_t *lens = scratch(call, 2 * count);
    if (!lens) return (blocks){0};
    size_t size = all->array->elem_len, room = elements(all->array);
    int64_t end = 0;
    for (size_t i = 0; i < count && !call->code; i++) {
        int64_t start = places && lengths[i] ? places[i] : end;
        end = start + lengths[i];
        if (start < 0 || end < start || (size_t)end > room) {
            refuse(call, "rank %zu's block of %d elements at displacement %lld is outside `%s`, which "
                         "has %zu", i, lengths[i], (long long)start, all->name, room);
        }
        lens[i] = (size_t)lengths[i] * size;
        lens[count + i] = (size_t)start * size;
    }
    return (blocks){lens, lens + count};
}

static taglane_reduction reduction_of(call_state *call, const CFI_cdesc_t *array, int operation,
                                      combiner *callback, void *const *context) {
    taglane_reduction reduction = {.struct_size = sizeof reduction, .operation = operation};
    if (call->code) return reduction;
    if (operation == TAGLANE_REDUCE_COMMUTATIVE || operation == TAGLANE_REDUCE_ORDERED) {
        reduction.element_size = array->elem_len;
        reduction.callback = callback;
        reduction.context = context ? *context : NULL;
        return reduction;
    }
    reduction.number = number_of(array);
    // A sum of complex numbers is that of their parts.
    if (operation == TAGLANE_REDUCE_SUM && array->type == CFI_type_float_Complex) {
        reduction.number = TAGLANE_NUMBER_FLOAT;
    } else if (operation == TAGLANE_REDUCE_SUM && array->type == CFI_type_double_Complex) {
        reduction.number = TAGLANE_NUMBER_DOUBLE;
    }
    if (callback) refuse(call, "a built-in operation takes no `callback`");
    if (!reduction.number) {
        refuse(call, "a built-in operation takes integers, reals of 32 or 64 bits, and for a sum "
                     "complex numbers; give a `callback` for other types");
    }
    return reduction;
}
