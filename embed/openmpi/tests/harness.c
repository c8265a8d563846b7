#include "harness.h"

int rank, size, peer;
MPI_Comm all_ranks = MPI_COMM_WORLD;
const int LENGTHS[] = {0, 1, 8, 57, 1000, 4096, 4097, 20000, 65536, 65537, 300001, LARGE};

static struct {
    const char *name;
    void (*run)(void);
} cases[128];
static int case_count;
static const char *running = "";

void add_case(const char *name, void (*run)(void)) {
    if (case_count == LENGTH(cases)) abort();
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "rank %d, %s, %s:%d: %s does not hold\n", rank, running, file, line, condition);
    MPI_Abort(WORLD, 1);
    abort();
}

int class_of(int error) {
    int class;
    MPI_Error_class(error, &class);
    return class;
}

int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static uint8_t pattern_at(size_t at, unsigned seed) {
    return (uint8_t)(((uint32_t)at + seed * 7919u) * 2654435761u >> 24);
}

uint8_t *pattern(size_t len, unsigned seed) {
    uint8_t *bytes = malloc(len + 1);
    CHECK(bytes);
    for (size_t at = 0; at < len; at++) bytes[at] = pattern_at(at, seed);
    return bytes;
}

bool has_pattern(const uint8_t *bytes, size_t len, unsigned seed) {
    for (size_t at = 0; at < len; at++)
        if (bytes[at] != pattern_at(at, seed)) return false;
    return true;
}

MPI_Comm forgiving_world(void) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return comm;
}

void attach(int len) {
    MPI_Buffer_attach(malloc(len), len);
}

void detach(void) {
    void *buffer;
    int len;
    MPI_Buffer_detach(&buffer, &len);
    memset(buffer, 0, len);
    free(buffer);
}

bool was_cancelled(const MPI_Status *status) {
    int cancelled;
    MPI_Test_cancelled(status, &cancelled);
    return cancelled;
}

uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33);
}

/* cases [--serialized | --threads | --session] NAME... */
int main(int argc, char **argv) {
    int wanted = MPI_THREAD_SINGLE, provided;
    if (argc > 1 && strcmp(argv[1], "--serialized") == 0) wanted = MPI_THREAD_SERIALIZED;
    if (argc > 1 && strcmp(argv[1], "--threads") == 0) wanted = MPI_THREAD_MULTIPLE;
    bool has_session = argc > 1 && strcmp(argv[1], "--session") == 0;
    if (has_session)
        WORLD = start_session(), provided = wanted;
    else
        MPI_Init_thread(&argc, &argv, wanted, &provided);
    CHECK(provided == wanted);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    peer = rank ^ 1;
    for (int i = 1 + (wanted != MPI_THREAD_SINGLE || has_session); i < argc; i++) {
        int found = 0;
        running = argv[i];
        while (found < case_count && strcmp(cases[found].name, running) != 0) found++;
        CHECK(found < case_count);
        /* Such a case comes first, and needs ranks that have not connected. */
        if (strncmp(running, "unconnected_", 12) != 0) MPI_Barrier(WORLD);
        cases[found].run();
        if (rank == 0) printf("finished %s\n", running);
        fflush(stdout);
    }
    if (has_session)
        end_session();
    else
        MPI_Finalize();
    return 0;
}
