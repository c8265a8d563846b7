/*
 * A libfabric whose tcp provider takes the name and the habits of the hardware provider that
 * TAGLANE_TEST_PROVIDER names. It has two NICs, and calls itself release 1.22.
 *
 * opx     ignores the hints for order and delivery, and holds long writes until the next poll.
 * liar    holds them too, but claims send-after-write order.
 * efa     has no such order, and fails a message that is longer than its endpoint's option says.
 *         Its second NIC emulates reads.
 * others  only lack that order, as cxi and psm3 do.
 */
#include "wrap.h"

enum { HELD_FROM = 4096, MOST_HELD = 1024, LONGEST_MESSAGE = 5000, LONGEST_RMA = 1 << 20 };
enum { OPT_MAX_MSG_SIZE = 12, OPT_MAX_RMA_SIZE = 14, OPT_EFA_EMULATED_READ = -(0xefa << 16) + 1 };

/* What the tests read: the interface asked for, and counts of calls. */
struct {
    _Atomic long version, registrations, posts_without_descriptor, sends, writes, reads;
} fabric_facts;

TABLE(fi_ops_fabric, fabric);
TABLE(fi_ops_domain, domain);
TABLE(fi_ops_mr, mr);
TABLE(fi_ops_cq, cq);
TABLE(fi_ops_ep, endpoint);
TABLE(fi_ops_msg, msg);
TABLE(fi_ops_rma, rma);

static char *real_provider, *real_interface;

/* One rank's writes that wait for a poll. It is the context of its domain, queue and endpoint. */
struct rank {
    struct fid_ep *ep;
    int nic;
    size_t first, end;
    struct held {
        struct fi_msg_rma message;
        struct iovec local;
        struct fi_rma_iov remote;
        uint64_t flags;
    } writes[MOST_HELD];
};

static const char *provider(void) { return getenv("TAGLANE_TEST_PROVIDER"); }

static int is(const char *name) { return strcmp(provider(), name) == 0; }

static ssize_t count(_Atomic long *calls, void **descriptors, ssize_t code) {
    *calls += code == 0;
    fabric_facts.posts_without_descriptor += !descriptors[0];
    return code;
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    if (is("efa") && message->msg_iov->iov_len > LONGEST_MESSAGE)
        return -FI_EMSGSIZE;
    return count(&fabric_facts.sends, message->desc, real_msg->sendmsg(ep, message, flags));
}

static ssize_t read_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    if (is("efa") && message->msg_iov->iov_len > LONGEST_RMA)
        return -FI_EMSGSIZE;
    return count(&fabric_facts.reads, message->desc, real_rma->readmsg(ep, message, flags));
}

static ssize_t write_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    struct rank *rank = ep->fid.context;
    if (!(is("opx") || is("liar")) || message->msg_iov->iov_len < HELD_FROM)
        return count(&fabric_facts.writes, message->desc, real_rma->writemsg(ep, message, flags));
    if (rank->end - rank->first == MOST_HELD)
        return -FI_EAGAIN;
    struct held *held = &rank->writes[rank->end++ % MOST_HELD];
    *held = (struct held){*message, *message->msg_iov, *message->rma_iov, flags};
    held->message.msg_iov = &held->local;
    held->message.rma_iov = &held->remote;
    held->message.desc = NULL;
    return count(&fabric_facts.writes, message->desc, 0);
}

static ssize_t poll_queue(struct fid_cq *cq, void *room, size_t len) {
    struct rank *rank = cq->fid.context;
    ssize_t found = real_cq->read(cq, room, len);
    for (; rank->first != rank->end && found == -FI_EAGAIN; rank->first++) {
        struct held *held = &rank->writes[rank->first % MOST_HELD];
        if (real_rma->writemsg(rank->ep, &held->message, held->flags))
            break;
    }
    return found;
}

static int get_option(struct fid *ep, int level, int name, void *value, size_t *len) {
    if (is("efa") && name == OPT_EFA_EMULATED_READ) {
        REQUIRE(level == FI_OPT_ENDPOINT && *len == sizeof(_Bool));
        *(_Bool *)value = ((struct rank *)ep->context)->nic == 1;
        return 0;
    }
    if (!is("efa") || (name != OPT_MAX_MSG_SIZE && name != OPT_MAX_RMA_SIZE))
        return real_endpoint->getopt(ep, level, name, value, len);
    REQUIRE(level == FI_OPT_ENDPOINT && *len == sizeof(size_t));
    *(size_t *)value = name == OPT_MAX_MSG_SIZE ? LONGEST_MESSAGE : LONGEST_RMA;
    return 0;
}

static int reg(struct fid *domain, const void *base, size_t len, uint64_t access, uint64_t offset,
               uint64_t key, uint64_t flags, struct fid_mr **mr, void *context) {
    fabric_facts.registrations++;
    return real_mr->reg(domain, base, len, access, offset, key, flags, mr, context);
}

static void rename_to(char **name, const char *text) {
    free(*name);
    *name = strdup(text);
}

/* The transport opens one endpoint at a time, so the tables need no lock. */
static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq,
                   void *context) {
    REQUIRE(!context && real_domain->cq_open(domain, attr, cq, domain->fid.context) == 0);
    WRAP((*cq)->ops, cq, our_cq.read = poll_queue);
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context) {
    struct rank *rank = domain->fid.context;
    REQUIRE(!context && real_domain->endpoint(domain, info, ep, rank) == 0);
    rank->ep = *ep;
    WRAP((*ep)->ops, endpoint, our_endpoint.getopt = get_option);
    WRAP((*ep)->msg, msg, our_msg.sendmsg = send_message);
    WRAP((*ep)->rma, rma, our_rma.writemsg = write_message, our_rma.readmsg = read_message);
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    struct rank *rank = calloc(1, sizeof *rank);
    rank->nic = strcmp(info->domain_attr->name, "nic1") == 0;
    rename_to(&info->domain_attr->name, real_interface);
    REQUIRE(!context && real_fabric->domain(fabric, info, domain, rank) == 0);
    WRAP((*domain)->ops, domain, our_domain.cq_open = open_cq, our_domain.endpoint = open_endpoint);
    WRAP((*domain)->mr, mr, our_mr.reg = reg);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    rename_to(&attr->prov_name, real_provider);
    attr->api_version = FI_VERSION(1, 9);
    REQUIRE(NEXT(fi_fabric, "FABRIC_1.1")(attr, fabric, context) == 0);
    WRAP((*fabric)->ops, fabric, our_fabric.domain = open_domain);
    return 0;
}

/* The NICs are static, so libfabric neither frees nor copies them. */
static int keep_nic(struct fid *nic) { return !nic; }

static int share_nic(struct fid *nic, int command, void *copy) {
    REQUIRE(command == FI_DUP);
    *(struct fid **)copy = nic;
    return 0;
}

static void disguise(struct fi_info *info, int number) {
    static struct fi_ops ops = {.size = sizeof ops, .close = keep_nic, .control = share_nic};
    static struct fi_bus_attr buses[2];
    static struct fid_nic nics[2];
    buses[number] = (struct fi_bus_attr){FI_BUS_PCI, {{0xfffe, 1, 2, number}}};
    nics[number] = (struct fid_nic){.fid.ops = &ops, .bus_attr = &buses[number]};
    info->nic = &nics[number];
    rename_to(&info->fabric_attr->prov_name, provider());
    rename_to(&info->domain_attr->name, number ? "nic1" : "nic0");
    if (!is("liar"))
        info->tx_attr->msg_order = info->rx_attr->msg_order = 0;
    if (is("opx"))
        info->tx_attr->op_flags = 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
    fabric_facts.version = version;
    if (hints->tx_attr->msg_order && !is("opx") && !is("liar"))
        return -FI_ENODATA;
    int code = NEXT(fi_getinfo, "FABRIC_1.3")(FI_VERSION(1, 9), node, service, flags, hints, list);
    if (code)
        return code;
    struct fi_info *first = *list;
    fi_freeinfo(first->next);
    rename_to(&real_provider, first->fabric_attr->prov_name);
    rename_to(&real_interface, first->domain_attr->name);
    first->next = fi_dupinfo(first);
    disguise(first, 0);
    disguise(first->next, 1);
    return 0;
}

uint32_t fi_version(void) { return FI_VERSION(1, 22); }
