/* The mpool component, which serves MPI_Alloc_mem from memory that the host's other ranks can map.
 * Open MPI loads it through a link to the PML's file, so the two share one engine. */
#include "adapter.h"

#include "opal/mca/mpool/mpool.h"

/* Open MPI's own allocator has 50. */
enum { PRIORITY = 60 };

/* A BTL may be given this module too, and has nothing to fall back on. So what cannot be shared is
 * private, and null means that there is no memory at all. */
static void *pool_alloc(mca_mpool_base_module_t *pool, size_t len, size_t alignment,
                        uint32_t flags) {
    (void)pool, (void)flags;
    return tl_allocate(adapter.rank, len, alignment);
}

static void pool_free(mca_mpool_base_module_t *pool, void *memory) {
    (void)pool;
    tl_deallocate(memory);
}

extern __attribute__((visibility("default"))) mca_mpool_base_component_t
    mca_mpool_taglane_component;

static mca_mpool_base_module_t module = {
    .mpool_component = &mca_mpool_taglane_component,
    .mpool_alloc = pool_alloc,
    .mpool_free = pool_free,
    .flags = MCA_MPOOL_FLAGS_MPI_ALLOC_MEM,
};

/* It is asked at each allocation. Hints ask for another kind of memory, such as huge pages, and a
 * rank that is alone on its host has nobody to share with. */
static int query(const char *hints, int *priority, mca_mpool_base_module_t **chosen) {
    bool is_alone = ompi_process_info.num_local_peers == 0 && !adapter.has_guests;
    if (!adapter.rank || (hints && *hints) || is_alone) return OPAL_ERR_NOT_AVAILABLE;
    if (priority) *priority = PRIORITY;
    if (chosen) *chosen = &module;
    return OPAL_SUCCESS;
}

mca_mpool_base_component_t mca_mpool_taglane_component = {
    .mpool_version =
        {
            MPOOL_VERSION,
            .mca_component_name = "taglane",
            MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                                  OMPI_RELEASE_VERSION),
        },
    .mpool_data = {.param_field = MCA_BASE_METADATA_PARAM_NONE},
    .mpool_query = query,
};
