/* What the files of the adapter share. The inline functions are the hot path. */
#ifndef TAGLANE_ADAPTER_H
#define TAGLANE_ADAPTER_H

#include "versions.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/coll/base/coll_tags.h"
#include "ompi/mca/coll/base/coll_base_util.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/request/request.h"

#include "core.h"

_Static_assert(MPI_ANY_SOURCE == -1 && MPI_PROC_NULL == -2, "see operation.rs");
_Static_assert(MPI_ANY_TAG == -1 && MCA_COLL_BASE_TAG_NEIGHBOR_BASE == 1 - (1 << 30),
               "see tags.rs");

#pragma GCC visibility push(hidden)

#define HOT static inline __attribute__((always_inline))
/* Kept out of its hot caller, which then has fewer registers to save. */
#define APART static __attribute__((noinline))

struct request {
    union {
        ompi_request_t super;
        /* Open MPI keeps the datatypes of a nonblocking collective call here. */
        ompi_coll_base_nbc_request_t collective;
    };
    struct tl_op op;
    /* One for its owner and one for each run that has not been completed. The last recycles it. */
    int32_t holders;
    /* Some field below, or the error, or `persistent`, is set and must be cleared for reuse. */
    bool unusual;
    bool sends;           /* of a persistent request */
    bool buffered;        /* the engine never sees it, only its copy */
    bool stranded;        /* see request_complete_slowly */
    bool spared;          /* see request_free */
    struct request *paired; /* see buffered.c */
    ompi_datatype_t *type;  /* if it is packed */
    struct staging *staging; /* of a collective call, until it ends */
    struct request *next; /* in the pool, or in the queue of callbacks */
};

struct adapter {
    struct tl_rank *rank;
    struct request *free_requests;
    struct request *callbacks; /* see callbacks.c */
    bool threaded;
    bool has_guests;  /* it has met a process of another job */
    bool accelerated; /* a buffer may be on a GPU */
    __typeof__(tl_try_send) *try_send; /* the form that suits `threaded` */
    /* A request of another component has completed, so that component has work to do. */
    volatile bool others_have_work;
    /* After how many more calls the other components get a turn in any case. */
    volatile int polls_until_others;
    /* How many requests have failed for a reason other than truncation. */
    volatile int32_t failures;
};
extern struct adapter adapter;

/* component.c */
void set_threaded(bool);

/* addresses.c */
void install_addresses(struct tl_host *);
void forget_earlier_addresses(void);

/* imports.c. The library is the one that has `inside`. False if it has no such import to replace. */
bool replace_import(const void *inside, const char *name, void *function);

/* launcher.c. The first says whether the second can have any effect. */
bool prepare_for_launcher_waits(void);
void poll_in_launcher_waits(bool);

/* sessions.c */
bool prepare_for_sessions(void);
bool follow_thread_level(void);
int agree_on_context(ompi_communicator_t *);
void await_other_ranks(void);

/* datatype.c */
bool scatter_prepare(struct request *, const void *buffer, size_t count, ompi_datatype_t *,
                     bool sends);
void scatter_release(struct request *);
void scatter_pack(void *scatter, size_t offset, uint8_t *to, size_t len);
void scatter_unpack(void *scatter, size_t offset, const uint8_t *from, size_t len);

/* layout.c. Null if the convertor must pack these elements. */
const struct tl_layout *layout_of(ompi_datatype_t *, size_t count);
void layouts_finalize(void);

/* request.c */
struct request *request_take_slowly(void);
void request_recycle_slowly(struct request *);
size_t requests_free_plain(size_t first, size_t count, ompi_request_t **);
int request_free(ompi_request_t **);
void request_complete_slowly(struct request *);
void request_signal(struct request *);
void fail_if_stranded(ompi_request_t *);
void requests_destroy(void);
int mpi_error(enum tl_code);
void release_after_error(ompi_communicator_t *);

/* callbacks.c */
void queue_callback(struct request *);
void run_callbacks(void);
void run_callback_of(const struct request *started);
void forget_callbacks(void);

/* errors.c */
void explain_fatal_errors(void);
void explain_truncation(const struct request *);

/* messages.c */
void install_messaging(mca_pml_base_module_t *);
int start_requests(size_t count, ompi_request_t **);

/* buffered.c */
int send_copy(struct request *original);
void cancel_copy(struct request *original);
void forget_copy(struct request *original);

/* completion.c */
extern const ompi_request_fns_t completion_functions;
void let_others_progress(struct tl_wait *, size_t count, ompi_request_t **awaited);
void poll_others(void);

/* staging.c. Unpacks the output of a call that has succeeded, and gives the call's final code. */
enum tl_code unstage(struct staging *, enum tl_code);

/* onesided.c */
void prepare_for_windows(void);
void start_btls_for_windows(bool progress_threads); /* before the addresses are exchanged */
void keep_accumulates_in_order(void); /* once the osc framework is open */
bool windows_need_polling(void);

HOT uint16_t context_of(const ompi_communicator_t *comm) {
    return (uint16_t)CONTEXT_OF(comm);
}

HOT bool has_devices(void) {
    return HAS_ACCELERATORS && OPAL_UNLIKELY(adapter.accelerated);
}

/* Only Open MPI's convertor may touch such a buffer. Its first byte decides. */
HOT bool is_on_device(const void *first) {
    return has_devices() && is_on_accelerator(first);
}

/* Whether osc/pt2pt keeps the communicator for a window. The field is the PML's to use. */
HOT bool serves_window(const ompi_communicator_t *comm) {
    return comm->c_pml_comm;
}

HOT void mark_as_window(ompi_communicator_t *comm) {
    comm->c_pml_comm = (void *)comm;
}

/* Where the bytes of `count` elements are, if they are one run of host memory. */
HOT bool is_one_run(const void *buffer, size_t count, const ompi_datatype_t *type, void **base,
                    size_t *len) {
    const opal_datatype_t *layout = &type->super;
    const unsigned dense = OPAL_DATATYPE_FLAG_CONTIGUOUS | OPAL_DATATYPE_FLAG_NO_GAPS;
    /* In integers, because the buffer may be MPI_BOTTOM. */
    *base = (void *)((uintptr_t)buffer + (uintptr_t)layout->true_lb);
    *len = count * layout->size;
    if (is_on_device(*base)) return *len == 0;
    return OPAL_LIKELY((layout->flags & dense) == dense) || *len == 0 ||
           (count == 1 && (layout->flags & OPAL_DATATYPE_FLAG_CONTIGUOUS));
}

/* MPI_ERROR is left alone, as the standard asks of calls that complete one thing. */
HOT void set_status(ompi_status_public_t *status, const struct tl_result *result) {
    status->MPI_SOURCE = result->source;
    status->MPI_TAG = result->tag;
    status->_ucount = result->len;
    status->_cancelled = result->code == TL_CANCELLED;
}

HOT int32_t add_to(volatile int32_t *counter, int32_t change) {
    if (OPAL_UNLIKELY(adapter.threaded))
        return __atomic_add_fetch(counter, change, __ATOMIC_ACQ_REL);
    return *(int32_t *)counter += change;
}

HOT struct request *request_take(void) {
    if (OPAL_UNLIKELY(adapter.threaded || !adapter.free_requests)) return request_take_slowly();
    struct request *request = adapter.free_requests;
    adapter.free_requests = request->next;
    return request;
}

/* A pending request for one run of bytes, held by its owner and by its first run. */
HOT struct request *request_for(void *base, size_t len, int peer, int tag,
                                ompi_communicator_t *comm) {
    struct request *request = request_take();
    if (OPAL_UNLIKELY(!request)) return NULL;
    add_to(&((opal_object_t *)comm)->obj_reference_count, 1);
    request->super.req_mpi_object.comm = comm;
    request->super.req_complete = REQUEST_PENDING;
    request->holders = 2;
    request->op.base = base;
    request->op.len = len;
    request->op.peer = peer;
    request->op.tag = tag;
    request->op.context = context_of(comm);
    return request;
}

/* Whether a request can go back to the pool as it is. */
HOT bool is_plain(const struct request *request) {
    return !request->unusual && request->super.req_f_to_c_index == MPI_UNDEFINED;
}

/* A request keeps its communicator, and so its context, until it is recycled. */
HOT void request_drop(struct request *request) {
    /* The last holder has no thread to race with. */
    if (__atomic_load_n(&request->holders, __ATOMIC_ACQUIRE) != 1 &&
        add_to(&request->holders, -1) != 0)
        return;
    opal_object_t *comm = (opal_object_t *)request->super.req_mpi_object.comm;
    if (OPAL_UNLIKELY(adapter.threaded || !is_plain(request) || comm->obj_reference_count == 1)) {
        request_recycle_slowly(request);
        return;
    }
    comm->obj_reference_count--;
    request->next = adapter.free_requests;
    adapter.free_requests = request;
}

HOT void request_discard(struct request *request) {
    request->holders = 1;
    request_drop(request);
}

/* Completes a request unless one of Open MPI's own waits has left its mark there, to be woken. */
HOT bool complete_if_unwatched(ompi_request_t *request) {
    void *pending = REQUEST_PENDING;
    if (OPAL_UNLIKELY(adapter.threaded))
        return __atomic_compare_exchange_n((void **)&request->req_complete, &pending,
                                           REQUEST_COMPLETED, false, __ATOMIC_SEQ_CST,
                                           __ATOMIC_RELAXED);
    if (OPAL_UNLIKELY(request->req_complete != pending)) return false;
    request->req_complete = REQUEST_COMPLETED;
    return true;
}

/* Ends one run of a request whose result is set. */
HOT void request_complete(struct request *request) {
    ompi_request_t *super = &request->super;
    set_status(&super->req_status, &request->op.result);
    if (OPAL_UNLIKELY(request->op.result.code != TL_OK ||
                      request->op.tag <= MCA_COLL_BASE_TAG_NONBLOCKING_BASE ||
                      super->req_complete_cb || !complete_if_unwatched(super)))
        request_complete_slowly(request);
    else
        request_drop(request);
}

HOT void complete_all(struct tl_op *ended) {
    while (ended) {
        struct request *request = (void *)((char *)ended - offsetof(struct request, op));
        ended = ended->next;
        request_complete(request);
    }
}

/* Says whether anything happened. */
HOT bool poll_once(void) {
    bool busy = false;
    struct tl_op *ended = tl_progress(adapter.rank, &busy);
    complete_all(ended);
    if (OPAL_LIKELY(!adapter.callbacks)) return busy || ended;
    run_callbacks();
    return true;
}

/* For each call that a program may repeat for ever without waiting. opal_progress costs several
 * such calls, so it runs only now and then, unless it has work. */
HOT void poll_others_if_due(void) {
    if (OPAL_UNLIKELY(--adapter.polls_until_others < 0 || adapter.others_have_work)) poll_others();
}

/* The same after a test or probe that has found nothing, when opal_progress may yield the core. */
HOT void poll_others_if_idle(void) {
    if (OPAL_UNLIKELY(opal_progress_yield_when_idle)) adapter.polls_until_others = 0;
    poll_others_if_due();
}

HOT void wait_begin(struct tl_wait *wait) {
    wait->started = wait->alert = wait->brief = wait->quiet = wait->probing = false;
}

/* One step of a blocking call, which checks its condition between steps. A step is the engine's
 * turn or the other components', never both, so that no sleep follows an unseen completion. */
HOT void wait_step(struct tl_wait *wait, size_t count, ompi_request_t **awaited) {
    if (OPAL_UNLIKELY(wait->quiet || adapter.others_have_work))
        let_others_progress(wait, count, awaited);
    else
        complete_all(tl_turn(adapter.rank, wait));
}

HOT bool is_complete(ompi_request_t *request) {
    return __atomic_load_n(&request->req_complete, __ATOMIC_ACQUIRE) == REQUEST_COMPLETED;
}

/* Whether a request is ours, and has completed with no error. */
HOT bool has_succeeded(ompi_request_t *request) {
    return request->req_free == request_free && is_complete(request) &&
           request->req_status.MPI_ERROR == MPI_SUCCESS;
}

/* The first step of a wait for one pending request of ours, unless other components come first. */
HOT void try_await(ompi_request_t *request) {
    if (OPAL_UNLIKELY(adapter.others_have_work)) return;
    complete_all(tl_try_await(adapter.rank, &((struct request *)request)->op));
}

/* Turns a nonblocking call into a blocking one. */
static inline int finish(ompi_request_t *request, ompi_status_public_t *status) {
    struct tl_wait wait;
    wait_begin(&wait);
    if (!is_complete(request)) try_await(request);
    while (!is_complete(request)) wait_step(&wait, 1, (ompi_request_t *[]){request});
    int error = request->req_status.MPI_ERROR;
    if (status != MPI_STATUS_IGNORE) OMPI_COPY_STATUS(status, request->req_status, false);
    request_drop((struct request *)request);
    return error;
}

#pragma GCC visibility pop

#endif
