/* What the files of the coll component share. */
#ifndef TAGLANE_COLLECTIVE_H
#define TAGLANE_COLLECTIVE_H

#include "adapter.h"

#include "ompi/mca/coll/coll.h"
#include "ompi/op/op.h"

#pragma GCC visibility push(hidden)

/* The calls that the component offers. Each has a nonblocking form too. */
#define EACH_COLLECTIVE(X)                                                                         \
    X(barrier) X(bcast) X(reduce) X(allreduce) X(scan) X(exscan)                                   \
    X(gather) X(scatter) X(allgather) X(allgatherv) X(alltoall)

/* The component's part in one communicator. The engine keeps all the state of its calls. */
typedef struct {
    mca_coll_base_module_t super;
    /* They are the least that there are, until a call is longer and needs the exact ones. */
    struct tl_cutoffs cutoffs;
    bool has_exact_cutoffs;
    /* What Open MPI would have called, for the calls that are left to it. */
    struct {
#define FUNCTIONS(name)                                                                            \
    mca_coll_base_module_##name##_fn_t name;                                                       \
    mca_coll_base_module_i##name##_fn_t i##name;                                                   \
    mca_coll_base_module_t *name##_module, *i##name##_module;
        EACH_COLLECTIVE(FUNCTIONS)
#undef FUNCTIONS
    } below;
} collective_module_t;

/* A user's buffer. */
struct data {
    const void *buffer;
    size_t count;
    ompi_datatype_t *type;
};

/* One of Open MPI's own operations, for a type or operation that the engine lacks. */
struct combiner {
    struct tl_combiner super;
    ompi_op_t *op;
    ompi_datatype_t *type;
};

/* What a call needs until it has ended, if its buffers have gaps or its operation is Open MPI's. */
struct staging {
    struct combiner combiner;
    /* The packed output, and the parts of the user's buffer that it fills, which have one type. */
    const uint8_t *output;
    struct data *parts;
    size_t part_count;
    _Alignas(16) uint8_t room[];
};

/* collectives.c */
void install_collectives(mca_coll_base_module_t *);

/* reductions.c. The first is false if the engine has no such operation built in. */
bool choose_built_in(struct tl_call *, const ompi_op_t *, const ompi_datatype_t *);
bool is_predefined_reduction(ompi_op_t *, ompi_datatype_t *);
struct combiner combiner_for(ompi_op_t *, ompi_datatype_t *);

/* staging.c. Each describes a call's buffers to the engine, and gives null if memory ran out. With
 * `discards`, the output is only room for the engine to write in. */
struct staging *stage(struct tl_call *, struct data input, struct data output, bool discards);
struct staging *stage_blocks(struct tl_call *, struct data input, struct data output,
                             const int *counts, const int *displacements, int members);

HOT size_t length_of(struct data data) {
    return data.count * data.type->super.size;
}

/* The `count` elements that start `first` elements into a buffer. */
HOT struct data part_of(struct data data, ptrdiff_t first, size_t count) {
    ptrdiff_t extent = data.type->super.ub - data.type->super.lb;
    /* In integers, because the buffer may be MPI_BOTTOM. */
    const void *start = (const void *)((uintptr_t)data.buffer + (uintptr_t)(first * extent));
    return (struct data){start, count, data.type};
}

/* Each sets one buffer of a call, and says whether it is one run. */
HOT bool set_input(struct tl_call *call, struct data data) {
    return is_one_run(data.buffer, data.count, data.type, &call->input, &call->input_len);
}

HOT bool set_output(struct tl_call *call, struct data data) {
    return is_one_run(data.buffer, data.count, data.type, &call->output, &call->output_len);
}

#pragma GCC visibility pop

#endif
