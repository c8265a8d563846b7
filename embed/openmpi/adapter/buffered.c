/* Buffered sends. The user's request, the original, completes at once. A second request sends a
 * copy from the attached buffer, and the original's `paired` names it so that it can be cancelled.
 *
 * The copy's own `paired` is null while it travels, the original once that waits for the outcome of
 * a cancel, and the copy itself when it has ended. */
#include "adapter.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"

/* Each failure to find room in the attached buffer polls once, which may free some. */
enum { ATTEMPTS = 64 };

static void *copy_of(const struct tl_op *op) {
    void *bytes = NULL;
    for (int attempt = 0; !bytes && attempt < ATTEMPTS; attempt++)
        bytes = mca_pml_base_bsend_request_alloc_buf(op->len);
    if (bytes) tl_pack(adapter.rank, op, bytes);
    return bytes;
}

static void release_bytes(void *bytes) {
    if (bytes) mca_pml_base_bsend_request_free(bytes);
}

static int copy_has_ended(ompi_request_t *super) {
    struct request *copy = (struct request *)super;
    release_bytes(copy->op.base);
    struct request *original = __atomic_exchange_n(&copy->paired, copy, __ATOMIC_ACQ_REL);
    if (original) {
        original->op.result = copy->op.result;
        request_complete(original);
    }
    return 0;
}

void forget_copy(struct request *original) {
    if (original->paired) request_drop(original->paired);
    original->paired = NULL;
}

/* Sets the original's result, and leaves completing it to the caller. */
int send_copy(struct request *original) {
    struct tl_op *op = &original->op;
    op->result = (struct tl_result){0, MPI_PROC_NULL, MPI_ANY_TAG, TL_OK};
    forget_copy(original);
    void *bytes = op->len > 0 ? copy_of(op) : NULL;
    if (op->len > 0 && !bytes) return MPI_ERR_BUFFER;
    ompi_communicator_t *comm = original->super.req_mpi_object.comm;
    struct request *copy = request_for(bytes, op->len, op->peer, op->tag, comm);
    if (!copy) {
        release_bytes(bytes);
        return MPI_ERR_NO_MEM;
    }
    copy->unusual = true;
    copy->op.mode = TL_STANDARD;
    copy->super.req_complete_cb = copy_has_ended;
    if (tl_send(adapter.rank, &copy->op)) {
        int error = mpi_error(copy->op.result.code);
        release_bytes(bytes);
        request_discard(copy);
        return error;
    }
    original->paired = copy;
    return MPI_SUCCESS;
}

/* If the copy still travels, the original is pending again until that has ended one way or the
 * other. */
void cancel_copy(struct request *original) {
    ompi_request_t *super = &original->super;
    struct request *copy = original->paired, *travelling = NULL;
    if (!copy || super->req_state != OMPI_REQUEST_ACTIVE || !is_complete(super)) return;
    super->req_complete = REQUEST_PENDING;
    add_to(&original->holders, 1);
    if (__atomic_compare_exchange_n(&copy->paired, &travelling, original, false, __ATOMIC_ACQ_REL,
                                    __ATOMIC_ACQUIRE))
        complete_all(tl_cancel(adapter.rank, &copy->op));
    else
        request_complete(original);
}
