/* The coll component: which communicators it serves, and what lies below it in each. */
#include "collective.h"

/* Above tuned and han, and below the components that only wrap others, such as sync and cuda. */
static int priority = 40;

static void construct(collective_module_t *module) {
    module->cutoffs = tl_least_cutoffs();
    module->has_exact_cutoffs = false;
    memset(&module->below, 0, sizeof module->below);
}

static void destruct(collective_module_t *module) {
#define RELEASE(name)                                                                              \
    if (module->below.name##_module) OBJ_RELEASE(module->below.name##_module);
#define RELEASE_BOTH(name) RELEASE(name) RELEASE(i##name)
    EACH_COLLECTIVE(RELEASE_BOTH)
}

static OBJ_CLASS_INSTANCE(collective_module_t, mca_coll_base_module_t, construct, destruct);

/* Open MPI enables modules from the lowest priority up, so the communicator has those below. */
static int enable(mca_coll_base_module_t *super, ompi_communicator_t *comm) {
    collective_module_t *module = (collective_module_t *)super;
#define KEEP(name)                                                                                 \
    if (!(module->below.name = comm->c_coll->coll_##name)) return OMPI_ERR_NOT_FOUND;              \
    module->below.name##_module = comm->c_coll->coll_##name##_module;                              \
    OBJ_RETAIN(module->below.name##_module);
#define KEEP_BOTH(name) KEEP(name) KEEP(i##name)
    EACH_COLLECTIVE(KEEP_BOTH)
    return OMPI_SUCCESS;
}

/* This sends nothing: the engine sets a communicator up in the first call that needs it. */
static mca_coll_base_module_t *comm_query(ompi_communicator_t *comm, int *bid) {
    if (OMPI_COMM_IS_INTER(comm) || ompi_comm_size(comm) < 2 || priority < 0) return NULL;
    collective_module_t *module = OBJ_NEW(collective_module_t);
    if (!module) return NULL;
    module->super.coll_module_enable = enable;
    install_collectives(&module->super);
    *bid = priority;
    return &module->super;
}

/* Open MPI has chosen its PML by now, and has finalized ours if it lost. */
static int init_query(bool progress_threads, bool mpi_threads) {
    (void)progress_threads, (void)mpi_threads;
    return adapter.rank ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

static int component_register(void);

__attribute__((visibility("default")))
mca_coll_base_component_t mca_coll_taglane_component = {
    .collm_version =
        {
            COLL_VERSION,
            .mca_component_name = "taglane",
            MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                                  OMPI_RELEASE_VERSION),
            .mca_register_component_params = component_register,
        },
    .collm_data = {.param_field = MCA_BASE_METADATA_PARAM_NONE},
    .collm_init_query = init_query,
    .collm_comm_query = comm_query,
};

static int component_register(void) {
    mca_base_component_var_register(&mca_coll_taglane_component.collm_version, "priority",
                                    "Priority of taglane's collective calls", MCA_BASE_VAR_TYPE_INT,
                                    NULL, 0, 0, OPAL_INFO_LVL_3, MCA_BASE_VAR_SCOPE_READONLY,
                                    &priority);
    return OMPI_SUCCESS;
}
