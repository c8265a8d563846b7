// From an array's descriptor to an address, a length and a layout.

// The bytes of an array. One that was left out has none, and no `array`.
typedef struct {
    const CFI_cdesc_t *array;
    const char *name;
    void *start;
    size_t len;
    taglane_options options;
    taglane_layout layout;
    size_t counts[CFI_MAX_RANK], strides[CFI_MAX_RANK];
} span;

static bool is_assumed_size(const CFI_cdesc_t *array) {
    return array->rank > 0 && array->dim[array->rank - 1].extent == -1;
}

static size_t elements(const CFI_cdesc_t *array) {
    size_t count = array != NULL;
    for (int d = 0; array && d < array->rank; d++) {
        count *= array->dim[d].extent > 0 ? (size_t)array->dim[d].extent : 0;
    }
    return count;
}

// The bytes of the first run, and in `first` the first dimension that steps from run to run.
static size_t first_run(const CFI_cdesc_t *array, int *first) {
    size_t run = array->elem_len;
    for (*first = 0; *first < array->rank; ++*first) {
        const CFI_dim_t *dim = &array->dim[*first];
        if (dim->extent > 1 && dim->sm != (CFI_index_t)run) break;
        run *= (size_t)dim->extent;
    }
    return run;
}

static bool has_gaps(const CFI_cdesc_t *array) {
    int first;
    first_run(array, &first);
    return first < array->rank && elements(array) * array->elem_len != 0;
}

// An array that was deallocated may keep its bounds. C takes its null address to mean the library's
// own memory, which would silently stand in for the program's.
static bool is_unallocated(const CFI_cdesc_t *array) {
    return !array->base_addr && elements(array) * array->elem_len != 0;
}

static bool is_one_run(const CFI_cdesc_t *array) {
    return !has_gaps(array) && !is_assumed_size(array) && !is_unallocated(array);
}

static void measure(call_state *call, span *bytes, const CFI_cdesc_t *array, const char *name) {
    bytes->array = array;
    bytes->name = name;
    bytes->start = array ? array->base_addr : NULL;
    bytes->len = array ? elements(array) * array->elem_len : 0;
    bytes->options = (taglane_options){.struct_size = sizeof bytes->options};
    if (array && is_assumed_size(array)) {
        // gfortran describes an empty a(n:n-2) in the same way.
        refuse(call, "`%s` is an assumed-size array, or its last bounds are n:n-2; give a section "
                     "such as a(1:n), or a(1:0) for none", name);
    }
    if (array && is_unallocated(array)) refuse(call, "`%s` is not allocated", name);
}

static void without_gaps(call_state *call, span *bytes, const CFI_cdesc_t *array, const char *name) {
    measure(call, bytes, array, name);
    if (bytes->len && has_gaps(array)) {
        refuse(call, "`%s` is a section that is not contiguous, which %s does not take", name,
               call->name);
    }
}

// A layout's strides go upwards, so a section that runs backwards is listed run by run.
static void list_runs(call_state *call, span *bytes, size_t run, int first) {
    const CFI_cdesc_t *array = bytes->array;
    size_t count = bytes->len / run, *lengths = scratch(call, 2 * count);
    if (!lengths) return;
    size_t *offsets = lengths + count;
    ptrdiff_t lowest = 0;
    for (int d = first; d < array->rank; d++) {
        if (array->dim[d].sm < 0) lowest += (array->dim[d].extent - 1) * array->dim[d].sm;
    }
    for (size_t i = 0; i < count; i++) {
        ptrdiff_t offset = -lowest, rest = (ptrdiff_t)i;
        for (int d = first; d < array->rank; d++) {
            offset += rest % array->dim[d].extent * array->dim[d].sm;
            rest /= array->dim[d].extent;
        }
        lengths[i] = run;
        offsets[i] = (size_t)offset;
    }
    bytes->start = (char *)bytes->start + lowest;
    bytes->layout = (taglane_layout){sizeof bytes->layout, 0, count, lengths, offsets};
}

static void with_gaps(call_state *call, span *bytes, const CFI_cdesc_t *array, const char *name) {
    measure(call, bytes, array, name);
    if (call->code || !bytes->len) return;
    int first;
    size_t run = first_run(array, &first), count = 0;
    if (first == array->rank) return;
    bytes->options.layout = &bytes->layout;
    for (int d = first; d < array->rank; d++) {
        if (array->dim[d].extent == 1) continue;
        if (array->dim[d].sm < 0) {
            list_runs(call, bytes, run, first);
            return;
        }
        bytes->counts[count] = (size_t)array->dim[d].extent;
        bytes->strides[count++] = (size_t)array->dim[d].sm;
    }
    bytes->layout = (taglane_layout){sizeof bytes->layout, run, count, bytes->counts, bytes->strides};
}

static const taglane_options *options_of(span *bytes, const int *mode) {
    if (mode) bytes->options.mode = *mode;
    return mode || bytes->options.layout ? &bytes->options : NULL;
}

// The start of a list of handles or numbers, which must have `needed` entries unless it is left out.
static void *entries(call_state *call, const CFI_cdesc_t *list, size_t needed, const char *name) {
    if (!list) return NULL;
    if (has_gaps(list)) refuse(call, "`%s` is a section that is not contiguous", name);
    if (elements(list) < needed) {
        refuse(call, "`%s` has %zu entries, and needs %zu", name, elements(list), needed);
    }
    return list->base_addr;
}

static void count_from_one(int *positions, const size_t *indices, size_t count) {
    for (size_t i = 0; i < count; i++) positions[i] = (int)indices[i] + 1;
}

// The TAGLANE_NUMBER_* of an array's elements, or zero. Some compilers give a type several codes,
// and others give several of these names one code, so this cannot be a switch.
static int number_of(const CFI_cdesc_t *array) {
    CFI_type_t type = array->type;
    if (type == CFI_type_float) return TAGLANE_NUMBER_FLOAT;
    if (type == CFI_type_double) return TAGLANE_NUMBER_DOUBLE;
    if (type == CFI_type_int8_t || type == CFI_type_signed_char) return TAGLANE_NUMBER_INT8;
    if (type == CFI_type_int16_t || type == CFI_type_short) return TAGLANE_NUMBER_INT16;
    if (type == CFI_type_int32_t || type == CFI_type_int) return TAGLANE_NUMBER_INT32;
    if (type == CFI_type_int64_t || type == CFI_type_long || type == CFI_type_long_long) {
        return TAGLANE_NUMBER_INT64;
    }
    return 0;
}

// The one type of those of an atomic operation's numbers that are given.
static int atomic_type(call_state *call, const CFI_cdesc_t *operand, const CFI_cdesc_t *expected,
                       const CFI_cdesc_t *result) {
    const CFI_cdesc_t *given[] = {operand, expected, result};
    int number = 0;
    for (int i = 0; i < 3; i++) {
        if (!given[i]) continue;
        int own = given[i]->rank == 0 && given[i]->elem_len >= 4 ? number_of(given[i]) : 0;
        if (!own || (number && own != number)) {
            refuse(call, "an atomic operation takes scalar integers or reals of 32 or 64 bits, all "
                         "of one type and kind");
        }
        number = own;
    }
    if (!number) refuse(call, "an atomic operation needs an `operand` or a `result`");
    return number;
}

int64_t taglane_fortran_bytes(const CFI_cdesc_t *array) {
    return is_assumed_size(array) ? -1 : (int64_t)(elements(array) * array->elem_len);
}

int64_t taglane_fortran_count(const taglane_status *status, const CFI_cdesc_t *array) {
    size_t size = array->elem_len;
    return size && status->len % size == 0 ? (int64_t)(status->len / size) : -1;
}
