/* Keeping MPI's one-sided communication working on top of this PML. */
#include "adapter.h"

#include "ompi/mca/bml/base/base.h"
#include "ompi/mca/osc/base/base.h"
#include "ompi/proc/proc.h"
#include "ompi/win/win.h"
#include "opal/util/argv.h"

/* The other endpoints depend on the networks that Open MPI was built with. */
_Static_assert(OMPI_PROC_ENDPOINT_TAG_BML == 0, "the BTLs' endpoint comes first in every build");

/* Whether an osc component may have a network of its own, as osc/ucx has. The target of osc/sm does
 * nothing, osc/pt2pt uses this PML, and osc/monitoring wraps another. osc/rdma connects the BTLs
 * by itself when it makes a window. */
static bool has_own_network(const char *name) {
    if (strcmp(name, "rdma") == 0)
        return ompi_proc_local()->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_BML];
    return strcmp(name, "sm") != 0 && strcmp(name, "pt2pt") != 0 && strcmp(name, "monitoring") != 0;
}

/* Such a network may emulate accesses with messages that the target must poll for, and nothing
 * would wake a sleeping target. A window does not say which component made it, so any counts. */
bool windows_need_polling(void) {
    const int predefined = 1; /* MPI_WIN_NULL */
    if (ompi_mpi_windows.size - ompi_mpi_windows.number_free <= predefined) return false;
    mca_base_component_list_item_t *item;
    OPAL_LIST_FOREACH(item, &ompi_osc_base_framework.framework_components,
                      mca_base_component_list_item_t)
        if (has_own_network(item->cli_component->mca_component_name)) return true;
    return false;
}

/* Debian's parameter file excludes osc/pt2pt, the one component that needs only a PML. Without
 * it no window can be made where the BTLs do not reach. It has the lowest priority, so allowing
 * it changes only what would have failed. A choice in the environment or on the command line
 * stands. This must run before the osc framework is opened. */
static void allow_osc_pt2pt(void) {
    static char *selection;
    mca_base_var_source_t source;
    int variable = mca_base_var_register("ompi", "osc", NULL, NULL, NULL, MCA_BASE_VAR_TYPE_STRING,
                                         NULL, 0, MCA_BASE_VAR_FLAG_SETTABLE, OPAL_INFO_LVL_2,
                                         MCA_BASE_VAR_SCOPE_ALL_EQ, &selection);
    if (variable < 0) return;
    if (mca_base_var_get_value(variable, NULL, &source, NULL) == OPAL_SUCCESS &&
        source == MCA_BASE_VAR_SOURCE_FILE && selection && selection[0] == '^') {
        char **names = opal_argv_split(selection + 1, ',');
        char *kept = calloc(strlen(selection) + 1, 1);
        for (char **name = names; kept && name && *name; name++)
            if (strcmp(*name, "pt2pt") != 0) strcat(strcat(kept, *kept ? "," : "^"), *name);
        char *entry;
        if (kept && strcmp(kept, selection) != 0 && asprintf(&entry, "OMPI_MCA_osc=%s", kept) >= 0)
            tl_add_to_environment(entry);
        free(kept);
        opal_argv_free(names);
    }
    mca_base_var_deregister(variable);
}

/* Where another component keeps a parameter. Null if there is none, or if the user has set it. */
static void *default_of(const char *framework, const char *component, const char *name) {
    int variable = mca_base_var_find("ompi", framework, component, name);
    mca_base_var_source_t source;
    void *value;
    if (variable < 0 || mca_base_var_get_value(variable, &value, &source, NULL) != OPAL_SUCCESS)
        return NULL;
    return source == MCA_BASE_VAR_SOURCE_DEFAULT ? value : NULL;
}

/* osc/rdma asks whether the BTLs reach each rank. Beside this PML it is no error if they do not. */
static void quieten_unreachable_btls(void) {
    bool *shown = default_of("bml", "r2", "show_unreach_errors");
    if (shown) *shown = false;
}

/* osc/pt2pt calls opal_progress while an accumulate waits for its lock. With several receives for
 * a window, it then starts on the next message, whose accumulates overtake the waiting one. With
 * one, that message stays in the engine until this one is done. */
void keep_accumulates_in_order(void) {
    unsigned *receives = default_of("osc", "pt2pt", "receive_count");
    if (receives) *receives = 1;
}

/* Without BTLs osc/rdma declines every window, and it alone makes MPI_Win_create work everywhere. A
 * failure here costs only those windows. */
void start_btls_for_windows(bool progress_threads) {
    if (!ALWAYS_STARTS_BTLS) mca_bml_base_init(progress_threads, adapter.threaded);
}

void prepare_for_windows(void) {
    if (HAS_OSC_PT2PT) allow_osc_pt2pt();
    quieten_unreachable_btls();
}
