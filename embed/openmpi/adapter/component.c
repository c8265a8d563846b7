/* Selection, start-up, communicators and shutdown. */
#include "adapter.h"

#include "ompi/mca/pml/base/base.h"
#include "ompi/message/message.h"
#include "ompi/op/op.h"
#include "ompi/runtime/mpiruntime.h"
#include "ompi/runtime/params.h"
#include "ompi/win/win.h"
#include "opal/datatype/opal_convertor.h"
#include "opal/mca/pmix/pmix.h"
#include "orte/runtime/orte_globals.h"

/* The limits of the engine's packed tag. */
enum { MAX_TAG = (1 << 23) - 1, MAX_CONTEXT = (1 << 16) - 1 };

/* Open MPI considers this component only when it is named, and then it should beat the others. */
static int priority = 100;
/* A rank publishes under the second key if it opens networks late. Then every rank does. */
static const char *const ADDRESS_KEYS[] = {"pml.taglane.address", "pml.taglane.address.2"};
static int published;
/* The networks are open, or known not to be needed. */
static bool has_networks;

struct adapter adapter;
static ompi_request_fns_t replaced_functions;
/* MPI_Finalize has begun to destroy communicators, whatever requests still refer to them. */
static bool finalizing;

static bool publish(const uint8_t *address, size_t len) {
    int error;
    char *key = (char *)ADDRESS_KEYS[published++];
    OPAL_MODEX_SEND_STRING(error, OPAL_PMIX_GLOBAL, key, address, (int32_t)len);
    /* Open MPI commits the first. The barrier at the end of MPI_Init comes after the second. */
    if (error == OPAL_SUCCESS && published == 2) error = opal_pmix.commit();
    return error == OPAL_SUCCESS;
}

static uint8_t *look_up(uint32_t rank, size_t *len) {
    opal_process_name_t name = {.jobid = OMPI_PROC_MY_NAME->jobid, .vpid = rank};
    uint8_t *address = NULL;
    int error;
    OPAL_MODEX_RECV_STRING(error, ADDRESS_KEYS[published - 1], &name, &address, len);
    return error == OPAL_SUCCESS ? address : NULL;
}

static void abort_job(void) {
    ompi_mpi_abort(MPI_COMM_WORLD, MPI_ERR_INTERN);
}

static bool is_in_this_job(opal_process_name_t name) {
    if (name.jobid == OMPI_PROC_MY_NAME->jobid) return true;
    fputs("taglane: processes of different jobs cannot communicate, so MPI_Comm_spawn, "
          "MPI_Comm_connect, MPI_Comm_accept and MPI_Comm_join are not supported; "
          "run this program with --mca pml ob1\n",
          stderr);
    return false;
}

/* Peers connect on first use. Ranks of one host may still need a network, as in containers. */
static int add_procs(ompi_proc_t **procs, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!is_in_this_job(procs[i]->super.proc_name)) return OMPI_ERR_NOT_SUPPORTED;
    if (!has_networks && !tl_open_networks_if_needed(adapter.rank)) return OMPI_ERROR;
    has_networks = true;
    return mca_pml_base_pml_check_selected("taglane", procs, count);
}

static int del_procs(ompi_proc_t **procs, size_t count) {
    (void)procs, (void)count;
    return OMPI_SUCCESS;
}

/* Only the component that was selected gets here. */
static int enable(bool on) {
    if (on && !replaced_functions.req_wait) {
        replaced_functions = ompi_request_functions;
        ompi_request_functions = completion_functions;
        explain_fatal_errors();
        keep_accumulates_in_order();
        /* A rank that has closed its engine fails the probes and receives that name it, and
         * withdraws no send. The barrier of MPI_Finalize keeps it open while any rank may care. */
        ompi_async_mpi_finalize = false;
    }
    return OMPI_SUCCESS;
}

static int progress(void) {
    return OPAL_LIKELY(!finalizing) && poll_once();
}

static int add_comm(ompi_communicator_t *comm) {
    ompi_group_t *group = comm->c_remote_group;
    int size = group->grp_proc_count, error = OMPI_SUCCESS;
    if (comm->c_contextid > MAX_CONTEXT) return OMPI_ERR_OUT_OF_RESOURCE;
    /* A process that is left out of a new communicator frees it unused. */
    if (comm->c_my_rank < 0 || size == 0) return OMPI_SUCCESS;

    uint32_t *members = NULL;
    if (group != ompi_mpi_comm_world.comm.c_remote_group) {
        members = malloc((size_t)size * sizeof *members);
        if (!members) return OMPI_ERR_OUT_OF_RESOURCE;
        for (int i = 0; i < size && error == OMPI_SUCCESS; i++) {
            opal_process_name_t name = ompi_group_get_proc_name(group, i);
            members[i] = name.vpid;
            if (!is_in_this_job(name)) error = OMPI_ERR_NOT_SUPPORTED;
        }
    }
    if (error == OMPI_SUCCESS &&
        !tl_open_context(adapter.rank, comm->c_contextid, comm->c_my_rank, members, size))
        error = OMPI_ERROR;
    free(members);
    return error;
}

/* Requests hold their communicator, so by now it has none, unless MPI is being finalized. */
static int del_comm(ompi_communicator_t *comm) {
    if (OMPI_COMM_IS_INTRINSIC(comm)) finalizing = true;
    if (comm->c_contextid <= MAX_CONTEXT)
        tl_close_context(adapter.rank, (uint16_t)comm->c_contextid);
    return OMPI_SUCCESS;
}

static int dump(ompi_communicator_t *comm, int verbose) {
    (void)verbose;
    fprintf(stderr, "taglane: communicator \"%s\" has context %u, and this is its rank %d\n",
            comm->c_name, comm->c_contextid, comm->c_my_rank);
    tl_dump(adapter.rank);
    return OMPI_SUCCESS;
}

static mca_pml_base_module_t module = {
    .pml_add_procs = add_procs,
    .pml_del_procs = del_procs,
    .pml_enable = enable,
    .pml_progress = progress,
    .pml_add_comm = add_comm,
    .pml_del_comm = del_comm,
    .pml_dump = dump,
    .pml_max_contextid = MAX_CONTEXT,
    .pml_max_tag = MAX_TAG,
};

static int component_register(void);

/* The adapter embeds these structures or reads their fields. Their layout depends on Open MPI's
 * release and on how it was configured: CUDA lengthens the convertor, and debugging every one. */
static bool layouts_agree(bool complain) {
#define LAYOUT(type) {OBJ_CLASS(type), sizeof(type)}
    const struct {
        const opal_class_t *running;
        size_t built;
    } layouts[] = {
        LAYOUT(opal_object_t),   LAYOUT(opal_convertor_t), LAYOUT(ompi_communicator_t),
        LAYOUT(ompi_datatype_t), LAYOUT(ompi_request_t),   LAYOUT(opal_pointer_array_t),
        LAYOUT(ompi_message_t),  LAYOUT(ompi_group_t),     LAYOUT(ompi_proc_t),
        LAYOUT(ompi_win_t),      LAYOUT(ompi_op_t),        LAYOUT(mca_coll_base_module_t),
    };
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) {
        const opal_class_t *running = layouts[i].running;
        if (running->cls_sizeof == layouts[i].built) continue;
        if (complain)
            fprintf(stderr,
                    "taglane: the component was built for another Open MPI (%d.%d.%d), whose %s "
                    "has %zu bytes and not %zu; build it for this one with `make openmpi "
                    "MPICC=PATH`\n",
                    OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION, running->cls_name,
                    layouts[i].built, running->cls_sizeof);
        return false;
    }
    return true;
}

static int component_open(void) {
    const char *selection = ompi_pml_base_framework.framework_selection;
    bool named = selection && selection[0] != '^' && strstr(selection, "taglane");
    if (!layouts_agree(named)) return OMPI_ERR_NOT_AVAILABLE;
    if (named) prepare_for_windows();
    return OMPI_SUCCESS;
}

static mca_pml_base_module_t *component_init(int *bid, bool progress_threads, bool mpi_threads) {
    /* Only a rank that mpirun started has a daemon. */
    bool launcher_ends_job = ompi_process_info.my_daemon_uri && !orte_enable_recovery;
    struct tl_host host = {publish,        look_up,   scatter_pack,
                           scatter_unpack, abort_job, launcher_ends_job};
    uint32_t size = ompi_process_info.num_procs;
    has_networks = (uint32_t)ompi_process_info.num_local_peers + 1 < size;
    /* Not opal_using_threads, which is true from MPI_THREAD_FUNNELED up. */
    adapter.threaded = progress_threads || mpi_threads;
    opal_output_verbose(10, ompi_pml_base_framework.framework_output, "taglane: calls take %s",
                        adapter.threaded ? "a lock" : "no lock");
    adapter.try_send = adapter.threaded ? tl_try_send_locked : tl_try_send;
    adapter.rank = tl_open(&host, OMPI_PROC_MY_NAME->vpid, size, has_networks, adapter.threaded);
    if (!adapter.rank) return NULL;
    install_messaging(&module);
    *bid = priority;
    return &module;
}

static int component_finalize(void) {
    if (!adapter.rank) return OMPI_SUCCESS;
    finalizing = true;
    if (replaced_functions.req_wait) ompi_request_functions = replaced_functions;
    tl_close(adapter.rank);
    adapter.rank = NULL;
    requests_destroy();
    layouts_finalize();
    return OMPI_SUCCESS;
}

__attribute__((visibility("default"))) mca_pml_base_component_t mca_pml_taglane_component = {
    .pmlm_version =
        {
            MCA_PML_BASE_VERSION_2_0_0,
            .mca_component_name = "taglane",
            MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                                  OMPI_RELEASE_VERSION),
            .mca_open_component = component_open,
            .mca_register_component_params = component_register,
        },
    .pmlm_data = {.param_field = MCA_BASE_METADATA_PARAM_NONE},
    .pmlm_init = component_init,
    .pmlm_finalize = component_finalize,
};

static int component_register(void) {
    mca_base_component_var_register(&mca_pml_taglane_component.pmlm_version, "priority",
                                    "Priority of the taglane component", MCA_BASE_VAR_TYPE_INT,
                                    NULL, 0, 0, OPAL_INFO_LVL_3, MCA_BASE_VAR_SCOPE_READONLY,
                                    &priority);
    return OMPI_SUCCESS;
}
