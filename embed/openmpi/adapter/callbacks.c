/* When the completion callbacks of Open MPI's other components run.
 *
 * osc/pt2pt holds a spin lock from the start of an accumulate until the callback of its last
 * request, and another of its callbacks may spin on opal_progress for that lock. So no ended
 * request may lie in a local list below a running callback, and a call that starts a request must
 * run no callback of another. Ended requests therefore wait in one queue, which every
 * opal_progress drains, however deeply it is nested.
 *
 * Under MPI_THREAD_MULTIPLE Open MPI refuses osc/pt2pt, and callbacks run at once. */
#include "adapter.h"

/* The link to fill next. It is the queue's head while that is empty. */
static struct request **end = &adapter.callbacks;

void queue_callback(struct request *request) {
    /* Only osc/pt2pt gives persistent requests a callback. It does so for every message that it
     * receives, so its communicator is marked before it can answer one. */
    if (request->op.persistent) mark_as_window(request->super.req_mpi_object.comm);
    request->next = NULL;
    *end = request;
    end = &request->next;
    adapter.others_have_work = true;
}

static void run_callback_at(struct request **link) {
    struct request *request = *link;
    if (!(*link = request->next)) end = link;
    request_signal(request);
}

void run_callbacks(void) {
    while (adapter.callbacks) run_callback_at(&adapter.callbacks);
}

static bool are_one_stream(const struct request *a, const struct request *b) {
    return a == b ||
           (!a->sends && !b->sends && a->op.tag == b->op.tag && a->op.context == b->op.context);
}

/* A request that ended as it started frees osc/pt2pt's lock before the next operation wants it.
 * It passes older callbacks, except those of its own stream of messages. */
void run_callback_of(const struct request *started) {
    struct request **link = &adapter.callbacks;
    while (*link && !are_one_stream(*link, started)) link = &(*link)->next;
    if (*link == started) run_callback_at(link);
}

void forget_callbacks(void) {
    *(end = &adapter.callbacks) = NULL;
}
