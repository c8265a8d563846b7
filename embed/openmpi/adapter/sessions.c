/* What Open MPI 5 leaves to a PML when a program uses sessions: agreeing on the context of a
 * communicator that is made from a group, threads, the barrier before a rank closes, and the
 * connection to the launcher between sessions. */
#include "adapter.h"

#include "ompi/runtime/mpiruntime.h"

#include <pthread.h>

/* MPI_COMM_NULL has a context that Open MPI never uses. Here it has every rank of the job. */
#define WHOLE_JOB MPI_COMM_NULL

/* The members of a communicator as ranks of the job, in an order that all of them have. */
struct team {
    int *ranks;
    int size, own, tag;
};

static bool add_members(struct team *team, ompi_group_t *group) {
    for (int i = 0; i < group->grp_proc_count; i++) {
        opal_process_name_t name = ompi_group_get_proc_name(group, i);
        if (name.jobid != OMPI_PROC_MY_NAME->jobid) return false;
        if (name.vpid == OMPI_PROC_MY_NAME->vpid) team->own = team->size;
        team->ranks[team->size++] = (int)name.vpid;
    }
    return true;
}

static int tell(const struct team *team, int member, const int *value) {
    return mca_pml.pml_send(value, 1, MPI_INT, team->ranks[member], team->tag,
                            MCA_PML_BASE_SEND_SYNCHRONOUS, WHOLE_JOB);
}

/* Raises `value` to what a member has sent. */
static int hear(const struct team *team, int member, int *value) {
    int theirs = 0;
    int error = mca_pml.pml_recv(&theirs, 1, MPI_INT, team->ranks[member], team->tag, WHOLE_JOB,
                                 MPI_STATUS_IGNORE);
    if (theirs > *value) *value = theirs;
    return error;
}

/* Gives every member the largest of their values, up a binomial tree and down again. */
static int take_largest(const struct team *team, int *value) {
    int own = team->own, step = 1, error = OMPI_SUCCESS;
    for (; step < team->size && !(own & step); step *= 2)
        if (!error && own + step < team->size) error = hear(team, own + step, value);
    if (!error && own) error = tell(team, own - step, value);
    if (!error && own) error = hear(team, own - step, value);
    while (!error && (step /= 2) > 0)
        if (own + step < team->size) error = tell(team, own + step, value);
    return error;
}

/* Moves a communicator to the first free context from `start` on. Gives that, or the limit. */
static int move_up(ompi_communicator_t *comm, int start) {
    int old = (int)CONTEXT_OF(comm), limit = (int)mca_pml.pml_max_contextid;
    for (int context = start; context < limit; context++) {
        if (context == old) return old;
        if (opal_pointer_array_test_and_set_item(&ompi_mpi_communicators, context, comm)) {
            opal_pointer_array_set_item(&ompi_mpi_communicators, old, NULL);
            CONTEXT_OF(comm) = (uint32_t)context;
            return context;
        }
    }
    return limit;
}

/* The members move up until all have the same context, which is when a round moves none. */
static int move_together(ompi_communicator_t *comm, const struct team *team) {
    int agreed = -1, highest = (int)CONTEXT_OF(comm), error;
    while ((error = take_largest(team, &highest)) == OMPI_SUCCESS && highest != agreed) {
        if (highest >= (int)mca_pml.pml_max_contextid) return OMPI_ERR_OUT_OF_RESOURCE;
        agreed = highest;
        highest = move_up(comm, agreed);
    }
    return error;
}

/* No thread but the one that called MPI_Init can be in a call. */
static bool is_funneled;
static pthread_t main_thread;

/* A session may ask for MPI_THREAD_MULTIPLE after MPI_Init has asked for less. Calls can begin to
 * take the lock only while none is under way, so they do as soon as sessions are used at all. */
bool follow_thread_level(void) {
    if (adapter.threaded) return true;
    if (!is_funneled || !pthread_equal(main_thread, pthread_self())) {
        is_funneled = false;
        if (!opal_using_threads()) return true;
        fputs("taglane: a session has MPI_THREAD_MULTIPLE, but another thread may be in a call that "
              "takes no lock; ask MPI_Init_thread for MPI_THREAD_MULTIPLE too\n",
              stderr);
        return false;
    }
    if (!tl_admit_threads(adapter.rank)) return false;
    set_threaded(true);
    return true;
}

int agree_on_context(ompi_communicator_t *comm) {
    ompi_group_t *first = comm->c_local_group, *second = NULL;
    if (!follow_thread_level()) return OMPI_ERR_OUT_OF_RESOURCE;
    if (OMPI_COMM_IS_INTER(comm)) {
        second = comm->c_remote_group;
        if (ompi_group_get_proc_name(second, 0).vpid < ompi_group_get_proc_name(first, 0).vpid)
            second = first, first = comm->c_remote_group;
    }
    size_t size = (size_t)first->grp_proc_count + (size_t)(second ? second->grp_proc_count : 0);
    /* The tag keeps apart the agreements that threads make at once. */
    struct team team = {malloc(size * sizeof(int)),
                        .tag = (int)(name_of(comm) % (uint64_t)mca_pml.pml_max_tag)};
    if (!team.ranks) return OMPI_ERR_OUT_OF_RESOURCE;
    int error = OMPI_ERR_NOT_SUPPORTED;
    if (add_members(&team, first) && (!second || add_members(&team, second)))
        error = move_together(comm, &team);
    else
        fputs("taglane: a communicator that is made from groups alone must lie within one job; "
              "use MPI_Comm_create_group or MPI_Intercomm_create\n",
              stderr);
    free(team.ranks);
    return error;
}

/* The process that has kept its connection to the launcher. A forked child must leave that alone. */
static pid_t holder;

/* The component is never unloaded, so this follows the exit handlers, which may use sessions. */
__attribute__((destructor)) static void disconnect_at_exit(void) {
    if (holder != getpid()) return;
    holder = 0;
    release_launcher();
}

/* A PMIx server answers PMIx_Finalize before it notes the call, and takes a socket that closes in
 * between for a death, after which the fences of the next session lack a rank. So the connection
 * lasts until the process exits. Open MPI counts itself out at every end, but in only if nobody is
 * connected, so each start needs a count of ours. */
static void stay_connected(void) {
    if (hold_launcher()) holder = getpid();
}

bool prepare_for_sessions(void) {
    /* Programs without sessions may rely on MPI_Finalize to disconnect, and end by _exit. */
    if (holder || is_started_by_session()) stay_connected();
    int level = MPI_THREAD_MULTIPLE;
    if (HAS_SESSIONS && !adapter.threaded) level = ompi_mpi_thread_provided;
    is_funneled = level <= MPI_THREAD_FUNNELED;
    main_thread = pthread_self();
    return !HAS_SESSIONS || tl_open_context(adapter.rank, (uint16_t)CONTEXT_OF(WHOLE_JOB),
                                            OMPI_PROC_MY_NAME->vpid, NULL,
                                            ompi_process_info.num_procs);
}

/* MPI_Session_finalize has no barrier. A rank cannot know whether the others end by it or by
 * MPI_Finalize, so all make this one. Their communicators are gone, so no request is completed. */
void await_other_ranks(void) {
    volatile bool ended = false;
    if (!start_fence(&ended)) return;
    while (!ended) {
        bool busy = false;
        tl_progress(adapter.rank, &busy);
        if (!busy) usleep(100);
    }
}
