/*
 * A libucp that acts like others which the tests cannot have. It is linked with the real one, to
 * which it passes each call.
 *
 * It names an endpoint's TCP lanes as an RDMA device's, so that taglane takes the route of puts and
 * gets. UCX emulates those, and aborts if it cannot acknowledge one, so no test may kill a peer
 * that has puts in flight. It also divides by zero wherever a recent UCX may.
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

#define PASS(type, name, parameters, arguments)                      \
    type name parameters {                                           \
        static __typeof__(&name) real;                               \
        if (!real)                                                   \
            real = (__typeof__(&name))dlsym(RTLD_NEXT, #name);       \
        divide_by_zero();                                            \
        return real arguments;                                       \
    }

PASS(ucs_status_t, ucp_worker_create,
     (ucp_context_h context, const ucp_worker_params_t *params, ucp_worker_h *worker),
     (context, params, worker))
PASS(ucs_status_t, ucp_ep_create, (ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep),
     (worker, params, ep))
PASS(ucs_status_t, ucp_ep_rkey_unpack, (ucp_ep_h ep, const void *packed, ucp_rkey_h *key),
     (ep, packed, key))
PASS(unsigned, ucp_worker_progress, (ucp_worker_h worker), (worker))
PASS(ucs_status_ptr_t, ucp_am_send_nbx,
     (ucp_ep_h ep, unsigned id, const void *header, size_t header_len, const void *body, size_t len,
      const ucp_request_param_t *param),
     (ep, id, header, header_len, body, len, param))
PASS(ucs_status_ptr_t, ucp_ep_flush_nbx, (ucp_ep_h ep, const ucp_request_param_t *param), (ep, param))

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream) {
    char *text = NULL;
    size_t len = 0;
    FILE *copy = open_memstream(&text, &len);
    ((__typeof__(&ucp_ep_print_info))dlsym(RTLD_NEXT, "ucp_ep_print_info"))(ep, copy);
    fclose(copy);
    for (char *lane = text; (lane = strstr(lane, ":tcp/"));)
        memcpy(lane, ":rcx/", 5);
    fputs(text, stream);
    free(text);
}
