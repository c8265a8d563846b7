/* Progress while Open MPI waits for its launcher, as it does in MPI_Comm_accept and its kin. It makes
 * none itself, so a send that was copied for a peer that is still connecting would never leave. */
#include "adapter.h"

#if HAS_LAUNCHER_TABLE
#include <pthread.h>
#include <semaphore.h>
#include <time.h>

/* The pauses between idle polls double up to the longest, since a server may wait for days. */
enum { FIRST_PAUSE_NS = 50000, LONGEST_PAUSE_NS = 10000000, SECOND_NS = 1000000000 };

static opal_pmix_base_module_t original;
static bool is_replaced;

struct call {
    enum { PUBLISH, LOOK_UP, SPAWN, CONNECT, DISCONNECT, FENCE } kind;
    opal_list_t *first, *second;
    opal_jobid_t *job;
    int collects, result;
    sem_t ended;
};

static int make(const struct call *call) {
    switch (call->kind) {
    case PUBLISH: return original.publish(call->first);
    case LOOK_UP: return original.lookup(call->first, call->second);
    case SPAWN: return original.spawn(call->first, call->second, call->job);
    case CONNECT: return original.connect(call->first);
    case DISCONNECT: return original.disconnect(call->first);
    default: return original.fence(call->first, call->collects);
    }
}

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

/* PMIx may be called from any thread and the engine may not, so it is the call that moves. */
static int make_while_polling(struct call *call) {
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

static int publish(opal_list_t *values) {
    return make_while_polling(&(struct call){PUBLISH, .first = values});
}

static int look_up(opal_list_t *values, opal_list_t *options) {
    return make_while_polling(&(struct call){LOOK_UP, .first = values, .second = options});
}

static int spawn(opal_list_t *options, opal_list_t *programs, opal_jobid_t *job) {
    return make_while_polling(
        &(struct call){SPAWN, .first = options, .second = programs, .job = job});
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
    return is_replaced ? &original : &opal_pmix;
}

void poll_in_launcher_waits(bool polls) {
    if (polls == is_replaced) return;
    if (polls) original = opal_pmix;
    is_replaced = polls;
#define REPLACE(entry, by) opal_pmix.entry = polls && original.entry ? by : original.entry
    REPLACE(publish, publish);
    REPLACE(lookup, look_up);
    REPLACE(spawn, spawn);
    REPLACE(connect, connect_to);
    REPLACE(disconnect, disconnect_from);
    REPLACE(fence, fence);
}

#else
void poll_in_launcher_waits(bool polls) {
    (void)polls;
}
#endif
