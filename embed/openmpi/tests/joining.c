/* Processes that join later. A case that spawns has its children run the same case. */
#define _GNU_SOURCE
#include "harness.h"

#include <dirent.h>
#include <limits.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

static MPI_Comm parents(void) {
    MPI_Comm comm;
    MPI_Comm_get_parent(&comm);
    return comm;
}

/* With APART set, the children cannot share memory with their parents. */
static MPI_Comm spawn(const char *name, int count, MPI_Comm from) {
    char program[4096] = {0};
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    int level;
    MPI_Query_thread(&level);
    char *words[] = {"--ipc", program, "--threads", (char *)name, NULL};
    if (level != MPI_THREAD_MULTIPLE) words[2] = words[3], words[3] = NULL;
    /* PMIx lets a client in only under the user number that it has outside. */
    char *unshared[] = {"--user", "--map-current-user", words[0], words[1], words[2], words[3], NULL};
    MPI_Comm children;
    bool apart = getenv("APART");
    MPI_Comm_spawn(apart ? "unshare" : program, apart ? unshared : words + 2, count, MPI_INFO_NULL,
                   0, from, &children, MPI_ERRCODES_IGNORE);
    return children;
}

/* The communicator with this job's parents, or with children that it starts now. */
static MPI_Comm meet(const char *name, int children) {
    return parents() != MPI_COMM_NULL ? parents() : spawn(name, children, WORLD);
}

/* Each member of an intercommunicator swaps a message with each of the other group. */
static void swap_with_all(MPI_Comm comm, int len) {
    int own, others;
    MPI_Comm_rank(comm, &own);
    MPI_Comm_remote_size(comm, &others);
    uint8_t *out, *in = malloc((size_t)len + 1), *bytes = pattern((size_t)len, (unsigned)own);
    MPI_Alloc_mem(len + 1, MPI_INFO_NULL, &out);
    memcpy(out, bytes, (size_t)len);
    MPI_Request sends[8];
    unsigned heard = 0;
    for (int to = 0; to < others; to++) MPI_Isend(out, len, MPI_BYTE, to, 3, comm, &sends[to]);
    for (int i = 0; i < others; i++) {
        MPI_Status status;
        MPI_Recv(in, len, MPI_BYTE, len % 2 ? i : MPI_ANY_SOURCE, 3, comm, &status);
        CHECK(has_pattern(in, (size_t)len, (unsigned)status.MPI_SOURCE));
        heard |= 1u << status.MPI_SOURCE;
    }
    CHECK(heard == (1u << others) - 1);
    MPI_Waitall(others, sends, MPI_STATUSES_IGNORE);
    MPI_Free_mem(out);
    free(in), free(bytes);
    MPI_Barrier(comm);
}

static void reduce_together(MPI_Comm between, bool is_child, int count) {
    MPI_Comm all;
    int own, members, *values = malloc((size_t)count * sizeof(int));
    MPI_Intercomm_merge(between, is_child, &all);
    MPI_Comm_rank(all, &own);
    MPI_Comm_size(all, &members);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < count; i++) values[i] = i + own;
        MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, all);
        for (int i = 0; i < count; i++)
            CHECK(values[i] == members * i + members * (members - 1) / 2);
        values[0] = own;
        MPI_Bcast(values, count, MPI_INT, members - 1, all);
        CHECK(values[0] == members - 1);
        MPI_Barrier(all);
    }
    MPI_Comm_free(&all);
    free(values);
}

CASE(spawned_jobs_talk) {
    bool is_child = parents() != MPI_COMM_NULL;
    MPI_Comm others = meet(__func__, 3), copy;
    for (int i = 0; i < LENGTH(LENGTHS); i++) swap_with_all(others, LENGTHS[i]);
    reduce_together(others, is_child, 1);
    reduce_together(others, is_child, 100000);
    /* A message that is never received goes with its communicator, whose context is used again. */
    for (int round = 0; round < 3; round++) {
        MPI_Comm_dup(others, &copy);
        swap_with_all(copy, 8);
        MPI_Send(&round, 1, MPI_INT, 0, 3, copy);
        MPI_Comm_free(&copy);
    }
    MPI_Comm_disconnect(&others);
}

/* The two children meet through their parent, and neither has spawned or accepted the other. */
CASE(first_sibling) {
    MPI_Comm pair, others;
    MPI_Intercomm_merge(parents(), 1, &pair);
    MPI_Intercomm_create(pair, 0, MPI_COMM_NULL, 0, 9, &others);
    swap_with_all(others, 70001);
    MPI_Comm_disconnect(&others);
    MPI_Comm_free(&pair);
    others = parents();
    MPI_Comm_disconnect(&others);
}

CASE(second_sibling) {
    MPI_Comm bridge, others;
    MPI_Intercomm_merge(parents(), 1, &bridge);
    MPI_Intercomm_create(WORLD, 0, bridge, 0, 9, &others);
    swap_with_all(others, 70001);
    MPI_Comm_disconnect(&others);
    MPI_Comm_free(&bridge);
    others = parents();
    MPI_Comm_disconnect(&others);
}

CASE(siblings_meet) {
    MPI_Comm first = spawn("first_sibling", 1, WORLD), pair, bridge, others;
    MPI_Intercomm_merge(first, 0, &pair);
    MPI_Comm second = spawn("second_sibling", 1, WORLD);
    MPI_Intercomm_merge(second, 0, &bridge);
    MPI_Intercomm_create(pair, 0, bridge, 1, 9, &others);
    swap_with_all(others, 70001);
    MPI_Comm_disconnect(&others);
    MPI_Comm_free(&pair), MPI_Comm_free(&bridge);
    MPI_Comm_disconnect(&first), MPI_Comm_disconnect(&second);
}

/* What this process holds: descriptors, and the mappings and pages of nameless shared memory. */
struct holdings {
    long descriptors, mappings, blocks;
};

static struct holdings holdings(void) {
    struct holdings now = {0};
    DIR *folder = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(folder)); now.descriptors++) {
        char name[64] = {0};
        struct stat file;
        if (readlinkat(dirfd(folder), entry->d_name, name, sizeof name - 1) > 0 &&
            strstr(name, "/memfd:") && fstatat(dirfd(folder), entry->d_name, &file, 0) == 0)
            now.blocks += file.st_blocks;
    }
    closedir(folder);
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[512]; fgets(line, sizeof line, maps);) now.mappings += !!strstr(line, "/memfd:");
    fclose(maps);
    return now;
}

static void make_calls(double seconds) {
    for (double end = MPI_Wtime() + seconds; MPI_Wtime() < end; usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, 1, WORLD, &(int){0}, MPI_STATUS_IGNORE);
}

/* What it holds once that has stopped changing. */
static struct holdings settled_holdings(void) {
    struct holdings before, now = holdings();
    do {
        before = now;
        make_calls(0.4);
        now = holdings();
    } while (memcmp(&before, &now, sizeof now) != 0);
    return now;
}

static void await_holdings(struct holdings most) {
    struct holdings now = {0};
    for (double end = MPI_Wtime() + 120; MPI_Wtime() < end; make_calls(0.02)) {
        now = holdings();
        if (now.descriptors <= most.descriptors && now.mappings <= most.mappings &&
            now.blocks <= most.blocks)
            return;
    }
    fprintf(stderr, "descriptors %ld to %ld, mappings %ld to %ld, blocks %ld to %ld\n",
            most.descriptors, now.descriptors, most.mappings, now.mappings, most.blocks,
            now.blocks);
    CHECK(!"what the disconnected peers cost is freed");
}

static void talk_and_disconnect(MPI_Comm others, bool is_child) {
    swap_with_all(others, 8);
    swap_with_all(others, 300001);
    reduce_together(others, is_child, 1);
    MPI_Comm_disconnect(&others);
}

CASE(spawned_for_a_round) {
    talk_and_disconnect(parents(), true);
}

/* Open MPI itself keeps some 80 KB of every job, so only the component's heap is counted. That may
 * grow once by a pooled buffer or a longer queue, so most tenths of the rounds must set no record.
 * A vector that gains an entry each round sets few, but doubles in three of them. */
CASE(rounds_of_spawning) {
    enum { FIRST = 8, MOST_GROWTH = 1 << 20 };
    const int rounds = getenv("ROUNDS") ? atoi(getenv("ROUNDS")) : 100, period = rounds / 10;
    struct holdings before = {0};
    long first_heap = 0, heap = 0;
    int level = 0;
    count_component_heap();
    for (int round = -FIRST; round < rounds; round++) {
        talk_and_disconnect(spawn("spawned_for_a_round", 1, WORLD), false);
        if (round == -1) {
            before = settled_holdings();
            first_heap = heap = component_heap();
            end_heap_period();
        }
        if (round < 0 || (round + 1) % period) continue;
        await_holdings(before);
        printf("after %d rounds the component holds %ld bytes\n", round + 1, component_heap());
        CHECK(end_heap_period() < 3);
        level += component_heap() <= heap;
        if (component_heap() > heap) heap = component_heap();
    }
    CHECK(heap > 0 && 2 * level > 10 && heap - first_heap < MOST_GROWTH);
}

static MPI_Comm meet_at(const char *port, bool is_child) {
    MPI_Comm others;
    (is_child ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, WORLD, &others);
    return others;
}

/* Both live on between their meetings. At times one keeps a communicator into the next. */
CASE(peers_meet_again) {
    /* Open MPI 5 may hang in its launcher if a port is used twice. */
    enum { ROUNDS = 12 };
    char ports[ROUNDS + 1][MPI_MAX_PORT_NAME] = {0};
    bool is_child = parents() != MPI_COMM_NULL;
    MPI_Comm others = meet(__func__, 1), kept = MPI_COMM_NULL;
    for (int i = 0; !is_child && i <= ROUNDS; i++) MPI_Open_port(MPI_INFO_NULL, ports[i]);
    MPI_Bcast(ports, sizeof ports, MPI_CHAR, is_child ? 0 : MPI_ROOT, others);
    swap_with_all(others, 300001);
    struct holdings connected = holdings();
    talk_and_disconnect(others, is_child);
    await_holdings((struct holdings){connected.descriptors - 1, LONG_MAX, LONG_MAX});
    struct holdings apart = settled_holdings();
    for (int round = 0; round < ROUNDS; round++) {
        others = meet_at(ports[round], is_child);
        swap_with_all(others, round % 2 ? 8 : 300001);
        if (kept != MPI_COMM_NULL) MPI_Comm_free(&kept);
        if (round % 4 == 1 + is_child)
            kept = others;
        else
            MPI_Comm_free(&others);
    }
    await_holdings(apart);
    talk_and_disconnect(meet_at(ports[ROUNDS], is_child), is_child);
}

/* The child is only a convenient second job: the two have disconnected before they join. */
CASE(sockets_join) {
    bool is_child = parents() != MPI_COMM_NULL;
    struct sockaddr_un place = {AF_UNIX, "meeting"};
    int own = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(is_child || (bind(own, (void *)&place, sizeof place) == 0 && listen(own, 1) == 0));
    MPI_Comm others = meet(__func__, 1);
    MPI_Comm_disconnect(&others);
    CHECK(!is_child || connect(own, (void *)&place, sizeof place) == 0);
    MPI_Comm_join(is_child ? own : accept(own, NULL, NULL), &others);
    talk_and_disconnect(others, is_child);
}

/* Two jobs of two launchers. The first to make the file accepts, and the other reads the port. */
CASE(jobs_find_each_other) {
    const char *name = getenv("PORT_FILE");
    char port[MPI_MAX_PORT_NAME] = {0};
    int accepts = 0;
    if (rank == 0) {
        MPI_Open_port(MPI_INFO_NULL, port);
        accepts = symlink(port, name) == 0;
        if (!accepts) memset(port, 0, sizeof port);
        CHECK(accepts || readlink(name, port, sizeof port - 1) > 0);
    }
    MPI_Bcast(&accepts, 1, MPI_INT, 0, WORLD);
    talk_and_disconnect(meet_at(port, !accepts), !accepts);
}

/* The child sends and ends, and does not disconnect. Its parent looks only afterwards. */
CASE(children_finalize_first) {
    bool is_child = parents() != MPI_COMM_NULL;
    MPI_Comm others = meet(__func__, 1);
    int child = getpid(), found = 0, done;
    if (is_child) {
        MPI_Send(&child, 1, MPI_INT, 0, 1, others);
        MPI_Send(&child, 1, MPI_INT, 0, 2, others);
        return;
    }
    MPI_Request requests[3];
    MPI_Status status;
    MPI_Comm_set_errhandler(others, MPI_ERRORS_RETURN);
    for (int i = 0; i < LENGTH(requests); i++)
        MPI_Irecv(NULL, 0, MPI_INT, i ? 0 : MPI_ANY_SOURCE, 9, others, &requests[i]);
    MPI_Recv(&child, 1, MPI_INT, 0, 1, others, MPI_STATUS_IGNORE);
    while (getpgid(child) >= 0) usleep(1000);
    make_calls(0.3);
    CHECK(MPI_Recv(&found, 1, MPI_INT, 0, 2, others, &status) == MPI_SUCCESS && found == child);
    CHECK(MPI_Iprobe(MPI_ANY_SOURCE, 1, others, &found, &status) == MPI_SUCCESS && !found);
    for (int i = 0; i < 2; i++) {
        CHECK(MPI_Test(&requests[i], &done, &status) == MPI_SUCCESS && !done);
        MPI_Cancel(&requests[i]);
        CHECK(MPI_Wait(&requests[i], &status) == MPI_SUCCESS && was_cancelled(&status));
    }
    CHECK_CLASS(MPI_Wait(&requests[2], &status), MPI_ERR_OTHER);
    CHECK_CLASS(MPI_Send(NULL, 0, MPI_INT, 0, 1, others), MPI_ERR_OTHER);
    MPI_Comm_free(&others);
}

/* It must come first, on three ranks, so that ranks 1 and 2 are not yet connected. */
CASE(a_port_reaches_a_late_receiver) {
    char port[MPI_MAX_PORT_NAME] = {0};
    MPI_Comm other;
    if (rank == 0) return;
    if (rank == 1) {
        MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Send(port, (int)strlen(port), MPI_CHAR, 2, 1, WORLD);
        CHECK(fclose(fopen("port-sent", "w")) == 0);
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
    } else {
        while (access("port-sent", F_OK) != 0) usleep(10000);
        usleep(200000);
        MPI_Recv(port, sizeof port, MPI_CHAR, 1, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
    }
    swap_with_all(other, 8);
    MPI_Comm_disconnect(&other);
}

/* The parent, two children and all three together. */
static MPI_Comm forgiving_family(const char *name) {
    MPI_Comm others = meet(name, 2), all;
    MPI_Intercomm_merge(others, parents() != MPI_COMM_NULL, &all);
    MPI_Comm_set_errhandler(all, MPI_ERRORS_RETURN);
    MPI_Barrier(all);
    return all;
}

/* The survivors do not finalize, which would wait for the dead. */
CASE(a_child_dies) {
    MPI_Comm all = forgiving_family(__func__);
    int own, sum = 0;
    MPI_Comm_rank(all, &own);
    if (own == 2) {
        for (int from = 0; from < 2; from++) MPI_Recv(NULL, 0, MPI_INT, from, 1, all, MPI_STATUS_IGNORE);
        raise(SIGKILL);
    }
    MPI_Send(NULL, 0, MPI_INT, 2, 1, all);
    CHECK_CLASS(MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, all), MPI_ERR_OTHER);
    CHECK_CLASS(MPI_Recv(&sum, 1, MPI_INT, 2, 1, all, MPI_STATUS_IGNORE), MPI_ERR_OTHER);
    CHECK(MPI_Sendrecv(&own, 1, MPI_INT, !own, 2, &sum, 1, MPI_INT, !own, 2, all,
                       MPI_STATUS_IGNORE) == MPI_SUCCESS && sum == !own);
    printf("member %d carried on\n", own);
    fflush(stdout);
    _exit(0);
}
