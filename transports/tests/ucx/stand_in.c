/*
 * A libucp that acts like others which the tests cannot have. It is linked with the real one, to
 * which it passes each call.
 *
 * It lists an RDMA device, and names an endpoint's TCP lanes as that device's, so that taglane takes
 * the route of puts, gets and atomics.
 * UCX emulates those, and aborts if it cannot acknowledge one, so no test may kill a peer that has
 * any in flight. It counts calls, and it also divides by zero wherever a recent UCX may.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

__attribute__((constructor)) static void divide_by_zero(void) {
    volatile double zero = 0, one = 1;
    one = one / zero + zero / zero;
}

/* What the tests read. */
struct {
    _Atomic long sends, puts, gets, flushes, mappings, others;
    /* Buffers whose kind of memory UCX would have to find out, and transfers with no registration. */
    _Atomic long untyped, unregistered;
    _Atomic long caches_refused;
} stand_in_counts;

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

#define PASS(type, name, count, parameters, arguments) \
    type name parameters {                             \
        static __typeof__(&name) real;                 \
        if (!real)                                     \
            real = REAL(name);                         \
        divide_by_zero();                              \
        stand_in_counts.count++;                       \
        return real arguments;                         \
    }

static const ucp_request_param_t *buffer(const ucp_request_param_t *param) {
    stand_in_counts.untyped += !(param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE);
    return param;
}

static const ucp_request_param_t *transfer(const ucp_request_param_t *param) {
    stand_in_counts.unregistered += !(param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH);
    return buffer(param);
}

static const char *setting(const char *name, const char *value) {
    stand_in_counts.caches_refused += !strcmp(name, "RCACHE_ENABLE") && !strcmp(value, "n");
    return name;
}

/*
 * UCX gives rails to an endpoint that reports failures only if its device can invalidate memory,
 * as mlx5 can and TCP cannot. With TAGLANE_TEST_RAILS, endpoints therefore report none.
 */
static const ucp_ep_params_t *endpoint(const ucp_ep_params_t *params, ucp_ep_params_t *copy) {
    *copy = *params;
    if (getenv("TAGLANE_TEST_RAILS"))
        copy->err_mode = UCP_ERR_HANDLING_MODE_NONE;
    return copy;
}

PASS(ucs_status_t, ucp_config_modify, others, (ucp_config_t *config, const char *name, const char *value),
     (config, setting(name, value), value))
PASS(ucs_status_t, ucp_worker_create, others,
     (ucp_context_h context, const ucp_worker_params_t *params, ucp_worker_h *worker),
     (context, params, worker))
PASS(ucs_status_t, ucp_ep_create, others,
     (ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep),
     (worker, endpoint(params, &(ucp_ep_params_t){0}), ep))
PASS(ucs_status_t, ucp_ep_rkey_unpack, others, (ucp_ep_h ep, const void *packed, ucp_rkey_h *key),
     (ep, packed, key))
PASS(unsigned, ucp_worker_progress, others, (ucp_worker_h worker), (worker))
PASS(ucs_status_t, ucp_mem_map, mappings,
     (ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memory),
     (context, params, memory))
PASS(ucs_status_ptr_t, ucp_am_send_nbx, sends,
     (ucp_ep_h ep, unsigned id, const void *header, size_t header_len, const void *body, size_t len,
      const ucp_request_param_t *param),
     (ep, id, header, header_len, body, len, buffer(param)))
PASS(ucs_status_ptr_t, ucp_put_nbx, puts,
     (ucp_ep_h ep, const void *source, size_t len, uint64_t at, ucp_rkey_h key,
      const ucp_request_param_t *param),
     (ep, source, len, at, key, transfer(param)))
PASS(ucs_status_ptr_t, ucp_get_nbx, gets,
     (ucp_ep_h ep, void *target, size_t len, uint64_t at, ucp_rkey_h key,
      const ucp_request_param_t *param),
     (ep, target, len, at, key, transfer(param)))
PASS(ucs_status_ptr_t, ucp_ep_flush_nbx, flushes, (ucp_ep_h ep, const ucp_request_param_t *param),
     (ep, param))
PASS(ucs_status_ptr_t, ucp_atomic_op_nbx, others,
     (ucp_ep_h ep, ucp_atomic_op_t op, const void *operand, size_t count, uint64_t at, ucp_rkey_h key,
      const ucp_request_param_t *param),
     (ep, op, operand, count, at, key, buffer(param)))

void ucp_worker_print_info(ucp_worker_h worker, FILE *stream) {
    REAL(ucp_worker_print_info)(worker, stream);
    fputs("#                 atomics: 9:rcx/lo\n", stream);
}

void ucp_context_print_info(ucp_context_h context, FILE *stream) {
    REAL(ucp_context_print_info)(context, stream);
    fputs("#      resource 9  :  md 9  dev 9  flags -- rcx/lo\n", stream);
}

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream) {
    char *text = NULL;
    size_t len = 0;
    FILE *copy = open_memstream(&text, &len);
    REAL(ucp_ep_print_info)(ep, copy);
    fclose(copy);
    for (char *lane = text; (lane = strstr(lane, ":tcp/"));)
        memcpy(lane, ":rcx/", 5);
    fputs(text, stream);
    free(text);
}
