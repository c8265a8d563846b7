/* Sends, receives and probes. */
#include "adapter.h"

#include "ompi/message/message.h"

/* The arguments that every send and receive has. */
#define MESSAGE size_t count, ompi_datatype_t *type, int peer, int tag

/* As request_for, with any datatype. */
HOT struct request *describe(const void *buffer, MESSAGE, ompi_communicator_t *comm, bool sends) {
    void *base;
    size_t len;
    bool one_run = is_one_run(buffer, count, type, &base, &len);
    struct request *request = request_for(base, len, peer, tag, comm);
    if (OPAL_LIKELY(one_run) || !request || scatter_prepare(request, buffer, count, type, sends))
        return request;
    request_discard(request);
    return NULL;
}

/* Gives a request that the engine has just seen to its owner, unless the engine refused it. */
HOT int hand_over(struct request *request, bool ended, ompi_request_t **handle) {
    if (ended) {
        enum tl_code code = request->op.result.code;
        if (OPAL_UNLIKELY(code > TL_STRANDED)) {
            request_discard(request);
            return mpi_error(code);
        }
        request_complete(request);
    }
    *handle = &request->super;
    return OMPI_SUCCESS;
}

HOT bool try_send(const void *buffer, MESSAGE, mca_pml_base_send_mode_t mode,
                  ompi_communicator_t *comm) {
    void *base;
    size_t len;
    return (mode == MCA_PML_BASE_SEND_STANDARD || mode == MCA_PML_BASE_SEND_READY) &&
           is_one_run(buffer, count, type, &base, &len) &&
           adapter.try_send(adapter.rank, context_of(comm), peer, tag, base, len);
}

APART int start_buffered_send(struct request *request, ompi_request_t **handle) {
    request->buffered = request->unusual = true;
    int error = send_copy(request);
    if (error == OMPI_SUCCESS) return hand_over(request, true, handle);
    request_discard(request);
    *handle = MPI_REQUEST_NULL;
    return error;
}

/* `standard` is the engine's mode for a standard or ready send. */
HOT int start_send_as(enum tl_mode standard, const void *buffer, MESSAGE,
                      mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                      ompi_request_t **handle) {
    struct request *request = describe(buffer, count, type, peer, tag, comm, true);
    if (!request) return MPI_ERR_NO_MEM;
    if (mode == MCA_PML_BASE_SEND_BUFFERED) return start_buffered_send(request, handle);
    request->op.mode = mode == MCA_PML_BASE_SEND_SYNCHRONOUS ? TL_SYNCHRONOUS : standard;
    return hand_over(request, tl_send(adapter.rank, &request->op), handle);
}

APART int start_send(const void *buffer, MESSAGE, mca_pml_base_send_mode_t mode,
                     ompi_communicator_t *comm, ompi_request_t **handle) {
    return start_send_as(TL_STANDARD, buffer, count, type, peer, tag, mode, comm, handle);
}

static int pml_isend(const void *buffer, MESSAGE, mca_pml_base_send_mode_t mode,
                     ompi_communicator_t *comm, ompi_request_t **handle) {
    /* Nonblocking collectives may set a callback, which threads cannot do on a shared request. */
    bool may_share = tag > MCA_COLL_BASE_TAG_NONBLOCKING_BASE || !adapter.threaded;
    if (OPAL_LIKELY(may_share && try_send(buffer, count, type, peer, tag, mode, comm))) {
        *handle = &ompi_request_empty;
        return OMPI_SUCCESS;
    }
    return start_send(buffer, count, type, peer, tag, mode, comm, handle);
}

/* osc/pt2pt answers a peer with a blocking send while it holds a spin lock. A wait would call
 * opal_progress, in which osc/pt2pt may spin for that lock, so its sends never wait, even for a
 * full ring or a receiver that is over its budget. Each copy answers a receive that the peer has
 * posted, which bounds them. Negative tags are its collectives, which hold no lock. */
APART int send_and_wait(const void *buffer, MESSAGE, mca_pml_base_send_mode_t mode,
                        ompi_communicator_t *comm) {
    ompi_request_t *request;
    enum tl_mode standard = serves_window(comm) && tag >= 0 ? TL_COPIED : TL_BLOCKING;
    int error = start_send_as(standard, buffer, count, type, peer, tag, mode, comm, &request);
    if (standard == TL_BLOCKING) poll_others_if_due();
    return error == OMPI_SUCCESS ? finish(request, MPI_STATUS_IGNORE) : error;
}

static int pml_send(const void *buffer, MESSAGE, mca_pml_base_send_mode_t mode,
                    ompi_communicator_t *comm) {
    if (OPAL_LIKELY(try_send(buffer, count, type, peer, tag, mode, comm))) return OMPI_SUCCESS;
    return send_and_wait(buffer, count, type, peer, tag, mode, comm);
}

APART int post(struct request *request, ompi_request_t **handle) {
    return hand_over(request, tl_receive(adapter.rank, &request->op), handle);
}

APART int take_or_post(struct request *request, ompi_request_t **handle) {
    if (!tl_try_take(adapter.rank, &request->op)) return post(request, handle);
    return hand_over(request, true, handle);
}

HOT int post_run(struct request *request, ompi_request_t **handle) {
    if (OPAL_UNLIKELY(!tl_try_post(adapter.rank, &request->op)))
        return take_or_post(request, handle);
    *handle = &request->super;
    return OMPI_SUCCESS;
}

APART int start_receive(void *buffer, MESSAGE, ompi_communicator_t *comm, ompi_request_t **handle) {
    struct request *request = describe(buffer, count, type, peer, tag, comm, false);
    if (!request) return MPI_ERR_NO_MEM;
    return request->op.packed ? post(request, handle) : post_run(request, handle);
}

static int pml_irecv(void *buffer, MESSAGE, ompi_communicator_t *comm, ompi_request_t **handle) {
    void *base;
    size_t len;
    /* Asking about a device here would make every receive save its registers. */
    if (OPAL_UNLIKELY(adapter.threaded || has_devices() || !adapter.free_requests ||
                      !is_one_run(buffer, count, type, &base, &len)))
        return start_receive(buffer, count, type, peer, tag, comm, handle);
    return post_run(request_for(base, len, peer, tag, comm), handle);
}

APART int receive_and_wait(void *buffer, MESSAGE, ompi_communicator_t *comm,
                           ompi_status_public_t *status) {
    ompi_request_t *request;
    int error = pml_irecv(buffer, count, type, peer, tag, comm, &request);
    return error == OMPI_SUCCESS ? finish(request, status) : error;
}

static int pml_recv(void *buffer, MESSAGE, ompi_communicator_t *comm,
                    ompi_status_public_t *status) {
    void *base;
    size_t len;
    struct tl_result result;
    poll_others_if_due();
    if (OPAL_UNLIKELY(!is_one_run(buffer, count, type, &base, &len) ||
                      !tl_try_receive(adapter.rank, context_of(comm), peer, tag, base,
                                      len, status == MPI_STATUS_IGNORE ? NULL : &result)))
        return receive_and_wait(buffer, count, type, peer, tag, comm, status);
    if (status != MPI_STATUS_IGNORE) set_status(status, &result);
    return OMPI_SUCCESS;
}

static int make_persistent(struct request *request, ompi_request_t **handle) {
    OMPI_REQUEST_INIT(&request->super, true);
    request->super.req_status = ompi_status_empty;
    request->op.persistent = request->unusual = true;
    request->op.id = 0;
    request->holders = 1;
    bool refused = !request->buffered &&
                   (request->sends ? tl_send : tl_receive)(adapter.rank, &request->op);
    return hand_over(request, refused, handle);
}

/* osc/pt2pt frees a window without waiting for the acknowledgements that it has sent, and their
 * callbacks write to it. So such a send must end as it starts. Each answers a message of the peer's,
 * which bounds the copies. */
static bool is_acknowledgement(const struct request *request, ompi_communicator_t *comm) {
    enum { LONGEST = 64 };
    return serves_window(comm) && request->op.tag >= 0 && request->op.len <= LONGEST;
}

static int pml_isend_init(const void *buffer, MESSAGE, mca_pml_base_send_mode_t mode,
                          ompi_communicator_t *comm, ompi_request_t **handle) {
    struct request *request = describe(buffer, count, type, peer, tag, comm, true);
    if (!request) return MPI_ERR_NO_MEM;
    request->sends = true;
    request->buffered = mode == MCA_PML_BASE_SEND_BUFFERED;
    enum tl_mode standard = is_acknowledgement(request, comm) ? TL_COPIED : TL_STANDARD;
    request->op.mode = mode == MCA_PML_BASE_SEND_SYNCHRONOUS ? TL_SYNCHRONOUS : standard;
    return make_persistent(request, handle);
}

static int pml_irecv_init(void *buffer, MESSAGE, ompi_communicator_t *comm,
                          ompi_request_t **handle) {
    struct request *request = describe(buffer, count, type, peer, tag, comm, false);
    return request ? make_persistent(request, handle) : MPI_ERR_NO_MEM;
}

HOT struct request *ours(ompi_request_t *request) {
    return OPAL_LIKELY(request && request->req_start == start_requests) ? (void *)request : NULL;
}

/* Says whether any request has completed that did not leave at once. */
HOT bool start_operations(struct tl_starts *starts) {
    struct tl_op *sent = NULL, *ended = tl_start_all(adapter.rank, starts, &sent);
    starts->counts[0] = starts->counts[1] = 0;
    while (sent) {
        struct request *request = (void *)((char *)sent - offsetof(struct request, op));
        sent = sent->next;
        if (OPAL_UNLIKELY(adapter.threaded || request->super.req_complete_cb)) {
            request->op.result = (struct tl_result){.source = MPI_PROC_NULL, .code = TL_OK};
            request->op.next = ended;
            ended = &request->op;
        } else { /* Nobody can have seen it pending, so nobody needs telling. */
            request->super.req_complete = REQUEST_COMPLETED;
            request->super.req_status._cancelled = 0;
            request->holders--;
        }
    }
    complete_all(ended);
    return ended;
}

/* A start that fails completes its request with the error, since MPI_Startall drops it. */
int start_requests(size_t count, ompi_request_t **requests) {
    struct tl_starts starts;
    starts.counts[0] = starts.counts[1] = 0;
    int error = OMPI_SUCCESS;
    for (size_t i = 0; i < count; i++) {
        struct request *request = ours(requests[i]);
        if (!request) continue;
        request->super.req_state = OMPI_REQUEST_ACTIVE;
        request->super.req_complete = REQUEST_PENDING;
        request->super.req_status.MPI_ERROR = MPI_SUCCESS;
        request->spared = false;
        add_to(&request->holders, 1);
        if (OPAL_LIKELY(!request->buffered)) {
            size_t *gathered = &starts.counts[request->op.is_send];
            starts.ops[request->op.is_send][*gathered] = &request->op;
            if (OPAL_UNLIKELY(++*gathered == TL_STARTS)) start_operations(&starts);
            continue;
        }
        /* A buffered send is copied here, and must not overtake the sends before it. */
        start_operations(&starts);
        int copied = request->super.req_status.MPI_ERROR = send_copy(request);
        if (copied != OMPI_SUCCESS) error = copied;
        request_complete(request);
    }
    /* osc/pt2pt starts one request at a time. */
    if (start_operations(&starts) && OPAL_UNLIKELY(adapter.callbacks) && count == 1 &&
        ours(requests[0]))
        run_callback_of(ours(requests[0]));
    return error;
}

/* Gives the user a message that a probe has taken. */
APART int hand_over_message(uint64_t id, const struct tl_result *result, ompi_communicator_t *comm,
                            ompi_message_t **message) {
    ompi_message_t *handle = ompi_message_alloc();
    if (!handle) {
        tl_put_back(adapter.rank, id);
        return MPI_ERR_NO_MEM;
    }
    OBJ_RETAIN(comm);
    handle->comm = comm;
    handle->req_ptr = (void *)(uintptr_t)id;
    handle->peer = result->source;
    handle->count = result->len;
    *message = handle;
    return MPI_SUCCESS;
}

APART void await_message(struct tl_pattern pattern, uint64_t *claim, struct tl_result *result) {
    struct tl_wait wait;
    wait_begin(&wait);
    wait.probing = true;
    wait.pattern = pattern;
    while (!tl_probe(adapter.rank, pattern, claim, result, NULL)) wait_step(&wait, 0, NULL);
}

/* All four probes. With `message` it takes what it finds, and without `found` it blocks. */
APART int probe(int peer, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **message,
                ompi_status_public_t *status) {
    struct tl_pattern pattern = {peer, tag, context_of(comm)};
    uint64_t id, *claim = message ? &id : NULL;
    struct tl_result result;
    if (message) *message = MPI_MESSAGE_NULL;
    if (!found) {
        await_message(pattern, claim, &result);
    } else if (!claim || !(id = tl_try_claim(adapter.rank, pattern.context, peer, tag, &result))) {
        struct tl_op *ended = NULL;
        *found = tl_probe(adapter.rank, pattern, claim, &result, &ended);
        complete_all(ended);
        if (!*found) {
            poll_others_if_idle();
            return MPI_SUCCESS;
        }
    }
    int error = result.code == TL_OK ? MPI_SUCCESS : mpi_error(result.code);
    if (message && error == MPI_SUCCESS) error = hand_over_message(id, &result, comm, message);
    if (found) *found = error == MPI_SUCCESS;
    if (error == MPI_SUCCESS && status != MPI_STATUS_IGNORE) set_status(status, &result);
    poll_others_if_due();
    return error;
}

HOT int pml_improbe(int peer, int tag, ompi_communicator_t *comm, int *found,
                    ompi_message_t **message, ompi_status_public_t *status) {
    if (!tl_try_probe_in_vain(adapter.rank, context_of(comm), peer, tag))
        return probe(peer, tag, comm, found, message, status);
    *found = false;
    if (message) *message = MPI_MESSAGE_NULL;
    poll_others_if_idle();
    return MPI_SUCCESS;
}

static int pml_iprobe(int peer, int tag, ompi_communicator_t *comm, int *found,
                      ompi_status_public_t *status) {
    return pml_improbe(peer, tag, comm, found, NULL, status);
}

static int pml_probe(int peer, int tag, ompi_communicator_t *comm, ompi_status_public_t *status) {
    return probe(peer, tag, comm, NULL, NULL, status);
}

static int pml_mprobe(int peer, int tag, ompi_communicator_t *comm, ompi_message_t **message,
                      ompi_status_public_t *status) {
    return probe(peer, tag, comm, NULL, message, status);
}

static int pml_imrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                      ompi_request_t **handle) {
    ompi_communicator_t *comm = (*message)->comm;
    uint64_t id = (uintptr_t)(*message)->req_ptr;
    struct request *request =
        describe(buffer, count, type, (*message)->peer, MPI_ANY_TAG, comm, false);
    if (!request) return MPI_ERR_NO_MEM;
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    int error = hand_over(request, tl_receive_message(adapter.rank, &request->op, id), handle);
    if (error == OMPI_SUCCESS)
        OBJ_RELEASE(comm);
    else
        release_after_error(comm);
    return error;
}

static int pml_mrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                     ompi_status_public_t *status) {
    void *base;
    size_t len;
    struct tl_result result;
    if (is_one_run(buffer, count, type, &base, &len) &&
        tl_try_take_message(adapter.rank, (uintptr_t)(*message)->req_ptr, base, len, &result)) {
        OBJ_RELEASE((*message)->comm);
        ompi_message_return(*message);
        *message = MPI_MESSAGE_NULL;
        if (status != MPI_STATUS_IGNORE) set_status(status, &result);
        return OMPI_SUCCESS;
    }
    ompi_request_t *request;
    int error = pml_imrecv(buffer, count, type, message, &request);
    return error == OMPI_SUCCESS ? finish(request, status) : error;
}

void install_messaging(mca_pml_base_module_t *module) {
    module->pml_send = pml_send;
    module->pml_isend = pml_isend;
    module->pml_isend_init = pml_isend_init;
    module->pml_recv = pml_recv;
    module->pml_irecv = pml_irecv;
    module->pml_irecv_init = pml_irecv_init;
    module->pml_start = start_requests;
    module->pml_probe = pml_probe;
    module->pml_iprobe = pml_iprobe;
    module->pml_mprobe = pml_mprobe;
    module->pml_improbe = pml_improbe;
    module->pml_mrecv = pml_mrecv;
    module->pml_imrecv = pml_imrecv;
}
