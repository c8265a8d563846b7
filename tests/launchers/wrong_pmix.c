// A PMIx library for rank 0 of 2, which gives the one wrong answer that TAGLANE_TEST_WRONG names.
// It is compiled against PMIx's own header, and so also checks the layouts that taglane assumes.

#include <pmix.h>

static bool is_wrong(const char *answer) {
    return strcmp(getenv("TAGLANE_TEST_WRONG"), answer) == 0;
}

pmix_status_t PMIx_Init(pmix_proc_t *own, pmix_info_t info[], size_t count) {
    (void)info, (void)count;
    strcpy(own->nspace, "job");
    if (is_wrong("name")) memset(own->nspace, 'x', sizeof own->nspace);
    own->rank = is_wrong("rank") ? 2 : 0;
    return is_wrong("init") ? PMIX_ERR_UNREACH : PMIX_SUCCESS;
}

int PMIx_Initialized(void) {
    return 0;
}

pmix_status_t PMIx_Get(const pmix_proc_t *process, const char key[], const pmix_info_t info[],
                       size_t count, pmix_value_t **found) {
    if (count != 1 || strcmp(info->key, PMIX_TIMEOUT) || info->value.type != PMIX_INT) abort();
    pmix_value_t *value = *found = calloc(1, sizeof *value);
    if (strcmp(key, PMIX_JOB_SIZE) == 0 && process->rank == PMIX_RANK_WILDCARD) {
        value->type = is_wrong("size") ? PMIX_UINT16 : PMIX_UINT32;
        value->data.uint32 = 2;
    } else if (is_wrong("null")) {
        *found = NULL;
    } else {
        value->type = PMIX_BYTE_OBJECT;
        value->data.bo = (pmix_byte_object_t){is_wrong("bytes") ? strdup("other") : NULL, 5};
    }
    return PMIX_SUCCESS;
}

pmix_status_t PMIx_Put(pmix_scope_t scope, const char key[], pmix_value_t *value) {
    (void)key;
    if (scope != PMIX_GLOBAL || value->type != PMIX_BYTE_OBJECT) abort();
    return PMIX_SUCCESS;
}

pmix_status_t PMIx_Commit(void) {
    return PMIX_SUCCESS;
}

pmix_status_t PMIx_Fence(const pmix_proc_t processes[], size_t members, const pmix_info_t info[],
                         size_t count) {
    if (processes || members || count != 1 || strcmp(info->key, PMIX_COLLECT_DATA)) abort();
    if (info->value.type != PMIX_BOOL || !info->value.data.flag) abort();
    return is_wrong("fence") ? PMIX_ERR_UNREACH : PMIX_SUCCESS;
}

pmix_status_t PMIx_Publish(const pmix_info_t info[], size_t count) {
    (void)info, (void)count;
    return PMIX_ERR_NOT_SUPPORTED;
}

pmix_status_t PMIx_Lookup(pmix_pdata_t data[], size_t wanted, const pmix_info_t info[],
                          size_t count) {
    _Static_assert(sizeof *data == 808 && PMIX_ERR_NOT_FOUND == -46, "taglane assumes these");
    (void)data, (void)wanted, (void)info, (void)count;
    return PMIX_ERR_NOT_SUPPORTED;
}

pmix_status_t PMIx_Abort(int status, const char message[], pmix_proc_t processes[], size_t count) {
    (void)processes, (void)count;
    fprintf(stderr, "abort with %d: %s\n", status, message);
    return PMIX_SUCCESS;
}

pmix_status_t PMIx_Finalize(const pmix_info_t info[], size_t count) {
    (void)info, (void)count;
    return PMIX_SUCCESS;
}

const char *PMIx_Error_string(pmix_status_t status) {
    (void)status;
    return is_wrong("init") ? "UNREACHABLE" : NULL;
}
