/* Publishing this rank's address, and looking up those of its own job and of others. */
#include "adapter.h"

struct key {
    char text[48];
};

/* Other jobs find the address with which a rank has started here. */
static const char FIRST_KEY[] = "pml.taglane.address";

/* With sessions a process may start again, and PMIx keeps what it has fetched. A rank also publishes
 * a second address if it opens networks during MPI_Init. All ranks of a job count alike. */
static unsigned starts, published;

static bool is_first(void) {
    return starts == 1 && published == 1;
}

static struct key latest_key(void) {
    struct key key;
    const char *format = is_first() ? "%s" : "%s-%u-%u";
    snprintf(key.text, sizeof key.text, format, FIRST_KEY, starts, published);
    return key;
}

static bool send_as(const char *key, const uint8_t *address, size_t len) {
    int error;
    OPAL_MODEX_SEND_STRING(error, MODEX_SCOPE, (char *)key, address, (int32_t)len);
    return error == OPAL_SUCCESS;
}

/* Open MPI commits the first. The barrier at the end of MPI_Init comes after the second. */
static bool publish(const uint8_t *address, size_t len) {
    published++;
    if (!send_as(latest_key().text, address, len)) return false;
    if (published > 1) return modex_commit();
    return is_first() || send_as(FIRST_KEY, address, len);
}

static uint8_t *receive(const char *key, opal_process_name_t name, size_t *len) {
    uint8_t *address = NULL;
    int error;
    OPAL_MODEX_RECV_STRING(error, key, &name, &address, len);
    return error == OPAL_SUCCESS ? address : NULL;
}

static uint8_t *look_up(uint32_t rank, size_t *len) {
    opal_process_name_t name = {.jobid = OMPI_PROC_MY_NAME->jobid, .vpid = rank};
    return receive(latest_key().text, name, len);
}

/* Other jobs get this job's keys once, when they connect. So an address that comes later goes
 * through the launcher's name service, as the ports of MPI_Comm_connect do. */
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
    return receive(FIRST_KEY, (opal_process_name_t){.jobid = guest.job, .vpid = guest.rank}, len);
}

/* The BTLs, which windows use, publish under the same keys at every start. PMIx fetches all of a
 * rank's values anew when it lacks one, which PMIX_GET_REFRESH_CACHE fails to do in 5.0.8. */
void forget_earlier_addresses(void) {
    size_t len;
    for (uint32_t rank = 0; starts > 1 && rank < ompi_process_info.num_procs; rank++)
        if (has_kept_value(rank, FIRST_KEY)) free(look_up(rank, &len));
}

void install_addresses(struct tl_host *host) {
    starts++;
    published = 0;
    host->publish = publish;
    host->look_up = look_up;
    host->publish_later = publish_later;
    host->look_up_guest = look_up_guest;
}
