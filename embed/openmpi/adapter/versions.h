/* All that differs between Open MPI 4.1 and 5.0. No other file of the adapter asks which it is. */
#ifndef TAGLANE_VERSIONS_H
#define TAGLANE_VERSIONS_H

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/proc/proc.h"
#include "ompi/runtime/params.h"

#define RELEASE_IS(major, minor, from)                                                             \
    (OMPI_MAJOR_VERSION == major && OMPI_MINOR_VERSION == minor && OMPI_RELEASE_VERSION >= from)

#if RELEASE_IS(4, 1, 2)

#include "opal/mca/pmix/pmix.h"
#include "orte/runtime/orte_globals.h"

#define PML_VERSION MCA_PML_BASE_VERSION_2_0_0
#define COLL_VERSION MCA_COLL_BASE_VERSION_2_0_0
#define MPOOL_VERSION MCA_MPOOL_BASE_VERSION_3_0_0
#define PML_FLAGS 0
#define MODEX_SCOPE OPAL_PMIX_GLOBAL
#define CONTEXT_OF(comm) ((comm)->c_contextid)
/* Open MPI calls its launcher through a table, whose entries can be replaced. */
#define HAS_LAUNCHER_TABLE 1

enum {
    HAS_OSC_PT2PT = true,
    /* Otherwise only ob1 starts the BTLs. */
    ALWAYS_STARTS_BTLS = true,
    HAS_SESSIONS = false,
    HAS_ACCELERATORS = false,
    /* An error handler frees the request whose error it reports, even a persistent one. */
    FREES_FAILED_PERSISTENT_REQUESTS = true,
};

/* Only a rank that mpirun started has a daemon. */
static inline bool launcher_ends_job(void) {
    return ompi_process_info.my_daemon_uri && !orte_enable_recovery;
}

static inline bool wants_fault_tolerance(void) {
    return false;
}

static inline bool is_started_by_session(void) {
    return false;
}

/* Whether all members have one number for a communicator's context. */
static inline bool has_agreed_context(const ompi_communicator_t *comm) {
    (void)comm;
    return true;
}

/* A number that the members of any other communicator have for it. */
static inline uint64_t name_of(const ompi_communicator_t *comm) {
    return CONTEXT_OF(comm);
}

static inline bool has_accelerator(void) {
    return false;
}

static inline bool is_on_accelerator(const void *address) {
    (void)address;
    return false;
}

static inline bool modex_commit(void) {
    return opal_pmix.commit() == OPAL_SUCCESS;
}

/* Starts a barrier of the job in the launcher, whose end sets the flag. */
static inline bool start_fence(volatile bool *ended) {
    (void)ended;
    return false;
}

/* Counts one more user of the launcher's connection in, or one out. The last disconnects. */
static inline bool hold_launcher(void) {
    return false;
}

static inline void release_launcher(void) {}

/* Whether a rank's value is in this process already. Only a later start of sessions asks. */
static inline bool has_kept_value(uint32_t rank, const char *key) {
    (void)rank, (void)key;
    return false;
}

/* The table as it was before launcher.c replaced some entries, which the engine must not call. */
__attribute__((visibility("hidden"))) const opal_pmix_base_module_t *launcher_table(void);

/* Gives the launcher a value that any job may look up by its key, until this process ends. */
static inline bool publish_value(const char *key, const uint8_t *bytes, size_t len) {
    opal_value_t *value = OBJ_NEW(opal_value_t), *lasting = OBJ_NEW(opal_value_t);
    opal_byte_object_t object = {(int32_t)len, (uint8_t *)bytes};
    opal_list_t list;
    OBJ_CONSTRUCT(&list, opal_list_t);
    value->key = strdup(key);
    opal_value_load(value, &object, OPAL_BYTE_OBJECT);
    lasting->key = strdup(OPAL_PMIX_PERSISTENCE);
    lasting->type = OPAL_PERSIST;
    lasting->data.integer = OPAL_PMIX_PERSIST_PROC;
    opal_list_append(&list, &value->super);
    opal_list_append(&list, &lasting->super);
    int error = launcher_table()->publish(&list);
    OPAL_LIST_DESTRUCT(&list);
    return error == OPAL_SUCCESS;
}

/* Such a value in memory from malloc, or null. */
static inline uint8_t *look_up_value(const char *key, size_t *len) {
    opal_pmix_pdata_t *found = OBJ_NEW(opal_pmix_pdata_t);
    opal_list_t list, options;
    uint8_t *bytes = NULL;
    OBJ_CONSTRUCT(&list, opal_list_t);
    OBJ_CONSTRUCT(&options, opal_list_t);
    found->value.key = strdup(key);
    opal_list_append(&list, &found->super);
    int error = launcher_table()->lookup(&list, &options);
    if (error == OPAL_SUCCESS && found->value.type == OPAL_BYTE_OBJECT) {
        bytes = found->value.data.bo.bytes;
        *len = (size_t)found->value.data.bo.size;
        found->value.data.bo.bytes = NULL;
    }
    OPAL_LIST_DESTRUCT(&list);
    OBJ_DESTRUCT(&options);
    return bytes;
}

#elif RELEASE_IS(5, 0, 0)

#include "ompi/runtime/mpiruntime.h"
#include "opal/mca/accelerator/accelerator.h"
#include "opal/mca/accelerator/base/base.h"
#include "opal/mca/pmix/pmix-internal.h"

#define PML_VERSION MCA_PML_BASE_VERSION_2_1_0
#define COLL_VERSION MCA_COLL_BASE_VERSION_2_4_0
#define MPOOL_VERSION MCA_MPOOL_BASE_VERSION_3_1_0
#define PML_FLAGS MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID
#define MODEX_SCOPE PMIX_GLOBAL
#define CONTEXT_OF(comm) ((comm)->c_index)
/* It calls PMIx itself. */
#define HAS_LAUNCHER_TABLE 0

enum {
    HAS_OSC_PT2PT = false,
    ALWAYS_STARTS_BTLS = false,
    HAS_SESSIONS = true,
    HAS_ACCELERATORS = true,
    FREES_FAILED_PERSISTENT_REQUESTS = OMPI_RELEASE_VERSION < 10,
};

/* PRRTE does not tell its ranks of --enable-recovery. */
static inline bool launcher_ends_job(void) {
    return getenv("PRTE_LAUNCHED");
}

static inline bool wants_fault_tolerance(void) {
#if OPAL_ENABLE_FT_MPI
    return ompi_ftmpi_enabled;
#else
    return false;
#endif
}

static inline bool is_started_by_session(void) {
    return ompi_mpi_state != OMPI_MPI_STATE_INIT_STARTED;
}

static inline bool has_agreed_context(const ompi_communicator_t *comm) {
    return OMPI_COMM_IS_GLOBAL_INDEX(comm);
}

static inline uint64_t name_of(const ompi_communicator_t *comm) {
    return comm->c_contextid.cid_base ^ comm->c_contextid.cid_sub.u64 * 0x9e3779b97f4a7c15;
}

static inline bool has_accelerator(void) {
    const char *name = opal_accelerator_base_selected_component.base_version.mca_component_name;
    return *name && strcmp(name, "null") != 0;
}

static inline bool is_on_accelerator(const void *address) {
    int device;
    uint64_t flags;
    return opal_accelerator.check_addr(address, &device, &flags) > 0;
}

static inline bool modex_commit(void) {
    return PMIx_Commit() == PMIX_SUCCESS;
}

static inline void end_fence(pmix_status_t status, void *ended) {
    (void)status;
    __atomic_store_n((bool *)ended, true, __ATOMIC_RELEASE);
}

static inline bool start_fence(volatile bool *ended) {
    return !opal_process_info.is_singleton &&
           PMIx_Fence_nb(NULL, 0, NULL, 0, end_fence, (void *)ended) == PMIX_SUCCESS;
}

static inline bool hold_launcher(void) {
    pmix_proc_t own;
    return !opal_process_info.is_singleton && PMIx_Init(&own, NULL, 0) == PMIX_SUCCESS;
}

static inline void release_launcher(void) {
    PMIx_Finalize(NULL, 0);
}

static inline bool has_kept_value(uint32_t rank, const char *key) {
    static const pmix_info_t ONLY_HERE = {PMIX_OPTIONAL, .value = {PMIX_BOOL, .data.flag = true}};
    pmix_proc_t process = opal_process_info.myprocid;
    pmix_value_t *value = NULL;
    process.rank = rank;
    bool found = PMIx_Get(&process, key, &ONLY_HERE, 1, &value) == PMIX_SUCCESS;
    if (value) PMIX_VALUE_RELEASE(value);
    return found;
}

static inline bool publish_value(const char *key, const uint8_t *bytes, size_t len) {
    pmix_info_t info[] = {
        {.value = {.type = PMIX_BYTE_OBJECT, .data.bo = {(char *)bytes, len}}},
        {PMIX_PERSISTENCE, .value = {.type = PMIX_PERSIST, .data.persist = PMIX_PERSIST_PROC}},
    };
    snprintf(info[0].key, sizeof info[0].key, "%s", key);
    return PMIx_Publish(info, 2) == PMIX_SUCCESS;
}

static inline uint8_t *look_up_value(const char *key, size_t *len) {
    pmix_pdata_t found = {0};
    snprintf(found.key, sizeof found.key, "%s", key);
    if (PMIx_Lookup(&found, 1, NULL, 0) != PMIX_SUCCESS || found.value.type != PMIX_BYTE_OBJECT)
        return NULL;
    *len = found.value.data.bo.size;
    return (uint8_t *)found.value.data.bo.bytes;
}

#else
#error "taglane's components support Open MPI 4.1, from 4.1.2, and 5.0"
#endif

#endif
