/*
 * A libfabric that demands what hardware providers demand, for ranks in one process. It passes
 * each call to the tcp provider of the library REAL, and aborts if the caller breaks a rule.
 *
 * It always needs local registration and 64-byte contexts, has small limits, refuses some posts
 * and reverses each batch of completions. With PROVIDER_KEYS it also picks the keys, addresses by
 * virtual address, binds registrations to endpoints and has no send-after-write order. Without,
 * keys are the caller's and have one byte.
 *
 * With TAGLANE_TEST_KEEP_READS set it never completes a read, and changes the first byte of its
 * buffer at every poll until the endpoint has closed.
 */
#include "wrap.h"

enum { LARGEST = 1 << 16, INJECT = 32 };
enum {
    MODES = FI_MR_LOCAL |
            (PROVIDER_KEYS ? FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_ENDPOINT : 0)
};

TABLE(fi_ops_fabric, fabric);
TABLE(fi_ops_domain, domain);
TABLE(fi_ops_mr, mr);
TABLE(fi_ops_cq, cq);
TABLE(fi_ops_msg, msg);
TABLE(fi_ops_rma, rma);
TABLE(fi_ops, endpoint);

static char *kept_read;

/* Never freed, since with PROVIDER_KEYS a peer's key points to it. */
struct region {
    struct fid_mr public, *real;
    char *base;
    size_t len;
    uint64_t access, key;
    int bound, enabled;
};

static int region_close(struct fid *fid) {
    struct region *region = (struct region *)fid;
    region->enabled = 0;
    return fi_close(&region->real->fid);
}

static int region_bind(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    REQUIRE(endpoint->fclass == FI_CLASS_EP && flags == 0);
    ((struct region *)fid)->bound = 1;
    return 0;
}

static int region_control(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    REQUIRE(command == FI_ENABLE && !argument && region->bound);
    region->enabled = 1;
    region->public.key = (uintptr_t)region;
    return 0;
}

static int reg(struct fid *domain, const void *base, size_t len, uint64_t access, uint64_t offset,
               uint64_t key, uint64_t flags, struct fid_mr **out, void *context) {
    static struct fi_ops ops = {.size = sizeof ops,
                                .close = region_close,
                                .bind = region_bind,
                                .control = region_control};
    REQUIRE(PROVIDER_KEYS || key < 256);
    struct fid_mr *real;
    int code = real_mr->reg(domain, base, len, access, offset, key, flags, &real, context);
    if (code)
        return code;
    struct region *region = malloc(sizeof *region);
    REQUIRE(region);
    *region = (struct region){.real = real, .base = (char *)base, .len = len, .access = access,
                              .key = fi_mr_key(real), .enabled = !PROVIDER_KEYS};
    region->public = (struct fid_mr){.fid.ops = &ops, .mem_desc = region,
                                     .key = PROVIDER_KEYS ? FI_KEY_NOTAVAIL : key};
    *out = &region->public;
    return 0;
}

/* Checks a post, and says whether to refuse it. */
static int refuse(const struct iovec *local, void *descriptor, uint64_t access, void *context,
                  uint64_t flags) {
    static _Thread_local unsigned seed;
    const struct region *region = descriptor;
    const char *base = local->iov_base;
    REQUIRE(region && region->enabled && (region->access & access));
    REQUIRE(base >= region->base && base + local->iov_len <= region->base + region->len);
    REQUIRE(local->iov_len <= (flags & FI_INJECT ? INJECT : LARGEST));
    memset(context, 0xa5, sizeof(struct fi_context2));
    return rand_r(&seed) % 5 == 0;
}

static ssize_t receive(struct fid_ep *ep, void *base, size_t len, void *descriptor, fi_addr_t from,
                       void *context) {
    if (refuse(&(struct iovec){base, len}, descriptor, FI_RECV, context, 0))
        return -FI_EAGAIN;
    return real_msg->recv(ep, base, len, NULL, from, context);
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    if (refuse(message->msg_iov, message->desc[0], FI_SEND, message->context, flags))
        return -FI_EAGAIN;
    struct fi_msg copy = *message;
    copy.desc = NULL;
    return real_msg->sendmsg(ep, &copy, flags);
}

static ssize_t transfer(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags,
                        uint64_t access) {
    if (refuse(message->msg_iov, message->desc[0], access, message->context, flags))
        return -FI_EAGAIN;
    struct fi_rma_iov remote = message->rma_iov[0];
    if (PROVIDER_KEYS) {
        const struct region *region = (struct region *)(uintptr_t)remote.key;
        REQUIRE(access == FI_READ || (flags & FI_DELIVERY_COMPLETE));
        remote.addr -= (uintptr_t)region->base;
        remote.key = region->key;
    }
    struct fi_msg_rma copy = *message;
    copy.desc = NULL;
    copy.rma_iov = &remote;
    return (access == FI_READ ? real_rma->readmsg : real_rma->writemsg)(ep, &copy, flags);
}

static ssize_t write_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    return transfer(ep, message, flags, FI_WRITE);
}

static ssize_t read_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    if (!getenv("TAGLANE_TEST_KEEP_READS"))
        return transfer(ep, message, flags, FI_READ);
    kept_read = message->msg_iov->iov_base;
    return 0;
}

static int close_endpoint(struct fid *endpoint) {
    if (kept_read)
        kept_read = NULL;
    return real_endpoint->close(endpoint);
}

static ssize_t read_reversed(struct fid_cq *cq, void *room, size_t count) {
    if (kept_read)
        ++*kept_read;
    ssize_t found = real_cq->read(cq, room, count);
    struct fi_cq_msg_entry *entries = room;
    for (ssize_t low = 0, high = found - 1; low < high; low++, high--) {
        struct fi_cq_msg_entry entry = entries[low];
        entries[low] = entries[high];
        entries[high] = entry;
    }
    return found;
}

/* The transport opens one endpoint at a time, so the tables need no lock. */
static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq,
                   void *context) {
    REQUIRE(attr->format == FI_CQ_FORMAT_MSG && real_domain->cq_open(domain, attr, cq, context) == 0);
    WRAP((*cq)->ops, cq, our_cq.read = read_reversed);
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context) {
    REQUIRE(real_domain->endpoint(domain, info, ep, context) == 0);
    WRAP((*ep)->msg, msg, our_msg.recv = receive, our_msg.sendmsg = send_message);
    WRAP((*ep)->fid.ops, endpoint, our_endpoint.close = close_endpoint);
    WRAP((*ep)->rma, rma, our_rma.writemsg = write_message, our_rma.readmsg = read_message);
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    info->domain_attr->mr_mode = 0;
    REQUIRE(real_fabric->domain(fabric, info, domain, context) == 0);
    WRAP((*domain)->ops, domain, our_domain.cq_open = open_cq, our_domain.endpoint = open_endpoint);
    WRAP((*domain)->mr, mr, our_mr.reg = reg);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    REQUIRE(NEXT(fi_fabric, "FABRIC_1.1")(attr, fabric, context) == 0);
    WRAP((*fabric)->ops, fabric, our_fabric.domain = open_domain);
    return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
    uint64_t modes = FI_CONTEXT2 | FI_RX_CQ_DATA;
    REQUIRE((hints->domain_attr->mr_mode & MODES) == MODES && (hints->mode & modes) == modes);
    if (PROVIDER_KEYS && hints->tx_attr->msg_order)
        return -FI_ENODATA;
    int code = NEXT(fi_getinfo, "FABRIC_1.3")(version, node, service, flags, hints, list);
    for (struct fi_info *info = code ? NULL : *list; info; info = info->next) {
        info->domain_attr->mr_mode = MODES;
        /* Another name, as nothing that taglane knows of TCP may be relied on. */
        if (getenv("TAGLANE_TEST_KEEP_READS"))
            memcpy(info->fabric_attr->prov_name, "TCP", 3);
        info->domain_attr->mr_key_size = PROVIDER_KEYS ? 8 : 1;
        info->ep_attr->max_msg_size = LARGEST;
        info->tx_attr->inject_size = INJECT;
    }
    return code;
}

uint32_t fi_version(void) { return NEXT(fi_version, "FABRIC_1.0")(); }
