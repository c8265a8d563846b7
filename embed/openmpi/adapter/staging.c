/* Packed copies of a collective call's buffers that have gaps. The engine sees only runs of bytes,
 * so what a member does never depends on its own datatypes. */
#include "collective.h"

/* Packs a user's data into `bytes`, or unpacks it from there. */
static bool convert(struct data data, uint8_t *bytes, bool packs) {
    struct request whole = {0};
    struct tl_op *op = &whole.op;
    if (!is_one_run(data.buffer, data.count, data.type, &op->base, &op->len) &&
        !scatter_prepare(&whole, data.buffer, data.count, data.type, packs))
        return false;
    if (op->len && packs) tl_pack(adapter.rank, op, bytes);
    if (op->len && !packs) tl_unpack(adapter.rank, op, bytes);
    if (whole.type) scatter_release(&whole);
    return true;
}

static size_t aligned(size_t len) {
    return (len + 15) & ~(size_t)15;
}

/* The room holds `lists` bytes for the caller, and then the copies. It packs the input. */
static struct staging *allocate(struct tl_call *call, struct data input, size_t lists,
                                bool copies_output) {
    bool copies_input = !set_input(call, input);
    size_t input_room = copies_input ? aligned(call->input_len) : 0;
    size_t output_room = copies_output ? call->output_len : 0;
    struct staging *staging = malloc(sizeof *staging + aligned(lists) + input_room + output_room);
    if (!staging) return NULL;
    uint8_t *copies = staging->room + aligned(lists);
    if (copies_input) call->input = copies;
    if (copies_output) call->output = copies + input_room;
    staging->output = call->output;
    staging->parts = (struct data *)staging->room;
    staging->part_count = 0;
    if (!copies_input || convert(input, copies, true)) return staging;
    free(staging);
    return NULL;
}

static void add_part(struct staging *staging, struct data part) {
    if (staging->part_count == 0) OBJ_RETAIN(part.type);
    staging->parts[staging->part_count++] = part;
}

struct staging *stage(struct tl_call *call, struct data input, struct data output, bool discards) {
    bool has_gaps = !set_output(call, output);
    struct staging *staging = allocate(call, input, sizeof output, has_gaps || discards);
    if (staging && has_gaps && !discards) add_part(staging, output);
    return staging;
}

/* Blocks with no gaps stay where they are. The others are packed end to end, in rank order. */
struct staging *stage_blocks(struct tl_call *call, struct data input, struct data output,
                             const int *counts, const int *displacements, int members) {
    size_t size = output.type->super.size, total = 0, end = 0;
    ptrdiff_t first = PTRDIFF_MAX, last = PTRDIFF_MIN;
    for (int i = 0; i < members; i++) {
        ptrdiff_t start = displacements[i], stop = start + counts[i];
        if (start < stop && start < first) first = start;
        if (start < stop && stop > last) last = stop;
        total += (size_t)counts[i] * size;
    }
    bool has_gaps = !set_output(call, part_of(output, first, (size_t)(last - first)));
    /* MPI forbids blocks that overlap, but Open MPI takes them, and benchmarks rely on that. */
    has_gaps = has_gaps || call->output_len < total;
    if (has_gaps) call->output_len = total;
    size_t parts = has_gaps ? (size_t)members * sizeof output : 0;
    size_t lists = parts + (size_t)members * sizeof(struct tl_run);
    struct staging *staging = allocate(call, input, lists, has_gaps);
    if (!staging) return NULL;
    struct tl_run *blocks = (struct tl_run *)(staging->room + parts);
    for (int i = 0; i < members; i++) {
        size_t start = has_gaps || !counts[i] ? end : (size_t)(displacements[i] - first) * size;
        blocks[i] = (struct tl_run){start, (size_t)counts[i] * size};
        end = start + blocks[i].len;
        if (has_gaps) add_part(staging, part_of(output, displacements[i], (size_t)counts[i]));
    }
    call->blocks = blocks;
    call->block_count = (size_t)members;
    return staging;
}

enum tl_code unstage(struct staging *staging, enum tl_code code) {
    uint8_t *bytes = (uint8_t *)staging->output;
    for (size_t i = 0; i < staging->part_count && code == TL_OK; i++) {
        if (!convert(staging->parts[i], bytes, false)) code = TL_NO_MEMORY;
        bytes += length_of(staging->parts[i]);
    }
    if (staging->part_count) OBJ_RELEASE(staging->parts[0].type);
    free(staging);
    return code;
}
