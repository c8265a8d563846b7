/* Jobs that must end, and say why. */
#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>
#include <signal.h>

/* Stands in for an Open MPI that was configured otherwise: GROWN_CLASS names a class, whose
 * instances then seem longer. Their length is the eighth word of opal_class_t. */
__attribute__((constructor)) static void grow_class(void) {
    const char *name = getenv("GROWN_CLASS");
    if (name) ((size_t *)dlsym(RTLD_DEFAULT, name))[7] += 16;
}

CASE(fatal_window_error) {
    MPI_Win window;
    MPI_Win_create(&peer, sizeof peer, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_name(window, "cells");
    MPI_Win_lock(MPI_LOCK_SHARED, size, 0, window);
}

CASE(fatal_file_error) {
    MPI_File file;
    MPI_File_open(WORLD, "data", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    MPI_File_set_size(file, -1);
}

/* The last rank dies, and the others wait for it. Their error is fatal, or they abort for it. */
static void outlive_last_rank(MPI_Comm comm) {
    MPI_Barrier(comm);
    if (rank == size - 1) raise(SIGKILL);
    MPI_Recv(NULL, 0, MPI_INT, size - 1, 1, comm, MPI_STATUS_IGNORE);
    MPI_Abort(WORLD, 1);
}

CASE(death_is_fatal) {
    outlive_last_rank(WORLD);
}

CASE(death_is_handled) {
    outlive_last_rank(forgiving_world());
}
