/* Publishing this rank's address, and looking up those of its own job and of others. */
#include "adapter.h"

/* A rank publishes under the second key if it opens networks during MPI_Init. Then every rank of
 * its job does. */
static const char *const KEYS[] = {"pml.taglane.address", "pml.taglane.address.2"};
static int published;

static bool publish(const uint8_t *address, size_t len) {
    int error;
    char *key = (char *)KEYS[published++];
    OPAL_MODEX_SEND_STRING(error, MODEX_SCOPE, key, address, (int32_t)len);
    /* Open MPI commits the first. The barrier at the end of MPI_Init comes after the second. */
    return error == OPAL_SUCCESS && (published == 1 || modex_commit());
}

static uint8_t *receive(const char *key, opal_process_name_t name, size_t *len) {
    uint8_t *address = NULL;
    int error;
    OPAL_MODEX_RECV_STRING(error, key, &name, &address, len);
    return error == OPAL_SUCCESS ? address : NULL;
}

static uint8_t *look_up(uint32_t rank, size_t *len) {
    opal_process_name_t name = {.jobid = OMPI_PROC_MY_NAME->jobid, .vpid = rank};
    return receive(KEYS[published - 1], name, len);
}

/* Other jobs get this job's keys once, when they connect. So an address that comes later goes
 * through the launcher's name service, as the ports of MPI_Comm_connect do. */
struct key {
    char text[48];
};

static struct key later_key(uint32_t job, uint32_t rank) {
    struct key key;
    snprintf(key.text, sizeof key.text, "pml.taglane.address.%u.%u", job, rank);
    return key;
}

static bool publish_later(const uint8_t *address, size_t len) {
    struct key key = later_key(OMPI_PROC_MY_NAME->jobid, OMPI_PROC_MY_NAME->vpid);
    return publish_value(key.text, address, len);
}

static uint8_t *look_up_guest(struct tl_identity guest, bool later, size_t *len) {
    if (later) return look_up_value(later_key(guest.job, guest.rank).text, len);
    return receive(KEYS[0], (opal_process_name_t){.jobid = guest.job, .vpid = guest.rank}, len);
}

void install_addresses(struct tl_host *host) {
    published = 0;
    host->publish = publish;
    host->look_up = look_up;
    host->publish_later = publish_later;
    host->look_up_guest = look_up_guest;
}
