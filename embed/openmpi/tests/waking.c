/* A thread that sleeps is woken by the thread that ends its wait, on two ranks. A seccomp filter
 * stops the main thread at ppoll, in which the component sleeps, so nothing depends on time. */
#define _GNU_SOURCE
#include "harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* What the other thread does just as the main one falls asleep, and whether that would wake it. */
static void (*_Atomic interruption)(void);
static _Atomic bool was_woken;
static _Atomic int listener = -1;

static void *supervise(void *unused) {
    while (listener < 0) usleep(1000);
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) continue;
        const struct timespec *limit = (void *)(uintptr_t)call.data.args[2];
        if (interruption && (limit->tv_sec || limit->tv_nsec)) { /* Otherwise it only looks. */
            interruption();
            interruption = NULL;
            was_woken = poll((void *)(uintptr_t)call.data.args[0], call.data.args[1], 0) > 0;
        }
        struct seccomp_notif_resp go_on = {call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &go_on);
    }
    return unused;
}

/* The other thread starts first, so that it does not inherit the filter. */
static void intercept_sleeps(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ppoll, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, supervise, NULL));
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
                       &(struct sock_fprog){LENGTH(rules), rules});
    CHECK(listener >= 0);
}

static void arrange(void (*action)(void)) {
    was_woken = false;
    interruption = action;
}

#define CHECK_WAKES(call, by) (arrange(by), (call), CHECK(was_woken))

enum { AWAITED = 1, ASK, LAST };
static MPI_Request awaited, other;

static void send_to_itself(void) {
    MPI_Send(NULL, 0, MPI_INT, 0, AWAITED, MPI_COMM_SELF);
}

static void receive_from_itself(void) {
    MPI_Irecv(NULL, 0, MPI_INT, 0, AWAITED, MPI_COMM_SELF, &other);
}

static void cancel(void) {
    MPI_Cancel(&awaited);
}

static void complete(void) {
    MPI_Grequest_complete(awaited);
}

/* Takes the awaited message from the transport, on the way to a later one. */
static void receive_past(void) {
    MPI_Sendrecv(NULL, 0, MPI_INT, peer, ASK, NULL, 0, MPI_INT, peer, LAST, WORLD,
                 MPI_STATUS_IGNORE);
}

static int query(void *state, MPI_Status *status) {
    (void)state;
    return MPI_Status_set_cancelled(status, 0);
}

static int release(void *state) {
    return (void)state, MPI_SUCCESS;
}

static int withdraw(void *state, int ended) {
    return (void)state, (void)ended, MPI_SUCCESS;
}

CASE(threads_wake_each_other) {
    const MPI_Comm self = MPI_COMM_SELF;
    MPI_Status status;
    MPI_Message message;
    int index;
    for (int round = 0; rank == 1 && round < 2; round++) {
        MPI_Recv(NULL, 0, MPI_INT, peer, ASK, WORLD, &status);
        MPI_Send(NULL, 0, MPI_INT, peer, AWAITED, WORLD);
        MPI_Send(NULL, 0, MPI_INT, peer, LAST, WORLD);
    }
    if (rank == 1) return;
    intercept_sleeps();
    CHECK_WAKES(MPI_Recv(NULL, 0, MPI_INT, 0, AWAITED, self, &status), send_to_itself);
    CHECK_WAKES(MPI_Mprobe(0, AWAITED, self, &message, &status), send_to_itself);
    MPI_Mrecv(NULL, 0, MPI_INT, &message, &status);
    CHECK_WAKES(MPI_Ssend(NULL, 0, MPI_INT, 0, AWAITED, self), receive_from_itself);
    MPI_Wait(&other, &status);
    MPI_Irecv(NULL, 0, MPI_INT, peer, AWAITED, WORLD, &awaited);
    CHECK_WAKES(MPI_Waitall(1, &awaited, &status), cancel);
    MPI_Grequest_start(query, release, withdraw, NULL, &awaited);
    CHECK_WAKES(MPI_Waitany(1, &awaited, &index, &status), complete);
    CHECK_WAKES(MPI_Recv(NULL, 0, MPI_INT, peer, AWAITED, WORLD, &status), receive_past);
    CHECK_WAKES(MPI_Probe(peer, AWAITED, WORLD, &status), receive_past);
    MPI_Recv(NULL, 0, MPI_INT, peer, AWAITED, WORLD, &status);
}
