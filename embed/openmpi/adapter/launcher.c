/* Progress while Open MPI waits for its launcher, as it does in MPI_Comm_accept and its kin. It
 * makes none itself, so a send that was copied for a peer that is still connecting would never
 * leave, and a peer's send that needs an answer would never end. */
#include "adapter.h"

#include <pthread.h>
#include <semaphore.h>
#include <time.h>

/* The pauses between idle polls double up to the longest, since a server may wait for days. */
enum { FIRST_PAUSE_NS = 50000, LONGEST_PAUSE_NS = 10000000, SECOND_NS = 1000000000 };

/* A blocking call of the launcher. Most take two lists. */
struct call {
    enum { PUBLISH, LOOK_UP, SPAWN, CONNECT, DISCONNECT, FENCE, MAKE_GROUP } kind;
    void *first, *second;
    size_t first_len, second_len;
    /* The new job or group, and what else comes back. */
    void *name, *results;
    size_t *results_len;
    int collects, result;
    sem_t ended;
};

static bool is_polling;

static int make(const struct call *call);

static void *make_aside(void *argument) {
    struct call *call = argument;
    call->result = make(call);
    sem_post(&call->ended);
    return NULL;
}

static bool ends_within(struct call *call, long nanoseconds) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    nanoseconds += end.tv_nsec;
    end.tv_sec += nanoseconds / SECOND_NS;
    end.tv_nsec = nanoseconds % SECOND_NS;
    return sem_timedwait(&call->ended, &end) == 0;
}

/* A session's thread may come for its first group while another is in a call that takes no lock.
 * That communicator is then refused, so all other calls come under the rules of MPI_Init. */
static bool may_poll(const struct call *call) {
    if (!is_polling) return false;
    return call->kind != MAKE_GROUP || !opal_using_threads() || follow_thread_level();
}

/* PMIx may be called from any thread and the engine may not, so it is the call that moves. */
static int make_while_polling(struct call *call) {
    if (!may_poll(call)) return make(call);
    pthread_t thread;
    sem_init(&call->ended, 0, 0);
    if (pthread_create(&thread, NULL, make_aside, call) == 0) {
        for (long pause = FIRST_PAUSE_NS; !ends_within(call, pause);) {
            if (mca_pml.pml_progress())
                pause = 0;
            else if (pause < LONGEST_PAUSE_NS / 2)
                pause = pause ? 2 * pause : FIRST_PAUSE_NS;
        }
        pthread_join(thread, NULL);
    } else {
        call->result = make(call);
    }
    sem_destroy(&call->ended);
    return call->result;
}

#if HAS_LAUNCHER_TABLE
static opal_pmix_base_module_t original;

static int make(const struct call *call) {
    switch (call->kind) {
    case PUBLISH: return original.publish(call->first);
    case LOOK_UP: return original.lookup(call->first, call->second);
    case SPAWN: return original.spawn(call->first, call->second, call->name);
    case CONNECT: return original.connect(call->first);
    case DISCONNECT: return original.disconnect(call->first);
    default: return original.fence(call->first, call->collects);
    }
}

static int publish(opal_list_t *values) {
    return make_while_polling(&(struct call){PUBLISH, .first = values});
}

static int look_up(opal_list_t *values, opal_list_t *options) {
    return make_while_polling(&(struct call){LOOK_UP, .first = values, .second = options});
}

static int spawn(opal_list_t *options, opal_list_t *programs, opal_jobid_t *job) {
    return make_while_polling(
        &(struct call){SPAWN, .first = options, .second = programs, .name = job});
}

static int connect_to(opal_list_t *processes) {
    return make_while_polling(&(struct call){CONNECT, .first = processes});
}

static int disconnect_from(opal_list_t *processes) {
    return make_while_polling(&(struct call){DISCONNECT, .first = processes});
}

static int fence(opal_list_t *processes, int collects) {
    return make_while_polling(&(struct call){FENCE, .first = processes, .collects = collects});
}

const opal_pmix_base_module_t *launcher_table(void) {
    return is_polling ? &original : &opal_pmix;
}

bool prepare_for_launcher_waits(void) {
    return true;
}

void poll_in_launcher_waits(bool polls) {
    if (polls == is_polling) return;
    if (polls) original = opal_pmix;
    is_polling = polls;
#define REPLACE(entry, by) opal_pmix.entry = polls && original.entry ? by : original.entry
    REPLACE(publish, publish);
    REPLACE(lookup, look_up);
    REPLACE(spawn, spawn);
    REPLACE(connect, connect_to);
    REPLACE(disconnect, disconnect_from);
    REPLACE(fence, fence);
}

#else
static int make(const struct call *call) {
    void *first = call->first, *second = call->second;
    size_t first_len = call->first_len, second_len = call->second_len;
    switch (call->kind) {
    case PUBLISH: return PMIx_Publish(first, first_len);
    case LOOK_UP: return PMIx_Lookup(first, first_len, second, second_len);
    case SPAWN: return PMIx_Spawn(first, first_len, second, second_len, call->name);
    case CONNECT: return PMIx_Connect(first, first_len, second, second_len);
    case FENCE: return PMIx_Fence(first, first_len, second, second_len);
    default:
        return PMIx_Group_construct(call->name, first, first_len, second, second_len, call->results,
                                    call->results_len);
    }
}

#define LISTS void *first, size_t first_len, void *second, size_t second_len
#define MAKE(...)                                                                                  \
    make_while_polling(&(struct call){.first = first, second, first_len, second_len, __VA_ARGS__})

static int publish(void *values, size_t len) {
    return make_while_polling(&(struct call){PUBLISH, .first = values, .first_len = len});
}

static int look_up(LISTS) {
    return MAKE(.kind = LOOK_UP);
}

static int spawn(LISTS, char *job) {
    return MAKE(.kind = SPAWN, .name = job);
}

static int connect_to(LISTS) {
    return MAKE(.kind = CONNECT);
}

static int fence(LISTS) {
    return MAKE(.kind = FENCE);
}

static int make_group(char *name, LISTS, pmix_info_t **results, size_t *results_len) {
    return MAKE(.kind = MAKE_GROUP, .name = name, .results = results, .results_len = results_len);
}

/* This lasts, since the component is never unloaded. It fails if PMIx is linked statically. */
bool prepare_for_launcher_waits(void) {
    const void *mpi = ompi_proc_finalize, *opal = opal_progress;
    return replace_import(mpi, "PMIx_Fence", fence) &&
           replace_import(mpi, "PMIx_Connect", connect_to) &&
           replace_import(mpi, "PMIx_Spawn", spawn) &&
           replace_import(mpi, "PMIx_Group_construct", make_group) &&
           replace_import(mpi, "PMIx_Lookup", look_up) &&
           replace_import(opal, "PMIx_Lookup", look_up) &&
           replace_import(opal, "PMIx_Publish", publish);
}

void poll_in_launcher_waits(bool polls) {
    is_polling = polls;
}
#endif
