// The accesses of taglane_window_access, made from a program's arrays.

// A function has no `ierror`, so it leaves its refusal in `kind` for the call that is given the access.
enum { NOT_ONE_RUN = INT_MIN, NEGATIVE_OFFSET, NO_ATOMIC_TYPE, UNLIKE_EXPECTED };

taglane_access taglane_fortran_access_of_int64(const int *kind, const CFI_cdesc_t *array,
                                               const int *rank, const int64_t *offset, const int *op,
                                               const CFI_cdesc_t *expected, const int *tag) {
    taglane_access access = {.struct_size = sizeof access,
                             .kind = *kind,
                             .rank = *rank,
                             .offset = (size_t)*offset,
                             .data = array->base_addr,
                             .len = elements(array) * array->elem_len,
                             .notifies = tag && *tag != TAGLANE_NO_TAG,
                             .tag = tag ? *tag : 0,
                             .number = array->elem_len >= 4 ? number_of(array) : 0,
                             .op = op ? *op : 0,
                             .expected = expected ? expected->base_addr : NULL};
    bool is_atomic = *kind == TAGLANE_ACCESS_ACCUMULATE || *kind == TAGLANE_ACCESS_GET_ACCUMULATE;
    if (!is_one_run(array)) {
        access.kind = NOT_ONE_RUN;
    } else if (*offset < 0) {
        access.kind = NEGATIVE_OFFSET;
    } else if (is_atomic && !access.number) {
        access.kind = NO_ATOMIC_TYPE;
    } else if (expected && (expected->rank || number_of(expected) != access.number)) {
        access.kind = UNLIKE_EXPECTED;
    }
    return access;
}

taglane_access taglane_fortran_access_of_int(const int *kind, const CFI_cdesc_t *array,
                                             const int *rank, const int *offset, const int *op,
                                             const CFI_cdesc_t *expected, const int *tag) {
    return taglane_fortran_access_of_int64(kind, array, rank, &(int64_t){*offset}, op, expected, tag);
}

static void check_accesses(call_state *call, const taglane_access *accesses, size_t count) {
    static const char *const reasons[] = {
        "is not of a contiguous array that is allocated and of known size",
        "has a negative offset",
        "is an accumulate, which takes integers or reals of 32 or 64 bits",
        "has an `expected` that is no scalar of its array's type and kind",
    };
    for (size_t i = 0; i < count && !call->code; i++) {
        int kind = accesses[i].kind;
        if (kind <= UNLIKE_EXPECTED) refuse(call, "access %zu %s", i + 1, reasons[kind - NOT_ONE_RUN]);
    }
}
