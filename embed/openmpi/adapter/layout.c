/* A datatype's runs of bytes in the engine's own form, which it packs faster than the convertor.
 * They are worked out at the type's first use, and go with it by an attribute. */
#include "adapter.h"

#include "ompi/attribute/attribute.h"
#include "opal/datatype/opal_datatype_internal.h"

/* The most loops around a single run, and the most loops inside each other in a list. */
enum { DEPTH = 16 };

/* A list may have this many runs, and this many more for each entry of the type's description. So
 * its memory stays in proportion to that of the type, and longer ones are left to the convertor. */
enum { FEW_RUNS = 4096, RUNS_PER_ENTRY = 4 };

/* The `pml_data` of a type that has no layout. It is zero until that is known. */
enum { UNSUITED = 1 };

static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;
static int keyval = MPI_KEYVAL_INVALID;

struct list {
    struct tl_run *runs;
    size_t count, room;
    ptrdiff_t origin;
};

static size_t block_of(const ddt_elem_desc_t *element) {
    return element->blocklen * opal_datatype_basicDatatypes[element->common.type]->size;
}

static bool is_loop(const dt_elem_desc_t *entry) {
    return entry->elem.common.type == OPAL_DATATYPE_LOOP;
}

static bool append(struct list *list, ptrdiff_t at, size_t len) {
    if (at < list->origin || list->count == list->room) return false;
    list->runs[list->count++] = (struct tl_run){(size_t)(at - list->origin), len};
    return true;
}

/* Adds the runs of the entries from `entry` up to `end`, moved by `shift`. */
static bool flatten(struct list *list, const dt_elem_desc_t *entry, const dt_elem_desc_t *end,
                    ptrdiff_t shift, int depth) {
    for (; entry < end; entry++) {
        const ddt_elem_desc_t *element = &entry->elem;
        if (is_loop(entry)) {
            const ddt_loop_desc_t *loop = &entry->loop;
            if (depth == DEPTH || loop->loops > list->room) return false;
            for (ptrdiff_t lap = 0; lap < loop->loops; lap++)
                if (!flatten(list, entry + 1, entry + loop->items, shift + lap * loop->extent,
                             depth + 1))
                    return false;
            entry += loop->items;
        } else if (element->common.flags & OPAL_DATATYPE_FLAG_DATA) {
            for (ptrdiff_t block = 0; block < element->count; block++)
                if (!append(list, shift + element->disp + block * element->extent,
                            block_of(element)))
                    return false;
        }
    }
    return true;
}

/* The layout of a vector or subarray, which is one run inside loops that go upwards. */
static struct tl_layout *nested(const opal_datatype_t *type, struct tl_repeat outermost) {
    const dt_elem_desc_t *entry = type->opt_desc.desc;
    size_t left = type->opt_desc.used;
    struct tl_repeat repeats[DEPTH + 2], *end = repeats + DEPTH + 2, *first = end;
    *--first = outermost;
    for (; left > 1; entry++, left -= 2) {
        if (!is_loop(entry) || entry->loop.items != left - 1 || entry->loop.extent < 0 ||
            first == repeats + 1)
            return NULL;
        *--first = (struct tl_repeat){entry->loop.loops, (size_t)entry->loop.extent};
    }
    const ddt_elem_desc_t *element = &entry->elem;
    if (left != 1 || !(element->common.flags & OPAL_DATATYPE_FLAG_DATA) || element->extent < 0 ||
        element->disp < type->true_lb)
        return NULL;
    *--first = (struct tl_repeat){element->count, (size_t)element->extent};
    struct tl_run run = {(size_t)(element->disp - type->true_lb), block_of(element)};
    return tl_layout_new(&run, 1, first, (size_t)(end - first), type->size);
}

static struct tl_layout *listed(const opal_datatype_t *type, struct tl_repeat outermost) {
    const dt_type_desc_t *description = &type->opt_desc;
    struct list list = {.room = FEW_RUNS + RUNS_PER_ENTRY * description->used,
                        .origin = type->true_lb};
    struct tl_layout *layout = NULL;
    list.runs = malloc(list.room * sizeof *list.runs);
    if (list.runs && flatten(&list, description->desc, description->desc + description->used, 0, 0))
        layout = tl_layout_new(list.runs, list.count, &outermost, 1, type->size);
    free(list.runs);
    return layout;
}

/* How many elements of a type its layout covers. */
static size_t most_elements(const opal_datatype_t *type) {
    ptrdiff_t extent = type->ub - type->lb;
    return extent < 0 ? 1 : PTRDIFF_MAX / ((size_t)extent + type->size);
}

static int free_layout(MPI_Datatype type, int key, void *layout, void *unused) {
    (void)key, (void)unused;
    type->pml_data = 0;
    tl_layout_free(layout);
    return MPI_SUCCESS;
}

static bool attach(ompi_datatype_t *type, struct tl_layout *layout) {
    ompi_attribute_fn_ptr_union_t copy, delete;
    copy.attr_datatype_copy_fn = (__typeof__(copy.attr_datatype_copy_fn))(void *)MPI_TYPE_NULL_COPY_FN;
    delete.attr_datatype_delete_fn = free_layout;
    return (keyval != MPI_KEYVAL_INVALID ||
            ompi_attr_create_keyval(TYPE_ATTR, copy, delete, &keyval, NULL, 0, NULL) == 0) &&
           ompi_attr_set_c(TYPE_ATTR, type, &type->d_keyhash, keyval, layout, false) == 0;
}

APART uint64_t work_out(ompi_datatype_t *type) {
    const opal_datatype_t *description = &type->super;
    pthread_mutex_lock(&making);
    if (!type->pml_data) {
        struct tl_repeat outermost = {most_elements(description),
                                      (size_t)(description->ub - description->lb)};
        struct tl_layout *layout = nested(description, outermost);
        if (!layout) layout = listed(description, outermost);
        if (layout && !attach(type, layout)) tl_layout_free(layout), layout = NULL;
        __atomic_store_n(&type->pml_data, layout ? (uintptr_t)layout : UNSUITED, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&making);
    return type->pml_data;
}

const struct tl_layout *layout_of(ompi_datatype_t *type, size_t count) {
    /* A predefined type is never freed, so its attribute would outlive this component. */
    if (ompi_datatype_is_predefined(type) || !ompi_datatype_is_committed(type) ||
        (count > 1 && count > most_elements(&type->super)))
        return NULL;
    uint64_t known = __atomic_load_n(&type->pml_data, __ATOMIC_ACQUIRE);
    if (!known) known = work_out(type);
    return known == UNSUITED ? NULL : (const struct tl_layout *)(uintptr_t)known;
}

void layouts_finalize(void) {
    if (keyval != MPI_KEYVAL_INVALID) ompi_attr_free_keyval(TYPE_ATTR, &keyval, false);
    keyval = MPI_KEYVAL_INVALID;
}
