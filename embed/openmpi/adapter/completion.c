/* MPI_Wait, MPI_Test and their kin, for the requests of every component. Open MPI's own versions
 * spin on opal_progress; these drive the engine directly, and so can sleep.
 *
 * As Open MPI expects, a request that failed is left in place for its error handler to find. */
#include "adapter.h"

#include "ompi/request/grequest.h"

/* Weak, because some builds of Open MPI hide it. */
extern bool ompi_comm_request_progress_active __attribute__((weak));

/* Several MPI_Comm_idup on one communicator start their inner collectives in an order that depends
 * on timing, and deadlock if two ranks differ. A sleeper that is woken by the first message of a
 * burst takes the sender's core before the rest is sent, which makes that all but certain. */
static bool creating_communicators(void) {
    return &ompi_comm_request_progress_active && ompi_comm_request_progress_active;
}

/* opal_progress follows one call in this many. Fewer would add more than a few percent to each. */
enum { POLLS_PER_OTHERS = 128 };

static bool others_need_polling(void) {
    return windows_need_polling() || creating_communicators();
}

void poll_others(void) {
    adapter.others_have_work = false;
    opal_progress();
    adapter.polls_until_others = others_need_polling() ? 0 : POLLS_PER_OTHERS;
}

/* The null request is inactive too. */
HOT bool is_inactive(const ompi_request_t *request) {
    return request->req_state == OMPI_REQUEST_INACTIVE;
}

HOT bool is_pending(ompi_request_t *request) {
    return !is_complete(request) && !is_inactive(request);
}

/* Whether one of these waits for another component, and so moves only in that component's turn. */
HOT bool any_is_foreign(size_t count, ompi_request_t **requests) {
    for (size_t i = 0; i < count; i++)
        if (requests[i]->req_free != request_free && is_pending(requests[i])) return true;
    return false;
}

/* The progress of a test. */
HOT void poll_for(size_t count, ompi_request_t **requests) {
    if (any_is_foreign(count, requests))
        poll_others();
    else if (poll_once())
        poll_others_if_due();
    else
        poll_others_if_idle();
}

/* A callback runs before its request counts as complete, and a thread that woke in between would
 * sleep again. So this one completes the request itself, which a result of 1 tells Open MPI. */
static int complete_and_wake(ompi_request_t *request) {
    ompi_request_complete(request, true);
    if (adapter.rank) tl_wake(adapter.rank);
    return 1;
}

/* Has whichever thread completes one of these requests, of any component, wake this one. If that
 * thread has already looked for a callback, the sleep ends by its time limit. */
static void ask_for_wake_up(size_t count, ompi_request_t **requests) {
    for (size_t i = 0; i < count; i++) {
        ompi_request_complete_fn_t none = NULL;
        if (is_pending(requests[i]))
            __atomic_compare_exchange_n(&requests[i]->req_complete_cb, &none, complete_and_wake,
                                        false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    }
}

void let_others_progress(struct tl_wait *wait, size_t count, ompi_request_t **awaited) {
    if (wait->started && wait->about_to_sleep) ask_for_wake_up(count, awaited);
    if (count == 1) fail_if_stranded(*awaited);
    wait->quiet = adapter.others_have_work = false;
    wait->alert = others_need_polling();
    wait->brief = any_is_foreign(count, awaited);
    /* On a crowded host Open MPI would yield too, where the engine may have chosen to stay. */
    bool held_back = opal_progress_yield_when_idle && !adapter.threaded && !wait->alert;
    if (held_back) opal_progress_yield_when_idle = false;
    opal_progress();
    if (held_back) opal_progress_yield_when_idle = true;
}

static int retire_slowly(ompi_request_t **handle, ompi_status_public_t *status, bool one_of_many) {
    ompi_request_t *request = *handle;
    if (is_inactive(request)) {
        if (status) *status = ompi_status_empty;
        return MPI_SUCCESS;
    }
    if (request->req_type == OMPI_REQUEST_GEN)
        ompi_grequest_invoke_query(request, &request->req_status);
    if (status) OMPI_COPY_STATUS(status, request->req_status, one_of_many);
    int error = request->req_status.MPI_ERROR;
    if (request->req_persistent) {
        request->req_state = OMPI_REQUEST_INACTIVE;
        if (FREES_FAILED_PERSISTENT_REQUESTS && error != MPI_SUCCESS &&
            request->req_free == request_free)
            ((struct request *)request)->spared = true;
    } else if (error == MPI_SUCCESS) {
        error = ompi_request_free(handle);
        if (error != MPI_SUCCESS && status && one_of_many) status->MPI_ERROR = error;
    }
    return error;
}

/* Reports on a request that is not pending, and frees it or makes it inactive. */
HOT int retire(ompi_request_t **handle, ompi_status_public_t *status, bool one_of_many) {
    ompi_request_t *request = *handle;
    bool ours = request->req_free == request_free;
    if (OPAL_UNLIKELY(!(ours || request == &ompi_request_empty) || is_inactive(request) ||
                      request->req_status.MPI_ERROR != MPI_SUCCESS))
        return retire_slowly(handle, status, one_of_many);
    if (status) OMPI_COPY_STATUS(status, request->req_status, one_of_many);
    if (request->req_persistent) {
        request->req_state = OMPI_REQUEST_INACTIVE;
    } else {
        *handle = MPI_REQUEST_NULL;
        if (ours) request_drop((struct request *)request);
    }
    return MPI_SUCCESS;
}

static int wait_one(ompi_request_t **handle, ompi_status_public_t *status) {
    struct tl_wait wait;
    wait_begin(&wait);
    /* Another component's request moves only in that component's turn, so that comes first. */
    wait.quiet = (*handle)->req_free != request_free;
    if (!wait.quiet && is_pending(*handle)) try_await(*handle);
    while (is_pending(*handle)) wait_step(&wait, 1, handle);
    return retire(handle, status, false);
}

static int test_one(ompi_request_t **handle, int *done, ompi_status_public_t *status) {
    if (is_pending(*handle)) poll_for(1, handle);
    *done = !is_pending(*handle);
    return *done ? retire(handle, status, false) : MPI_SUCCESS;
}

static bool any_has_failed(size_t count, ompi_request_t **requests) {
    for (size_t i = 0; i < count; i++) {
        if (!is_complete(requests[i]) || is_inactive(requests[i])) continue;
        int error = requests[i]->req_status.MPI_ERROR;
        if (error != MPI_SUCCESS && error != MPI_ERR_TRUNCATE) return true;
    }
    return false;
}

/* The common case of MPI_Waitall: retires the requests from `first` on that are ours and have
 * succeeded. Gives the index of the first other one. */
HOT size_t retire_plain(size_t first, size_t count, ompi_request_t **requests) {
    size_t i = first;
    while (i < count) {
        ompi_request_t *request = requests[i];
        if (request == &ompi_request_empty) {
            requests[i++] = MPI_REQUEST_NULL;
        } else if (!has_succeeded(request)) {
            break;
        } else if (request->req_persistent) {
            requests[i++]->req_state = OMPI_REQUEST_INACTIVE;
        } else {
            size_t next = requests_free_plain(i, count, requests);
            if (next == i) break;
            i = next;
        }
    }
    return i;
}

/* It returns early only if a peer has failed, when the other requests may never complete. */
static int wait_all(size_t count, ompi_request_t **requests, ompi_status_public_t *statuses) {
    struct tl_wait wait;
    wait_begin(&wait);
    int32_t failures = 0;
    int result = MPI_SUCCESS;
    bool given_up = false;
    for (size_t i = 0; i < count; i++) {
        if (!statuses && (i = retire_plain(i, count, requests)) == count) break;
        ompi_status_public_t *status = statuses ? &statuses[i] : NULL;
        bool pending;
        while ((pending = is_pending(requests[i])) && !given_up) {
            if (OPAL_UNLIKELY(failures != adapter.failures)) {
                failures = adapter.failures;
                given_up = any_has_failed(count, requests);
            } else {
                wait_step(&wait, 1, &requests[i]);
            }
        }
        if (OPAL_UNLIKELY(pending)) {
            if (status) status->MPI_ERROR = MPI_ERR_PENDING;
        } else if (OPAL_UNLIKELY(retire(&requests[i], status, true) != MPI_SUCCESS)) {
            result = MPI_ERR_IN_STATUS;
            given_up = given_up || requests[i]->req_status.MPI_ERROR != MPI_ERR_TRUNCATE;
        }
    }
    return result;
}

static bool any_is_pending(size_t count, ompi_request_t **requests) {
    for (size_t i = 0; i < count; i++)
        if (is_pending(requests[i])) return true;
    return false;
}

static int test_all(size_t count, ompi_request_t **requests, int *done,
                    ompi_status_public_t *statuses) {
    if (any_is_pending(count, requests)) poll_for(count, requests);
    *done = !any_is_pending(count, requests);
    /* After a failure the others may never complete, and wait_all reports it without waiting. */
    bool report = *done || (adapter.failures && any_has_failed(count, requests));
    return report ? wait_all(count, requests, statuses) : MPI_SUCCESS;
}

enum { NONE_COMPLETE = -1, NONE_ACTIVE = -2 };

static int first_complete(size_t count, ompi_request_t **requests) {
    int found = NONE_ACTIVE;
    for (size_t i = 0; i < count; i++) {
        if (is_inactive(requests[i])) continue;
        if (is_complete(requests[i])) return (int)i;
        found = NONE_COMPLETE;
    }
    return found;
}

static int poll_for_one(size_t count, ompi_request_t **requests) {
    int found = first_complete(count, requests);
    if (found != NONE_COMPLETE) return found;
    poll_for(count, requests);
    return first_complete(count, requests);
}

static int block_for_one(size_t count, ompi_request_t **requests) {
    struct tl_wait wait;
    wait_begin(&wait);
    int found;
    while ((found = first_complete(count, requests)) == NONE_COMPLETE)
        wait_step(&wait, count, requests);
    return found;
}

static int retire_any(int found, ompi_request_t **requests, int *index,
                      ompi_status_public_t *status) {
    *index = found < 0 ? MPI_UNDEFINED : found;
    if (found == NONE_ACTIVE && status) *status = ompi_status_empty;
    return found < 0 ? MPI_SUCCESS : retire(&requests[found], status, false);
}

static int wait_any(size_t count, ompi_request_t **requests, int *index,
                    ompi_status_public_t *status) {
    return retire_any(block_for_one(count, requests), requests, index, status);
}

static int test_any(size_t count, ompi_request_t **requests, int *index, int *done,
                    ompi_status_public_t *status) {
    int found = poll_for_one(count, requests);
    *done = found != NONE_COMPLETE;
    return retire_any(found, requests, index, status);
}

static int retire_some(int first, size_t count, ompi_request_t **requests, int *retired,
                       int *indices, ompi_status_public_t *statuses) {
    int result = MPI_SUCCESS;
    *retired = first == NONE_ACTIVE ? MPI_UNDEFINED : 0;
    for (size_t i = first < 0 ? count : (size_t)first; i < count; i++) {
        if (is_inactive(requests[i]) || !is_complete(requests[i])) continue;
        if (retire(&requests[i], statuses ? &statuses[*retired] : NULL, true) != MPI_SUCCESS)
            result = MPI_ERR_IN_STATUS;
        indices[(*retired)++] = (int)i;
    }
    return result;
}

/* A call that reports several requests polls although one is complete. An earlier call may have ended
 * others in the engine, as a send to this rank itself ends its receive. */
static void collect_beside_complete(size_t count, ompi_request_t **requests) {
    if (first_complete(count, requests) >= 0 && any_is_pending(count, requests)) poll_once();
}

static int wait_some(size_t count, ompi_request_t **requests, int *retired, int *indices,
                     ompi_status_public_t *statuses) {
    collect_beside_complete(count, requests);
    return retire_some(block_for_one(count, requests), count, requests, retired, indices, statuses);
}

static int test_some(size_t count, ompi_request_t **requests, int *retired, int *indices,
                     ompi_status_public_t *statuses) {
    collect_beside_complete(count, requests);
    return retire_some(poll_for_one(count, requests), count, requests, retired, indices, statuses);
}

const ompi_request_fns_t completion_functions = {
    .req_wait = wait_one,
    .req_wait_any = wait_any,
    .req_wait_all = wait_all,
    .req_wait_some = wait_some,
    .req_test = test_one,
    .req_test_any = test_any,
    .req_test_all = test_all,
    .req_test_some = test_some,
};
