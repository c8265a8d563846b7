// A rank that takes the steps in its argument, a letter each. Messages go just before each end, so
// that ranks first meet after all the steps before it.
//
//     T, t   open a worker, close it          f   fork a child that exits with a failure
//     M, m   start MPI, finalize it           x   rank 1 exits with 7, and the others go on
//     S      open a session of Open MPI 5, and finalize it
//     L      load the MPI in LATE_MPI as Julia does, start it and finalize it
//     e      leave the other steps to an exit handler

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <taglane.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

static const char *steps;
static taglane_worker worker;
static taglane_comm world;
static int rank, size;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "steps: %s\n", what);
    exit(EXIT_FAILURE);
}

static void check(int code) {
    require(code == TAGLANE_OK, taglane_error_message());
}

static void open_worker(void) {
    check(taglane_worker_open(NULL, &worker));
    check(taglane_worker_world(worker, &world));
    check(taglane_comm_rank(world, &rank));
    check(taglane_comm_size(world, &size));
}

static void close_worker(void) {
    for (int peer = 0; peer < size; peer++) {
        int theirs = -1;
        if (peer > rank) check(taglane_send(world, &rank, sizeof rank, peer, 0, NULL));
        if (peer != rank) check(taglane_recv(world, &theirs, sizeof theirs, peer, 0, NULL, NULL));
        if (peer < rank) check(taglane_send(world, &rank, sizeof rank, peer, 0, NULL));
        require(peer == rank || theirs == peer, "a message is wrong");
    }
    check(taglane_worker_close(&worker));
}

#ifdef WITH_MPI
static void finalize_mpi(void) {
    int mpi_rank, mpi_size, sum;
    MPI_Comm_rank(MPI_COMM_WORLD, &mpi_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &mpi_size);
    require(size == 0 || (mpi_rank == rank && mpi_size == size), "MPI has another job");
    MPI_Allreduce(&mpi_rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    require(sum == mpi_size * (mpi_size - 1) / 2, "MPI's sum is wrong");
    MPI_Finalize();
}
#endif

#if OMPI_MAJOR_VERSION >= 5
static void pass_session(void) {
    MPI_Session session;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Session_finalize(&session);
}
#endif

// With this flag the library's own dependencies come before all global names.
static void pass_late_mpi(void) {
    void *mpi = dlopen(getenv("LATE_MPI"), RTLD_LAZY | RTLD_GLOBAL | RTLD_DEEPBIND);
    require(mpi != NULL, "MPI cannot be loaded");
    int (*start)(int *, char ***) = dlsym(mpi, "MPI_Init");
    int (*finalize)(void) = dlsym(mpi, "MPI_Finalize");
    require(start(NULL, NULL) == 0 && finalize() == 0, "MPI has failed");
}

static void fork_failing_child(void) {
    pid_t child = fork();
    if (child == 0) exit(3);
    require(waitpid(child, NULL, 0) == child, "there is no child");
}

static void take_steps(void) {
    while (*steps) {
        switch (*steps++) {
        case 'T': open_worker(); break;
        case 't': close_worker(); break;
#ifdef WITH_MPI
        case 'M': MPI_Init(NULL, NULL); break;
        case 'm': finalize_mpi(); break;
#endif
#if OMPI_MAJOR_VERSION >= 5
        case 'S': pass_session(); break;
#endif
        case 'L': pass_late_mpi(); break;
        case 'f': fork_failing_child(); break;
        case 'e': return;
        case 'x':
            if (rank != 1) break;
            printf("rank 1 gives up");
            exit(7);
        default: require(0, "there is no such step");
        }
    }
    if (rank == 0 && size != 0) printf("%d ranks took every step\n", size);
    size = 0;
}

// It is registered before any worker opens, and so runs after the handlers that a worker adds.
static void take_late_steps(void) {
    if (steps[-1] == 'e') take_steps();
}

int main(int count, char **arguments) {
    require(count == 2 && *arguments[1], "usage: steps LETTERS");
    steps = arguments[1];
    atexit(take_late_steps);
    take_steps();
    return EXIT_SUCCESS;
}
