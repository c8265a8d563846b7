// Workers that are left open at exit, and members that fail or leave in a collective call.
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

CASE(a_wrong_window_on_one_rank_fails_them_all) {
    char memory[8];
    taglane_window window;
    int code = taglane_window_open(world, memory, rank == 1 ? SIZE_MAX : sizeof memory, &window);
    CHECK(code == (rank == 1 ? TAGLANE_ERROR_INVALID : TAGLANE_ERROR_EXHAUSTED));
    CHECK(strstr(taglane_error_message(), "any memory"));
}

CASE(different_collective_calls_are_a_mismatch) {
    taglane_comm comm, copy;
    OK(taglane_comm_duplicate(world, &comm));
    FAILS(rank == 1 ? taglane_comm_barrier(comm) : taglane_comm_duplicate(comm, &copy), MISMATCH,
          "a barrier");
    OK(taglane_comm_barrier(world));
    OK(taglane_comm_free(&comm));
}

// The child's exit must not close the parent's worker, and the parent's must deliver its send.
SCRIPT(an_exit_delivers_queued_sends) {
    join(NULL);
    unsigned char *bytes = pattern(LARGE, rank);
    if (rank == 1) {
        int status;
        taglane_request request;
        OK(taglane_isend(world, bytes, LARGE, 0, 1, NULL, &request));
        pid_t child = fork();
        if (child == 0) exit(EXIT_SUCCESS);
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        OK(taglane_send(world, NULL, 0, 0, 2, NULL));
        exit(EXIT_SUCCESS);
    }
    OK(taglane_recv(world, NULL, 0, 1, 2, NULL, NULL));
    usleep(300000);
    OK(taglane_recv(world, bytes, LARGE, 1, 1, NULL, NULL));
    CHECK(has_pattern(bytes, LARGE, 1));
    FAILS(taglane_recv(world, NULL, 0, 1, 3, NULL, NULL), PEER_GONE, "shut down");
    free(bytes);
}

SCRIPT(an_exit_delivers_a_send_from_the_frame_that_calls_it) {
    taglane_request request;
    int value = 7;
    join(NULL);
    if (rank == 1) {
        const taglane_options *synchronous = OPTIONS(.mode = TAGLANE_MODE_SYNCHRONOUS);
        OK(taglane_isend(world, &value, sizeof value, 0, 1, synchronous, &request));
        exit(EXIT_SUCCESS);
    }
    usleep(300000);
    OK(taglane_recv(world, &value, sizeof value, 1, 1, NULL, NULL));
    FAILS(taglane_recv(world, NULL, 0, 1, 3, NULL, NULL), PEER_GONE, "shut down");
}

// Rank 0 waits for rank 1, which stays out of the barrier until rank 0 has left it. Three ranks.
SCRIPT(a_failing_exit_ends_a_collective_call) {
    taglane_comm pair;
    join(NULL);
    OK(taglane_comm_split(world, rank / 2, 0, &pair));
    if (rank == 2) exit(7);
    if (rank == 0) FAILS(taglane_comm_barrier(world), PEER_GONE, "2 is gone: it exited with a fail");
    OK(taglane_comm_barrier(pair));
}

SCRIPT(an_exit_leaves_an_ended_stack_alone) {
    unsigned char bytes[LARGE] = {0};
    taglane_request request;
    join(NULL);
    OK(taglane_isend(world, bytes, LARGE, rank, 1, NULL, &request));
    // The harness closes only a worker that it knows of.
    worker.id = 0;
}

static void exit_now(int number) {
    (void)number;
    exit(7);
}

static void *exit_soon(void *unused) {
    usleep(100000);
    exit(7);
    return unused;
}

static void wait_for_ever(void) {
    taglane_recv(world, NULL, 0, rank, 1, NULL, NULL);
    CHECK(!"the receive returned");
}

SCRIPT(an_exit_inside_a_call_is_safe) {
    join(NULL);
    signal(SIGALRM, exit_now);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100000}, NULL) == 0);
    wait_for_ever();
}

SCRIPT(an_exit_on_another_thread_is_safe) {
    pthread_t thread;
    join(NULL);
    CHECK(pthread_create(&thread, NULL, exit_soon, NULL) == 0);
    wait_for_ever();
}

SCRIPT(a_worker_with_options_opens) {
    join(&(taglane_worker_options){.struct_size = sizeof(taglane_worker_options)});
}
