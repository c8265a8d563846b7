/* MPI's collective calls as the engine's, and the choice to leave one to the component below.
 *
 * Every member must make that choice alike. So it goes by the call, the operation, the size and
 * hosts of the communicator and lengths in bytes, and never by a member's own counts or types. */
#include "collective.h"

#include <dlfcn.h>

/* No error has this code. */
enum { DECLINED = INT_MIN };

/* How a call was made. A blocking one has no handle. */
struct form {
    collective_module_t *module;
    ompi_communicator_t *comm;
    ompi_request_t **handle;
    void *caller;
};

#define NOTHING ((struct data){NULL, 0, MPI_BYTE})

/* Whether code at this address belongs to one of MPI's own entry points, such as MPI_Ibcast. */
APART bool is_in_mpi_function(void *address) {
    /* Looking an address up takes microseconds. Each entry is one, doubled, plus its answer. */
    static uintptr_t known[16];
    uintptr_t key = (uintptr_t)address << 1, *entry = known, seen;
    for (; (seen = __atomic_load_n(entry, __ATOMIC_RELAXED)) && entry < known + 15; entry++)
        if ((seen & ~(uintptr_t)1) == key) return seen & 1;
    Dl_info found;
    bool answer = dladdr(address, &found) && found.dli_sname && strstr(found.dli_sname, "MPI_I");
    __atomic_store_n(entry, key | answer, __ATOMIC_RELAXED);
    return answer;
}

/* Open MPI agrees on a new communicator's context by nonblocking reductions and broadcasts of one
 * int. In MPI_Comm_idup it starts them from its progress function, so each member puts them in
 * another place among the program's calls, and the engine would pair them with the wrong ones. */
HOT bool may_be_out_of_order(struct form form, size_t len) {
    return form.handle && len == sizeof(int) && !is_in_mpi_function(form.caller);
}

/* Whether a call must not run here, and `leave` says why. `cutoff` is one of the module's. */
HOT bool is_past(struct form form, const size_t *cutoff, size_t len) {
    collective_module_t *module = form.module;
    if (OPAL_UNLIKELY(len > *cutoff && !module->has_exact_cutoffs))
        module->has_exact_cutoffs = tl_cutoffs(adapter.rank, context_of(form.comm), &module->cutoffs);
    return len > *cutoff;
}

/* A member that could not learn the cutoffs fails, since it might choose otherwise than the rest. */
HOT int leave(struct form form) {
    return form.module->has_exact_cutoffs ? DECLINED : MPI_ERR_OTHER;
}

HOT bool is_too_long(struct form form, size_t len) {
    return is_past(form, &form.module->cutoffs.common, len);
}

/* A member whose count is zero may not get this far, so a call with no bytes does nothing. */
static int do_nothing(struct form form) {
    if (form.handle) *form.handle = &ompi_request_empty;
    return OMPI_SUCCESS;
}

APART int start(struct tl_call *call, struct staging *staging, ompi_communicator_t *comm,
                ompi_request_t **handle) {
    /* The tag of Open MPI's own nonblocking calls takes a request to request_complete_slowly. */
    int tag = staging ? MCA_COLL_BASE_TAG_NONBLOCKING_BASE : 0;
    struct request *request = request_for(NULL, 0, MPI_PROC_NULL, tag, comm);
    if (OPAL_UNLIKELY(!request)) {
        if (staging) unstage(staging, TL_NO_MEMORY);
        return MPI_ERR_NO_MEM;
    }
    request->staging = staging;
    call->blocking = !handle;
    if (tl_collective(adapter.rank, &request->op, call)) request_complete(request);
    if (!handle) return finish(&request->super, MPI_STATUS_IGNORE);
    *handle = &request->super;
    return OMPI_SUCCESS;
}

/* Carries out or starts a call whose buffers are set. */
HOT int run(struct tl_call *call, struct staging *staging, struct form form) {
    struct tl_result result;
    if (!form.handle) poll_others_if_due();
    if (form.handle ||
        !tl_try_collective(adapter.rank, context_of(form.comm), call, &result))
        return start(call, staging, form.comm, form.handle);
    if (OPAL_UNLIKELY(staging)) result.code = unstage(staging, result.code);
    return OPAL_LIKELY(result.code == TL_OK) ? OMPI_SUCCESS : mpi_error(result.code);
}

HOT int run_staged(struct tl_call *call, struct staging *staging, struct form form) {
    return staging ? run(call, staging, form) : MPI_ERR_NO_MEM;
}

HOT int move(struct tl_call *call, struct data input, struct data output, struct form form) {
    if (OPAL_LIKELY(set_input(call, input) && set_output(call, output)))
        return run(call, NULL, form);
    return run_staged(call, stage(call, input, output, false), form);
}

HOT int offer_barrier(struct form form) {
    return run(&(struct tl_call){.kind = TL_BARRIER}, NULL, form);
}

HOT int offer_bcast(void *buffer, int count, ompi_datatype_t *type, int root, struct form form) {
    struct tl_call call = {.kind = TL_BROADCAST, .root = (uint32_t)root};
    struct data data = {buffer, (size_t)count, type};
    if (length_of(data) == 0) return do_nothing(form);
    if (may_be_out_of_order(form, length_of(data))) return DECLINED;
    if (is_too_long(form, length_of(data))) return leave(form);
    bool is_root = root == ompi_comm_rank(form.comm);
    return move(&call, is_root ? data : NOTHING, is_root ? NOTHING : data, form);
}

#define REDUCTION const void *from, void *to, int count, ompi_datatype_t *type, ompi_op_t *op

/* A user's function may call MPI or take the program's own locks. The engine would run it while
 * holding its lock, in any thread, so such reductions are left to Open MPI. */
HOT int offer_reduction(enum tl_kind kind, REDUCTION, int root, struct form form) {
    struct tl_call call = {.kind = kind, .root = (uint32_t)root};
    struct data input = {from == MPI_IN_PLACE ? to : from, (size_t)count, type};
    struct data output = {to, (size_t)count, type};
    int rank = ompi_comm_rank(form.comm);
    if (length_of(input) == 0) return do_nothing(form);
    if (!is_predefined_reduction(op, type) || may_be_out_of_order(form, length_of(input)))
        return DECLINED;
    if (is_too_long(form, length_of(input))) return leave(form);
    if (kind == TL_REDUCE && rank != root) output = NOTHING;
    if (OPAL_LIKELY(choose_built_in(&call, op, type))) return move(&call, input, output, form);
    struct staging *staging = stage(&call, input, output, kind == TL_EXCLUSIVE_SCAN && rank == 0);
    if (!staging) return MPI_ERR_NO_MEM;
    staging->combiner = combiner_for(op, type);
    call.combiner = &staging->combiner.super;
    return run(&call, staging, form);
}

#define offer_reduce(...) offer_reduction(TL_REDUCE, __VA_ARGS__)
#define offer_allreduce(from, to, count, type, op, form)                                           \
    offer_reduction(TL_ALLREDUCE, from, to, count, type, op, 0, form)
#define offer_scan(from, to, count, type, op, form)                                                \
    offer_reduction(TL_SCAN, from, to, count, type, op, 0, form)
#define offer_exscan(from, to, count, type, op, form)                                              \
    offer_reduction(TL_EXCLUSIVE_SCAN, from, to, count, type, op, 0, form)

#define SENT const void *from, int sent, ompi_datatype_t *sent_type
#define BLOCKS SENT, void *to, int count, ompi_datatype_t *type

/* Given the first of some equal blocks: that of this member, and all of them. */
HOT struct data own_block(struct data first, struct form form) {
    return part_of(first, (ptrdiff_t)first.count * ompi_comm_rank(form.comm), first.count);
}

HOT struct data all_blocks(struct data first, struct form form) {
    return part_of(first, 0, first.count * (size_t)ompi_comm_size(form.comm));
}

HOT int offer_gather(BLOCKS, int root, struct form form) {
    struct tl_call call = {.kind = TL_GATHER, .root = (uint32_t)root};
    struct data own = {from, (size_t)sent, sent_type}, first = {to, (size_t)count, type};
    if (from == MPI_IN_PLACE) own = own_block(first, form);
    if (length_of(own) == 0) return do_nothing(form);
    if (is_past(form, &form.module->cutoffs.rooted_block, length_of(own))) return leave(form);
    bool is_root = root == ompi_comm_rank(form.comm);
    return move(&call, own, is_root ? all_blocks(first, form) : NOTHING, form);
}

HOT int offer_scatter(BLOCKS, int root, struct form form) {
    struct tl_call call = {.kind = TL_SCATTER, .root = (uint32_t)root};
    struct data first = {from, (size_t)sent, sent_type}, own = {to, (size_t)count, type};
    if (to == MPI_IN_PLACE) own = own_block(first, form);
    if (length_of(own) == 0) return do_nothing(form);
    if (is_past(form, &form.module->cutoffs.rooted_block, length_of(own))) return leave(form);
    struct data all = root == ompi_comm_rank(form.comm) ? all_blocks(first, form) : NOTHING;
    /* The root's own block is then part of its input, which may be read-only. */
    if (to == MPI_IN_PLACE) return run_staged(&call, stage(&call, all, own, true), form);
    return move(&call, all, own, form);
}

HOT int offer_allgather(BLOCKS, struct form form) {
    struct data own = {from, (size_t)sent, sent_type}, first = {to, (size_t)count, type};
    if (from == MPI_IN_PLACE) own = own_block(first, form);
    if (length_of(own) == 0) return do_nothing(form);
    if (is_too_long(form, length_of(own) * (size_t)ompi_comm_size(form.comm))) return leave(form);
    return move(&(struct tl_call){.kind = TL_ALLGATHER}, own, all_blocks(first, form), form);
}

#define LISTED_BLOCKS SENT, void *to, const int *counts, const int *starts, ompi_datatype_t *type

HOT int offer_allgatherv(LISTED_BLOCKS, struct form form) {
    struct tl_call call = {.kind = TL_ALLGATHERV};
    struct data own = {from, (size_t)sent, sent_type}, all = {to, 0, type};
    int rank = ompi_comm_rank(form.comm), members = ompi_comm_size(form.comm);
    for (int i = 0; i < members; i++) all.count += (size_t)counts[i];
    if (length_of(all) == 0) return do_nothing(form);
    if (is_too_long(form, length_of(all))) return leave(form);
    if (from == MPI_IN_PLACE) own = part_of(all, starts[rank], (size_t)counts[rank]);
    return run_staged(&call, stage_blocks(&call, own, all, counts, starts, members), form);
}

HOT int offer_alltoall(BLOCKS, struct form form) {
    struct data output = all_blocks((struct data){to, (size_t)count, type}, form), input = output;
    if (from != MPI_IN_PLACE)
        input = all_blocks((struct data){from, (size_t)sent, sent_type}, form);
    if (length_of(output) == 0) return do_nothing(form);
    if (is_past(form, &form.module->cutoffs.alltoall, length_of(output))) return leave(form);
    return move(&(struct tl_call){.kind = TL_ALLTOALL}, input, output, form);
}

/* Defines both forms of a call. The lists are in brackets, and end with a comma unless empty. */
#define LIST(...) __VA_ARGS__
#define APPLY(function, ...) function(__VA_ARGS__)
#define BELOW(name) form.module->below.name
#define DEFINE(name, parameters, arguments)                                                        \
    static int name(LIST parameters ompi_communicator_t *comm, mca_coll_base_module_t *module) {   \
        struct form form = {(collective_module_t *)module, comm, NULL, NULL};                      \
        int error = APPLY(offer_##name, LIST arguments form);                                      \
        return error != DECLINED ? error : BELOW(name)(LIST arguments comm, BELOW(name##_module)); \
    }                                                                                              \
    static int i##name(LIST parameters ompi_communicator_t *comm, ompi_request_t **handle,         \
                       mca_coll_base_module_t *module) {                                           \
        struct form form = {(collective_module_t *)module, comm, handle,                           \
                            __builtin_return_address(0)};                                          \
        int error = APPLY(offer_##name, LIST arguments form);                                      \
        if (error != DECLINED) return error;                                                       \
        return BELOW(i##name)(LIST arguments comm, handle, BELOW(i##name##_module));               \
    }

DEFINE(barrier, (), ())
DEFINE(bcast, (void *data, int count, ompi_datatype_t *type, int root, ),
       (data, count, type, root, ))
DEFINE(reduce, (REDUCTION, int root, ), (from, to, count, type, op, root, ))
DEFINE(allreduce, (REDUCTION, ), (from, to, count, type, op, ))
DEFINE(scan, (REDUCTION, ), (from, to, count, type, op, ))
DEFINE(exscan, (REDUCTION, ), (from, to, count, type, op, ))
DEFINE(gather, (BLOCKS, int root, ), (from, sent, sent_type, to, count, type, root, ))
DEFINE(scatter, (BLOCKS, int root, ), (from, sent, sent_type, to, count, type, root, ))
DEFINE(allgather, (BLOCKS, ), (from, sent, sent_type, to, count, type, ))
DEFINE(allgatherv, (LISTED_BLOCKS, ), (from, sent, sent_type, to, counts, starts, type, ))
DEFINE(alltoall, (BLOCKS, ), (from, sent, sent_type, to, count, type, ))

void install_collectives(mca_coll_base_module_t *module) {
#define INSTALL(name) module->coll_##name = name, module->coll_i##name = i##name;
    EACH_COLLECTIVE(INSTALL)
}
