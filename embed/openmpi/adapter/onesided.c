/* Keeping MPI's one-sided communication working on top of this PML. */
#include "adapter.h"

#include "ompi/proc/proc.h"
#include "ompi/win/win.h"
#include "opal/util/argv.h"

/* osc/rdma connects the BTLs by itself when it makes a window. Some BTLs emulate its atomics with
 * messages that the target must poll for, and nothing would wake a sleeping target. */
bool windows_need_polling(void) {
    const int predefined = 1; /* MPI_WIN_NULL */
    return ompi_mpi_windows.size - ompi_mpi_windows.number_free > predefined &&
           ompi_proc_local()->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_BML];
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
        if (kept && strcmp(kept, selection) != 0) setenv("OMPI_MCA_osc", kept, 0);
        free(kept);
        opal_argv_free(names);
    }
    mca_base_var_deregister(variable);
}

/* osc/rdma asks whether the BTLs reach each rank. Beside this PML it is no error if they do not. */
static void quieten_unreachable_btls(void) {
    int variable = mca_base_var_find("ompi", "bml", "r2", "show_unreach_errors");
    mca_base_var_source_t source;
    bool *shown;
    if (variable >= 0 && mca_base_var_get_value(variable, &shown, &source, NULL) == OPAL_SUCCESS &&
        source == MCA_BASE_VAR_SOURCE_DEFAULT)
        *shown = false;
}

void prepare_for_windows(void) {
    allow_osc_pt2pt();
    quieten_unreachable_btls();
}
