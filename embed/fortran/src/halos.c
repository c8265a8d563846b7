// Halo plans on a program's own arrays, described by their own bounds.

// The module's `taglane_split`.
typedef struct {
    int dim, first, last, halo, neighbours[2], rails[2];
} split;

// The module's `taglane_array`.
typedef struct {
    void *cells;
    size_t element_size;
    int64_t extents[15];
    int rank, state;
} field_array;

enum { UNSET, OWN, HAS_GAPS, ALLOCATED };

field_array taglane_fortran_field_of(const CFI_cdesc_t *array) {
    field_array field = {array->base_addr, array->elem_len, {0}, array->rank, OWN};
    if (!is_one_run(array) || array->rank > 15) {
        field.state = HAS_GAPS;
        return field;
    }
    for (int d = 0; d < array->rank; d++) {
        field.extents[d] = array->dim[d].extent > 0 ? array->dim[d].extent : 0;
    }
    return field;
}

field_array taglane_fortran_field_like(const CFI_cdesc_t *cell) {
    return (field_array){NULL, elements(cell) * cell->elem_len, {0}, 0, ALLOCATED};
}

// An array's last dimensions must be the plan's. Any before those make up one cell.
static taglane_field field_of(call_state *call, const field_array *given, size_t number,
                              const int64_t *extents, int rank) {
    taglane_field field = {given->cells, given->element_size};
    int within = given->rank - rank;
    if (given->state == ALLOCATED) return field;
    if (given->state == UNSET) {
        refuse(call, "field %zu was not made by taglane_field_of or taglane_field_like", number);
    } else if (given->state == HAS_GAPS) {
        refuse(call, "field %zu is not a contiguous array that is allocated and of known size", number);
    } else if (within < 0) {
        refuse(call, "field %zu has %d dimensions, but the plan has %d", number, given->rank, rank);
    }
    for (int d = 0; d < given->rank && !call->code; d++) {
        if (d < within) {
            field.cell_size *= (size_t)given->extents[d];
        } else if (given->extents[d] != extents[d - within]) {
            refuse(call, "dimension %d of field %zu has %lld cells, but the plan has %lld", d + 1,
                   number, (long long)given->extents[d], (long long)extents[d - within]);
        }
    }
    return field;
}

static taglane_field *fields_of(call_state *call, const CFI_cdesc_t *list, const int64_t *extents,
                                int rank) {
    const field_array *given = entries(call, list, 0, "fields");
    size_t count = elements(list);
    taglane_field *fields = (void *)scratch(call, count * (sizeof *fields / sizeof(size_t)));
    for (size_t i = 0; i < count && !call->code; i++) {
        fields[i] = field_of(call, &given[i], i + 1, extents, rank);
    }
    return fields;
}

// What the array has beyond the interior and its halos is padding.
static void split_axis(call_state *call, taglane_axis *axis, const split *given, int lower, int upper) {
    int64_t len = (int64_t)given->last - given->first + 1;
    int64_t before = (int64_t)given->first - given->halo - lower;
    int64_t after = (int64_t)upper - given->last - given->halo;
    if (axis->is_split) refuse(call, "dimension %d is split twice", given->dim);
    if (len < 0 || given->halo < 0 || before < 0 || after < 0) {
        refuse(call, "in dimension %d, the interior %d:%d with a halo of %d does not lie within the "
                     "bounds %d:%d", given->dim, given->first, given->last, given->halo, lower, upper);
    }
    *axis = (taglane_axis){.len = (size_t)len,
                           .halo = (size_t)given->halo,
                           .padding = {(size_t)before, (size_t)after},
                           .is_split = 1,
                           .neighbours = {given->neighbours[0], given->neighbours[1]},
                           .rails = {given->rails[0], given->rails[1]}};
}

void taglane_fortran_halo_open(const taglane_comm *comm, const CFI_cdesc_t *lower,
                               const CFI_cdesc_t *upper, const CFI_cdesc_t *splits,
                               const CFI_cdesc_t *fields, const int *tag, taglane_halo *halo,
                               int *ierror, const int *reach, const int *method,
                               const int64_t *timeout_ns) {
    call_state call = {.name = "taglane_halo_open"};
    size_t rank = elements(lower);
    taglane_subdomain part = {.struct_size = sizeof part,
                              .axis_count = rank,
                              .order = TAGLANE_COLUMN_MAJOR,
                              .reach = reach ? *reach : 1,
                              .method = method ? *method : TAGLANE_HALO_MEASURED};
    const int *first = entries(&call, lower, 0, "lower"), *last = entries(&call, upper, 0, "upper");
    const split *given = entries(&call, splits, 0, "splits");
    if (rank > TAGLANE_MAX_AXES || elements(upper) != rank) {
        refuse(&call, "`lower` and `upper` need equally many entries, and at most %d", TAGLANE_MAX_AXES);
    }
    int64_t extents[TAGLANE_MAX_AXES] = {0};
    for (size_t d = 0; d < rank && !call.code; d++) {
        extents[d] = last[d] < first[d] ? 0 : (int64_t)last[d] - first[d] + 1;
        part.axes[d].len = (size_t)extents[d];
    }
    for (size_t i = 0; i < elements(splits) && !call.code; i++) {
        int dim = given[i].dim;
        if (dim < 1 || dim > (int)rank) {
            refuse(&call, "there is no dimension %d to split among %zu", dim, rank);
        } else {
            split_axis(&call, &part.axes[dim - 1], &given[i], first[dim - 1], last[dim - 1]);
        }
    }
    taglane_field *listed = fields_of(&call, fields, extents, (int)rank);
    halo->id = 0;
    if (!call.code) {
        call.code = taglane_halo_open_subdomain(*comm, &part, listed, elements(fields), *tag,
                                                timeout_ns ? *timeout_ns : TAGLANE_FOREVER, halo);
    }
    finish(&call, ierror);
}

void taglane_fortran_halo_open_mesh(const taglane_comm *comm, const CFI_cdesc_t *owned,
                                    const CFI_cdesc_t *ghosts, const CFI_cdesc_t *fields,
                                    const int *tag, taglane_halo *halo, int *ierror,
                                    const int64_t *timeout_ns) {
    call_state call = {.name = "taglane_halo_open_mesh"};
    taglane_mesh mesh = {sizeof mesh, entries(&call, owned, 0, "owned"), elements(owned),
                         entries(&call, ghosts, 0, "ghosts"), elements(ghosts)};
    int64_t cells = (int64_t)(mesh.owned_count + mesh.ghost_count);
    taglane_field *listed = fields_of(&call, fields, &cells, 1);
    halo->id = 0;
    if (!call.code) {
        call.code = taglane_halo_open_mesh(*comm, &mesh, listed, elements(fields), *tag,
                                           timeout_ns ? *timeout_ns : TAGLANE_FOREVER, halo);
    }
    finish(&call, ierror);
}

// How many fields a plan has from `first` on.
static size_t fields_from(call_state *call, taglane_halo halo, size_t first) {
    size_t count = 0;
    if (!call->code) call->code = taglane_halo_field_count(halo, &count);
    return count > first ? count - first : 1;
}
