/* The pool of requests, and the uncommon ways in which one ends. */
#include "adapter.h"

enum { REQUESTS_PER_SLAB = 128 };

/* A withdrawal takes two polls when nothing is queued ahead of it. */
enum { CANCEL_POLLS = 64 };

struct slab {
    struct slab *next;
    struct request requests[REQUESTS_PER_SLAB];
};

static struct slab *slabs;
static ompi_communicator_t *kept; /* see release_after_error */

HOT void with_pool(void (*work)(void *), void *argument) {
    if (adapter.threaded)
        tl_with_pool(adapter.rank, work, argument);
    else
        work(argument);
}

int mpi_error(enum tl_code code) {
    switch (code) {
    case TL_OK:
    case TL_CANCELLED: return MPI_SUCCESS;
    case TL_TRUNCATED: return MPI_ERR_TRUNCATE;
    case TL_TAG: return MPI_ERR_TAG;
    case TL_RANK: return MPI_ERR_RANK;
    case TL_NO_MEMORY: return MPI_ERR_NO_MEM;
    default: return MPI_ERR_OTHER;
    }
}

/* Open MPI frees a failed request and only then calls its communicator's error handler. If the
 * user has freed the communicator, it must live a little longer: until the next such error. */
void release_after_error(ompi_communicator_t *comm) {
    if (OMPI_COMM_IS_FREED(comm) || ((opal_object_t *)comm)->obj_reference_count == 1)
        comm = __atomic_exchange_n(&kept, comm, __ATOMIC_ACQ_REL);
    if (comm) OBJ_RELEASE(comm);
}

int request_free(ompi_request_t **handle) {
    struct request *request = (struct request *)*handle;
    if (OPAL_UNLIKELY(request->spared)) {
        /* This call is Open MPI's, which frees every request whose error it reports. The standard
         * lets a persistent one be started again. */
        request->spared = false;
        request->super.req_status.MPI_ERROR = MPI_SUCCESS;
        return OMPI_SUCCESS;
    }
    *handle = MPI_REQUEST_NULL;
    request_drop(request);
    return OMPI_SUCCESS;
}

/* Completes a stranded receive with this code. False if it is none, or another thread was first. */
static bool end_stranded(struct request *request, enum tl_code code) {
    if (!request->stranded || !__atomic_exchange_n(&request->stranded, false, __ATOMIC_ACQ_REL))
        return false;
    if (code != TL_CANCELLED)
        fprintf(stderr, "taglane: rank %u waits for a message from a job that has finalized\n",
                OMPI_PROC_MY_NAME->vpid);
    request->op.result.code = code;
    request_complete(request);
    return true;
}

void fail_if_stranded(ompi_request_t *request) {
    if (request->req_free == request_free) end_stranded((struct request *)request, TL_OTHER);
}

static int request_cancel(ompi_request_t *super, int unused) {
    struct request *request = (struct request *)super;
    bool to_itself = request->op.peer == super->req_mpi_object.comm->c_my_rank;
    (void)unused;
    if (end_stranded(request, TL_CANCELLED)) return OMPI_SUCCESS;
    if (request->buffered)
        cancel_copy(request);
    else if (!is_complete(super))
        complete_all(tl_cancel(adapter.rank, &request->op));
    /* A send is withdrawn by its receiver. When that is this rank, programs expect it at once. */
    for (int polls = 0; to_itself && polls < CANCEL_POLLS && !is_complete(super); polls++)
        poll_once();
    return OMPI_SUCCESS;
}

APART void grow_pool(void) {
    struct slab *slab = calloc(1, sizeof *slab);
    if (!slab) return;
    slab->next = slabs;
    slabs = slab;
    for (int i = REQUESTS_PER_SLAB; i-- > 0;) {
        struct request *request = &slab->requests[i];
        OBJ_CONSTRUCT(&request->super, ompi_request_t);
        request->super.req_type = OMPI_REQUEST_PML;
        request->super.req_state = OMPI_REQUEST_ACTIVE;
        request->super.req_start = start_requests;
        request->super.req_free = request_free;
        request->super.req_cancel = request_cancel;
        request->next = adapter.free_requests;
        adapter.free_requests = request;
    }
}

static void take_from_pool(void *taken) {
    if (!adapter.free_requests) grow_pool();
    struct request *request = *(struct request **)taken = adapter.free_requests;
    if (request) adapter.free_requests = request->next;
}

/* Requests that are linked by `next`. */
struct chain {
    struct request *first, *last;
};

static void put_in_pool(void *argument) {
    struct chain *chain = argument;
    chain->last->next = adapter.free_requests;
    adapter.free_requests = chain->first;
}

struct request *request_take_slowly(void) {
    struct request *request;
    with_pool(take_from_pool, &request);
    return request;
}

void request_recycle_slowly(struct request *request) {
    ompi_request_t *super = &request->super;
    ompi_communicator_t *comm = super->req_mpi_object.comm;
    bool failed = super->req_status.MPI_ERROR != MPI_SUCCESS;
    if (request->op.persistent && request->op.id) tl_free(adapter.rank, request->op.id);
    if (request->type) scatter_release(request);
    if (request->buffered) forget_copy(request);
    OMPI_REQUEST_FINI(super);
    super->req_state = OMPI_REQUEST_ACTIVE;
    super->req_status.MPI_ERROR = MPI_SUCCESS;
    super->req_complete_cb = NULL;
    super->req_persistent = request->op.persistent = request->op.packed = false;
    request->unusual = request->sends = request->buffered = false;
    request->paired = NULL;

    with_pool(put_in_pool, &(struct chain){request, request});
    if (failed)
        release_after_error(comm);
    else
        OBJ_RELEASE(comm);
}

/* Frees the plain requests from `first` on that have succeeded, have its communicator and have no
 * other holder. Among threads they share one turn at the pool's lock, and one atomic count. `first`
 * must be ours. Gives the index of the first request that is left. */
size_t requests_free_plain(size_t first, size_t count, ompi_request_t **requests) {
    ompi_communicator_t *comm = requests[first]->req_mpi_object.comm;
    struct chain chain = {NULL, (struct request *)requests[first]};
    int32_t freed = 0;
    size_t i = first;
    for (; i < count; requests[i++] = MPI_REQUEST_NULL) {
        struct request *request = (struct request *)requests[i];
        if (requests[i] == &ompi_request_empty) continue;
        if (!has_succeeded(requests[i]) || !is_plain(request) ||
            request->super.req_mpi_object.comm != comm ||
            __atomic_load_n(&request->holders, __ATOMIC_ACQUIRE) != 1)
            break;
        request->super.req_complete_cb = NULL; /* see ask_for_wake_up */
        request->next = chain.first;
        chain.first = request;
        freed++;
    }
    if (!freed) return i;
    with_pool(put_in_pool, &chain);
    if (freed > 1) add_to(&((opal_object_t *)comm)->obj_reference_count, 1 - freed);
    OBJ_RELEASE(comm);
    return i;
}

void request_complete_slowly(struct request *request) {
    ompi_request_t *super = &request->super;
    if (request->staging) {
        request->op.result.code = unstage(request->staging, request->op.result.code);
        request->staging = NULL;
    }
    /* Another job may finalize while this one still has a receive posted, which it may then test or
     * cancel. So the receive stays pending, and fails only when a call waits for it alone. */
    if (request->op.result.code == TL_STRANDED) {
        __atomic_store_n(&request->stranded, true, __ATOMIC_RELEASE);
        return;
    }
    int error = mpi_error(request->op.result.code);
    if (error != MPI_SUCCESS) {
        super->req_status.MPI_ERROR = error;
        request->unusual = true;
    }
    if (error == MPI_ERR_TRUNCATE) {
        super->req_status._ucount = request->op.len;
        explain_truncation(request);
    }
    /* MPI leaves a send's status undefined, but osc/pt2pt's callbacks read the tag from it. */
    if (request->sends) {
        super->req_status.MPI_SOURCE = super->req_mpi_object.comm->c_my_rank;
        super->req_status.MPI_TAG = request->op.tag;
        super->req_status._ucount = request->op.len;
    }
    if (super->req_complete_cb && !adapter.threaded)
        queue_callback(request);
    else
        request_signal(request);
}

/* Runs the callback of a request whose status is set, and lets its waiter see that it has ended. */
void request_signal(struct request *request) {
    ompi_request_t *super = &request->super;
    int error = mpi_error(request->op.result.code);
    if (super->req_complete_cb || request->op.tag <= MCA_COLL_BASE_TAG_NONBLOCKING_BASE)
        adapter.others_have_work = true;
    /* The callback may free or restart the request. This run's hold keeps it valid meanwhile. */
    opal_atomic_wmb();
    ompi_request_complete(super, true);
    if (error != MPI_SUCCESS && error != MPI_ERR_TRUNCATE) add_to(&adapter.failures, 1);
    request_drop(request);
}

void requests_destroy(void) {
    forget_callbacks();
    while (slabs) {
        struct slab *slab = slabs;
        slabs = slab->next;
        for (int i = 0; i < REQUESTS_PER_SLAB; i++)
            if (slab->requests[i].type) scatter_release(&slab->requests[i]);
        free(slab);
    }
    adapter.free_requests = NULL;
    kept = NULL;
}
