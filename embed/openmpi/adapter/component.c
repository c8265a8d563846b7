/* Selection, start-up, communicators and shutdown. */
#include "adapter.h"

#include "ompi/mca/pml/base/base.h"
#include "ompi/message/message.h"
#include "ompi/op/op.h"
#include "ompi/runtime/mpiruntime.h"
#include "ompi/win/win.h"
#include "opal/datatype/opal_convertor.h"

/* The limits of the engine's packed tag. */
enum { MAX_TAG = (1 << 23) - 1, MAX_CONTEXT = (1 << 16) - 1 };

/* Open MPI considers this component only when it is named, and then it should beat the others. */
static int priority = 100;
/* The networks are open, or known not to be needed. */
static bool has_networks;
/* Open MPI has given the ranks of this job, after they have swapped their addresses. */
static bool has_peers;

struct adapter adapter;
static ompi_request_fns_t replaced_functions;
/* MPI_Finalize has begun to destroy communicators, whatever requests still refer to them. */
static bool finalizing;

static void abort_job(void) {
    ompi_mpi_abort(MPI_COMM_WORLD, MPI_ERR_INTERN);
}

/* Peers connect on first use. Ranks of one host may still need a network, as in containers. */
static int add_procs(ompi_proc_t **procs, size_t count) {
    if (!has_peers) forget_earlier_addresses();
    has_peers = true;
    if (!has_networks && !tl_open_networks_if_needed(adapter.rank)) return OMPI_ERROR;
    has_networks = true;
    return mca_pml_base_pml_check_selected("taglane", procs, count);
}

/* Open MPI calls this only as it finalizes. Processes of other jobs go with their communicators. */
static int del_procs(ompi_proc_t **procs, size_t count) {
    (void)procs, (void)count;
    finalizing = true;
    await_other_ranks();
    return OMPI_SUCCESS;
}

/* Only the component that was selected gets here. */
static int enable(bool on) {
    if (on && !replaced_functions.req_wait) {
        replaced_functions = ompi_request_functions;
        ompi_request_functions = completion_functions;
        explain_fatal_errors();
        poll_in_launcher_waits(true);
        keep_accumulates_in_order();
        /* A rank that has closed its engine fails the probes and receives that name it, and
         * withdraws no send. The barrier of MPI_Finalize keeps it open while any rank may care. */
        ompi_async_mpi_finalize = false;
        if (!prepare_for_sessions()) return OMPI_ERROR;
    }
    return OMPI_SUCCESS;
}

static int progress(void) {
    return OPAL_LIKELY(!finalizing) && poll_once();
}

/* A program of sessions has no world, or one that is left over from before. */
static bool is_whole_job(const ompi_group_t *group) {
    return ompi_mpi_state < OMPI_MPI_STATE_FINALIZE_STARTED &&
           group == ompi_mpi_comm_world.comm.c_remote_group;
}

/* The members may be of several jobs. Open MPI's barrier follows, so each has admitted the others
 * before any uses the communicator. */
static int add_comm(ompi_communicator_t *comm) {
    ompi_group_t *group = comm->c_remote_group;
    int size = group->grp_proc_count;
    /* A process that is left out of a new communicator frees it unused. */
    if (comm->c_my_rank < 0 || size == 0) return OMPI_SUCCESS;
    int error = has_agreed_context(comm) ? OMPI_SUCCESS : agree_on_context(comm);
    if (error != OMPI_SUCCESS) return error;
    if (CONTEXT_OF(comm) > MAX_CONTEXT) return OMPI_ERR_OUT_OF_RESOURCE;

    struct tl_identity *members = NULL;
    if (!is_whole_job(group)) {
        members = malloc((size_t)size * sizeof *members);
        if (!members) return OMPI_ERR_OUT_OF_RESOURCE;
        for (int i = 0; i < size; i++) {
            opal_process_name_t name = ompi_group_get_proc_name(group, i);
            members[i] = (struct tl_identity){name.jobid, name.vpid};
            if (name.jobid != OMPI_PROC_MY_NAME->jobid) adapter.has_guests = true;
        }
    }
    bool opened = tl_open_context(adapter.rank, context_of(comm), comm->c_my_rank, members, size);
    free(members);
    return opened ? OMPI_SUCCESS : OMPI_ERROR;
}

/* Requests hold their communicator, so by now it has none, unless MPI is being finalized. */
static int del_comm(ompi_communicator_t *comm) {
    if (OMPI_COMM_IS_INTRINSIC(comm)) finalizing = true;
    if (CONTEXT_OF(comm) <= MAX_CONTEXT) tl_close_context(adapter.rank, context_of(comm));
    return OMPI_SUCCESS;
}

static int dump(ompi_communicator_t *comm, int verbose) {
    (void)verbose;
    fprintf(stderr, "taglane: communicator \"%s\" has context %u, and this is its rank %d\n",
            comm->c_name, CONTEXT_OF(comm), comm->c_my_rank);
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
    .pml_flags = PML_FLAGS,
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
        LAYOUT(ompi_message_t),  LAYOUT(ompi_group_t),     LAYOUT(opal_proc_t),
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

/* `taglane mpirun` looks for this text in the file. */
#define TEXT(number) #number
#define RELEASE(major, minor, release) TEXT(major) "." TEXT(minor) "." TEXT(release)
#define MARK "taglane's components for Open MPI "
static const char BUILT_FOR[] =
    MARK RELEASE(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION);

/* Structures change between releases of one series, even where their sizes do not. */
static bool releases_agree(bool complain) {
    char running[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int len, major = 0, minor = 0, release = 0;
    PMPI_Get_library_version(running, &len);
    /* A vendor's build may call itself otherwise, and only its layouts can be compared. */
    bool agree = sscanf(running, "Open MPI v%d.%d.%d", &major, &minor, &release) != 3 ||
                 (major == OMPI_MAJOR_VERSION && minor == OMPI_MINOR_VERSION &&
                  release == OMPI_RELEASE_VERSION);
    if (!agree && complain)
        fprintf(stderr,
                "taglane: these are %s, and this is Open MPI %d.%d.%d; build them for it with "
                "`make openmpi MPICC=PATH`\n",
                BUILT_FOR, major, minor, release);
    return agree;
}

static int component_open(void) {
    const char *selection = ompi_pml_base_framework.framework_selection;
    bool named = selection && selection[0] != '^' && strstr(selection, "taglane");
    if (!releases_agree(named) || !layouts_agree(named)) return OMPI_ERR_NOT_AVAILABLE;
    if (named) prepare_for_windows();
    return OMPI_SUCCESS;
}

void set_threaded(bool threaded) {
    adapter.threaded = threaded;
    adapter.try_send = threaded ? tl_try_send_locked : tl_try_send;
    opal_output_verbose(10, ompi_pml_base_framework.framework_output, "taglane: calls take %s",
                        threaded ? "a lock" : "no lock");
}

/* With sessions, a process may come here again after it has finalized. */
static mca_pml_base_module_t *component_init(int *bid, bool progress_threads, bool mpi_threads) {
    if (wants_fault_tolerance()) {
        fputs("taglane: ULFM is not supported; run without --with-ft, or with --mca pml ob1\n",
              stderr);
        return NULL;
    }
    struct tl_host host = {
        .pack = scatter_pack,
        .unpack = scatter_unpack,
        .abort = abort_job,
        .job = OMPI_PROC_MY_NAME->jobid,
        .is_spawned = getenv("OMPI_PARENT_PORT"),
        .launcher_ends_job = launcher_ends_job(),
        .polls_in_launcher_waits = prepare_for_launcher_waits(),
    };
    install_addresses(&host);
    uint32_t size = ompi_process_info.num_procs;
    has_networks = (uint32_t)ompi_process_info.num_local_peers + 1 < size;
    finalizing = has_peers = false;
    /* Any thread may later open a session with MPI_THREAD_MULTIPLE, while another is in a call. */
    set_threaded(progress_threads || mpi_threads || is_started_by_session());
    adapter.accelerated = has_accelerator();
    adapter.rank = tl_open(&host, OMPI_PROC_MY_NAME->vpid, size, has_networks, adapter.threaded);
    if (!adapter.rank) return NULL;
    start_btls_for_windows(progress_threads);
    install_messaging(&module);
    *bid = priority;
    return &module;
}

static int component_finalize(void) {
    if (!adapter.rank) return OMPI_SUCCESS;
    finalizing = true;
    if (replaced_functions.req_wait) ompi_request_functions = replaced_functions;
    replaced_functions.req_wait = NULL;
    poll_in_launcher_waits(false);
    tl_close(adapter.rank);
    adapter.rank = NULL;
    requests_destroy();
    layouts_finalize();
    return OMPI_SUCCESS;
}

__attribute__((visibility("default"))) mca_pml_base_component_t mca_pml_taglane_component = {
    .pmlm_version =
        {
            PML_VERSION,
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
