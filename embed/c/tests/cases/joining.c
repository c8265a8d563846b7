// Callback bootstraps, settings, and the end of a process.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

// An all-gather over the job's first worker.
static int gather(void *context, const void *mine, size_t len, void *all) {
    taglane_comm comm = *(taglane_comm *)context;
    for (int step = 0; step < size; step++) {
        int to = (rank + step) % size, from = (rank + size - step) % size;
        char *piece = (char *)all + (size_t)from * len;
        OK(taglane_sendrecv(comm, mine, len, to, 0, NULL, piece, len, from, 0, NULL, NULL));
    }
    return 0;
}

static taglane_worker_options with_settings(const char *const *settings) {
    return (taglane_worker_options){.struct_size = sizeof(taglane_worker_options),
                                    .settings = settings,
                                    .all_gather = gather,
                                    .context = &world,
                                    .rank = rank,
                                    .size = size};
}

CASE(a_callback_forms_a_job_with_its_own_settings) {
    const char *settings[] = {"TAGLANE_EAGER_LIMIT=1k", "TAGLANE_EAGER_LIMIT=100", NULL};
    taglane_worker_options options = with_settings(settings);
    taglane_counters counters = {.struct_size = sizeof counters};
    taglane_worker second;
    taglane_comm comm;
    unsigned char *out = pattern(500, rank), in[500];
    OK(taglane_worker_open(&options, &second));
    OK(taglane_worker_world(second, &comm));
    OK(taglane_sendrecv(comm, out, 500, right, 0, NULL, in, 500, left, 0, NULL, NULL));
    OK(taglane_worker_counters(second, NULL, &counters));
    CHECK(has_pattern(in, 500, left) && counters.rendezvous_bytes == 500);
    OK(taglane_worker_close(&second));
    free(out);
}

static const char *value_of(const char *name, const char *const *settings) {
    taglane_setting list[100];
    size_t count;
    OK(taglane_settings_list(settings, list, LENGTH(list), &count));
    CHECK(count <= LENGTH(list));
    while (count && strcmp(list[count - 1].name, name)) count--;
    CHECK(count && *list[count - 1].accepts && *list[count - 1].help);
    return list[count - 1].value;
}

CASE(settings_are_listed_with_the_values_that_a_worker_would_have) {
    const char *given[] = {"TAGLANE_EAGER_LIMIT= 2048", "TAGLANE_OFI_DOMAIN=eth7", NULL};
    const char *limit = value_of("TAGLANE_EAGER_LIMIT", given), *chosen = getenv("TAGLANE_TRANSPORTS");
    CHECK(!value_of("TAGLANE_EAGER_LIMIT", NULL) && !strcmp(limit, "2KiB"));
    CHECK(value_of("TAGLANE_EAGER_LIMIT", given) == limit);
    CHECK(!strcmp(value_of("TAGLANE_OFI_DOMAIN", given), "eth7"));
    CHECK(!chosen || !strcmp(value_of("TAGLANE_TRANSPORTS", NULL), chosen));

    taglane_setting few[2] = {{0}};
    size_t count, again;
    OK(taglane_settings_list(NULL, NULL, 0, &count));
    OK(taglane_settings_list(NULL, few, 1, &again));
    CHECK(count > 20 && again == count && few[0].name && !few[1].name);
    FAILS(taglane_settings_list(NULL, NULL, 1, &count), INVALID, "`list`");
    FAILS(taglane_settings_list(NULL, few, 1, NULL), INVALID, "`count`");
    given[0] = "TAGLANE_SPIN=soon";
    FAILS(taglane_settings_list(given, NULL, 0, &count), SETTINGS, "TAGLANE_SPIN");
}

CASE(a_wrong_setting_on_one_rank_fails_them_all) {
    const char *wrong[][2] = {
        {"TAGLANE_SPIN=soon", "TAGLANE_SPIN"},
        {"TAGLANE_STAT=1", "did you mean TAGLANE_STATS"},
        {"TAGLANE_STATS", "TAGLANE_NAME=VALUE"},
        {"STATS=1", "TAGLANE_NAME=VALUE"},
    };
    for (size_t i = 0; i < LENGTH(wrong); i++) {
        const char *settings[] = {rank == 1 ? wrong[i][0] : NULL, NULL};
        taglane_worker_options options = with_settings(settings);
        taglane_worker second;
        if (rank == 1) {
            FAILS(taglane_worker_open(&options, &second), SETTINGS, wrong[i][1]);
        } else {
            FAILS(taglane_worker_open(&options, &second), BOOTSTRAP, "rank 1 has a wrong setting");
        }
        CHECK(!second.id);
    }
}

static int gather_nothing(void *code, const void *mine, size_t len, void *all) {
    (void)mine, (void)len, (void)all;
    return *(int *)code;
}

CASE(a_wrong_callback_is_an_error) {
    int code = 42;
    taglane_worker second;
    taglane_worker_options options = with_settings(NULL);
    options.context = &code;
    options.all_gather = gather_nothing;
    FAILS(taglane_worker_open(&options, &second), BOOTSTRAP, "returned 42");
    code = 0;
    FAILS(taglane_worker_open(&options, &second), BOOTSTRAP, "in their place");
    options.rank = size;
    FAILS(taglane_worker_open(&options, &second), INVALID, "is not in a job");
    options.all_gather = NULL;
    FAILS(taglane_worker_open(&options, &second), INVALID, "`all_gather`");
}

enum { THREADS = 3 };
static pthread_barrier_t meeting;
static const void *pieces[THREADS];

static int gather_threads(void *number, const void *mine, size_t len, void *all) {
    pieces[*(int *)number] = mine;
    pthread_barrier_wait(&meeting);
    for (size_t i = 0; i < THREADS; i++) memcpy((char *)all + i * len, pieces[i], len);
    pthread_barrier_wait(&meeting);
    return 0;
}

static void *pass_number(void *number) {
    int mine = *(int *)number, from = (mine + 1) % THREADS, to = (mine + THREADS - 1) % THREADS, in;
    taglane_worker_options options = {.struct_size = sizeof options,
                                      .all_gather = gather_threads,
                                      .context = number,
                                      .rank = mine,
                                      .size = THREADS};
    taglane_worker own;
    taglane_comm comm;
    OK(taglane_worker_open(&options, &own));
    OK(taglane_worker_world(own, &comm));
    OK(taglane_send(comm, &mine, sizeof mine, to, 0, NULL));
    OK(taglane_recv(comm, &in, sizeof in, from, 0, NULL, NULL));
    CHECK(in == from);
    OK(taglane_worker_close(&own));
    return NULL;
}

SCRIPT(threads_are_ranks) {
    pthread_t threads[THREADS];
    int numbers[THREADS];
    CHECK(pthread_barrier_init(&meeting, NULL, THREADS) == 0);
    for (int i = 0; i < THREADS; i++) {
        numbers[i] = i;
        CHECK(pthread_create(&threads[i], NULL, pass_number, &numbers[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

static void finish(void) {
    OK(taglane_comm_barrier(world));
    OK(taglane_worker_close(&worker));
    if (rank == 0) puts("closed at exit");
}

SCRIPT(exits_leave_the_worker_alone) {
    join(NULL);
    OK(taglane_comm_barrier(world));
    int status;
    pid_t child = fork();
    if (child == 0) exit(EXIT_SUCCESS);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(atexit(finish) == 0);
    exit(EXIT_SUCCESS);
}
