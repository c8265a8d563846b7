/* The Rust half of the component (../src/exports.rs). Ranks and tags are MPI's own. */
#ifndef TAGLANE_CORE_H
#define TAGLANE_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

struct tl_rank;
struct tl_layout;

/* A process of any job. */
struct tl_identity {
    uint32_t job, rank;
};

/* Called with the engine held, so none of these may call opal_progress or a tl_ function. */
struct tl_host {
    bool (*publish)(const uint8_t *address, size_t len);
    uint8_t *(*look_up)(uint32_t rank, size_t *len);
    /* The same for other jobs. A later address has networks that the first one lacks. */
    bool (*publish_later)(const uint8_t *address, size_t len);
    uint8_t *(*look_up_guest)(struct tl_identity, bool later, size_t *len);
    void (*pack)(void *scatter, size_t offset, uint8_t *to, size_t len);
    void (*unpack)(void *scatter, size_t offset, const uint8_t *from, size_t len);
    void (*abort)(void);
    uint32_t job;
    bool is_spawned;
    bool launcher_ends_job; /* when a rank dies */
    bool polls_in_launcher_waits;
};

enum tl_code {
    TL_OK,
    TL_CANCELLED,
    TL_TRUNCATED,
    TL_STRANDED, /* a user's receive, whose possible senders have all finalized */
    TL_TAG,
    TL_RANK,
    TL_NO_MEMORY,
    TL_OTHER,
};

enum tl_mode {
    TL_STANDARD,
    TL_BLOCKING, /* standard, and a peer that is still connecting gets a moment to answer */
    TL_SYNCHRONOUS,
    TL_COPIED, /* ends at once; the engine keeps what cannot leave yet */
};

struct tl_result {
    size_t len; /* of the whole message, even if it was truncated */
    int32_t source, tag;
    uint32_t code;
};

/* The caller fills in the fields up to `persistent`. A started operation belongs to the engine
 * until a call hands it back, in a list linked by `next`, with its result set. */
struct tl_op {
    void *base; /* the first byte, or if `packed` with no layout the argument of pack and unpack */
    size_t len;
    int32_t peer, tag;
    uint16_t context;
    bool packed;
    uint8_t mode; /* of a send */
    bool persistent;
    bool is_send;
    uint64_t id;
    struct tl_op *next;
    struct tl_result result;
    const struct tl_layout *layout; /* the caller sets it, or null, if `packed` */
};
_Static_assert(sizeof(struct tl_op) == 80, "see Operation in operation.rs");

/* Persistent operations to start: the receives, and then the sends. */
enum { TL_STARTS = 64 };
struct tl_starts {
    size_t counts[2];
    struct tl_op *ops[2][TL_STARTS];
};

struct tl_pattern {
    int32_t from, tag;
    uint16_t context;
};

struct tl_wait {
    bool started; /* false before the first turn */
    bool alert;   /* in: keep the turn short, and do not sleep */
    bool brief;   /* in: keep the turn short */
    bool quiet;   /* out: the other components should have a turn */
    bool probing; /* in: the call waits for a message that fits `pattern` */
    bool about_to_sleep; /* out: in the next turn, so other threads must call tl_wake */
    uint8_t turns;
    struct tl_pattern pattern;
    uint64_t private[21];
};

/* Null after printing why not. */
struct tl_rank *tl_open(const struct tl_host *, uint32_t rank, uint32_t size, bool networks,
                        bool threaded);
/* For a rank that was opened with no networks, once all have published. If some rank cannot share
 * memory with it, it opens them and publishes again. False if that failed. */
bool tl_open_networks_if_needed(struct tl_rank *);
/* Adds NAME=value, which it keeps, unless the name is set. Open MPI's event thread calls getenv
 * during MPI_Init, and setenv could free the list that it is reading. */
void tl_add_to_environment(const char *entry);
/* Delivers what it can. Operations that are left are never handed back. */
void tl_close(struct tl_rank *);

/* Has every later call take the lock. No other thread may be in one. */
bool tl_admit_threads(struct tl_rank *);

/* Null `members` stand for the first `size` ranks of the job. */
bool tl_open_context(struct tl_rank *, uint16_t context, uint32_t own_rank,
                     const struct tl_identity *members, uint32_t size);
void tl_close_context(struct tl_rank *, uint16_t context);

struct tl_run {
    size_t start, len;
};
struct tl_repeat {
    size_t count, stride;
};
/* The layout of runs that are repeated, innermost first. All but the last repeat make one element,
 * which must have `size` bytes. Null if it has not, or if several runs are repeated twice over. */
struct tl_layout *tl_layout_new(const struct tl_run *, size_t runs, const struct tl_repeat *,
                                size_t repeats, size_t size);
void tl_layout_free(struct tl_layout *);
/* Copies all the bytes of a send that has not started. */
void tl_pack(struct tl_rank *, const struct tl_op *, void *to);
/* Fills the buffer of a receive that has not started. */
void tl_unpack(struct tl_rank *, const struct tl_op *, const void *from);

/* The fast paths, for one run of bytes. False means that nothing was done. tl_try_send takes no
 * lock, and so must not be called under MPI_THREAD_MULTIPLE. */
bool tl_try_send_locked(struct tl_rank *, uint16_t context, int32_t to, int32_t tag,
                        const void *base, size_t len);
bool tl_try_send(struct tl_rank *, uint16_t context, int32_t to, int32_t tag, const void *base,
                 size_t len);
/* The result may be null. */
bool tl_try_receive(struct tl_rank *, uint16_t context, int32_t from, int32_t tag, void *base,
                    size_t len, struct tl_result *);
/* Starts a new receive, which is then handed back like any other. */
bool tl_try_post(struct tl_rank *, struct tl_op *);
/* Ends a new receive with a message that has been kept, and sets its result. */
bool tl_try_take(struct tl_rank *, struct tl_op *);
/* Polls and probes, if it is plain that neither finds anything. */
bool tl_try_probe_in_vain(struct tl_rank *, uint16_t context, int32_t from, int32_t tag);
/* Polls and takes a message as tl_probe would, if that has just arrived. Zero if it has not. */
uint64_t tl_try_claim(struct tl_rank *, uint16_t context, int32_t from, int32_t tag,
                      struct tl_result *);
/* Receives a message that a probe has taken. */
bool tl_try_take_message(struct tl_rank *, uint64_t message, void *base, size_t len,
                         struct tl_result *);

/* Calls `work` under a lock that costs a thread almost nothing while no other takes it. */
void tl_with_pool(struct tl_rank *, void (*work)(void *), void *argument);

/* Start an operation, or only prepare it if it is persistent. True means that it has ended or
 * was refused: its result is set, and it will not be handed back. */
bool tl_send(struct tl_rank *, struct tl_op *);
bool tl_receive(struct tl_rank *, struct tl_op *);
bool tl_receive_message(struct tl_rank *, struct tl_op *, uint64_t message);
/* Frees a persistent operation that is not active. */
void tl_free(struct tl_rank *, uint64_t id);

/* True if the result is set, to a message or an error. With `message`, it takes the message. With
 * `ended`, it polls unless a message is there, and hands back the operations that have ended. */
bool tl_probe(struct tl_rank *, struct tl_pattern, uint64_t *message, struct tl_result *,
              struct tl_op **ended);
/* Puts back a message that a probe has taken. */
void tl_put_back(struct tl_rank *, uint64_t message);

/* Each of these hands back the operations that have ended, oldest first. */
struct tl_op *tl_cancel(struct tl_rank *, struct tl_op *);
struct tl_op *tl_progress(struct tl_rank *, bool *busy);
/* This is the fast path of a wait for one operation. It waits only a few microseconds. */
struct tl_op *tl_try_await(struct tl_rank *, struct tl_op *);
struct tl_op *tl_turn(struct tl_rank *, struct tl_wait *);

/* As those, and starts persistent operations. Sends that left at once are added to `sent` instead,
 * with no result. */
struct tl_op *tl_start_all(struct tl_rank *, const struct tl_starts *, struct tl_op **sent);

enum tl_kind {
    TL_BARRIER,
    TL_BROADCAST,
    TL_REDUCE,
    TL_ALLREDUCE,
    TL_SCAN,
    TL_EXCLUSIVE_SCAN,
    TL_GATHER,
    TL_SCATTER,
    TL_ALLGATHER,
    TL_ALLGATHERV,
    TL_ALLTOALL,
};
enum tl_operator { TL_SUM, TL_PRODUCT, TL_MIN, TL_MAX, TL_AND, TL_OR, TL_XOR };
enum tl_number { TL_I8, TL_U8, TL_I16, TL_U16, TL_I32, TL_U32, TL_I64, TL_U64, TL_F32, TL_F64 };

/* A commutative operation on elements of `element` bytes. It is called with the engine held. */
struct tl_combiner {
    void (*combine)(const struct tl_combiner *, const uint8_t *left, uint8_t *into, size_t len);
    size_t element;
};

/* One member's part in a collective call. Its buffers and its combiner must last until it ends. */
struct tl_call {
    uint8_t kind;
    uint8_t operation, number; /* of a reduction that has no combiner */
    bool blocking;
    uint32_t root;
    void *input, *output;
    size_t input_len, output_len;
    const struct tl_combiner *combiner;
    const struct tl_run *blocks; /* in the output of an allgatherv */
    size_t block_count;
};
_Static_assert(sizeof(struct tl_call) == 64, "see Call in collective.rs");

/* The fast path of a blocking call. After false, tl_collective must make that call. */
bool tl_try_collective(struct tl_rank *, uint16_t context, const struct tl_call *,
                       struct tl_result *);
/* Starts a call in the operation's context, and answers as tl_send does. */
bool tl_collective(struct tl_rank *, struct tl_op *, const struct tl_call *);

/* The longest data, in bytes, for which the engine's collective calls beat Open MPI's: one block of
 * a gather or scatter, a whole input of an alltoall, and the whole data of any other call. */
struct tl_cutoffs {
    size_t rooted_block, alltoall, common;
};

/* No context has lower ones. A context's own may take a look-up of each member's address. */
struct tl_cutoffs tl_least_cutoffs(void);
/* False after printing why a look-up failed. */
bool tl_cutoffs(struct tl_rank *, uint16_t context, struct tl_cutoffs *);

/* Ends the sleep of every thread. Call it after completing a request that one waits for. */
void tl_wake(struct tl_rank *);

/* Memory that the host's other ranks can map, or private memory if it cannot be shared or the rank
 * is null. Null if there is none. It lasts until it is freed, on any thread, even past tl_close. */
void *tl_allocate(struct tl_rank *, size_t len, size_t alignment);
void tl_deallocate(void *memory);

void tl_dump(struct tl_rank *);

#pragma GCC visibility pop

#endif
