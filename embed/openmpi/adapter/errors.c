/* Printing the cause of a fatal error. Open MPI sends its own text to mpirun as a message, which
 * the abort that follows can overtake. What a rank writes to stderr is not lost. */
#include "adapter.h"

#include "ompi/errhandler/errcode.h"
#include "ompi/file/file.h"
#include "ompi/win/win.h"

/* The functions that Open MPI gave MPI_ERRORS_ARE_FATAL. */
static ompi_errhandler_t original;

/* Open MPI passes a handler the name of the call that failed, as its first optional argument. */
#define FATAL_HANDLER(function, Handle, kind, name)                                                \
    static void function(Handle *handle, int *code, ...) {                                         \
        va_list arguments;                                                                         \
        va_start(arguments, code);                                                                 \
        const char *call = va_arg(arguments, const char *);                                        \
        va_end(arguments);                                                                         \
        print_fatal(call, kind, handle && *handle ? (*handle)->name : NULL, code);                 \
        original.function(handle, code, call, NULL);                                               \
    }

static void print_fatal(const char *call, const char *kind, const char *name, const int *code) {
    const char *cause = code ? ompi_mpi_errnum_get_string(*code) : NULL;
    fprintf(stderr, "taglane: rank %u: fatal error in %s on %s \"%s\": %s\n",
            OMPI_PROC_MY_NAME->vpid, call ? call : "an MPI call", kind, name ? name : "",
            cause ? cause : "unknown error");
}

FATAL_HANDLER(eh_comm_fn, MPI_Comm, "communicator", c_name)
FATAL_HANDLER(eh_win_fn, MPI_Win, "window", w_name)
FATAL_HANDLER(eh_file_fn, MPI_File, "file", f_filename)

void explain_fatal_errors(void) {
    ompi_errhandler_t *fatal = &ompi_mpi_errors_are_fatal.eh;
    if (fatal->eh_comm_fn == eh_comm_fn) return;
    original = *fatal;
    fatal->eh_comm_fn = eh_comm_fn;
    fatal->eh_win_fn = eh_win_fn;
    fatal->eh_file_fn = eh_file_fn;
}

/* A program that handles its errors may truncate on purpose, so it is told nothing. */
void explain_truncation(const struct request *request) {
    const ompi_communicator_t *comm = request->super.req_mpi_object.comm;
    const struct tl_result *result = &request->op.result;
    char origin[32] = "in a collective call";
    if (comm->error_handler != MPI_ERRORS_ARE_FATAL) return;
    if (result->tag >= 0) snprintf(origin, sizeof origin, "with tag %d", result->tag);
    fprintf(stderr,
            "taglane: rank %u: a message of %zu bytes from rank %d %s does not fit a buffer of "
            "%zu bytes\n",
            OMPI_PROC_MY_NAME->vpid, result->len, result->source, origin, request->op.len);
}
