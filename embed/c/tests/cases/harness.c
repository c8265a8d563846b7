#include "harness.h"

taglane_worker worker;
taglane_comm world;
int rank, size, left, right;
const size_t LENGTHS[5] = {0, 8, 1000, 40000, LARGE};

static struct entry {
    const char *name;
    void (*run)(void);
    bool is_script;
} entries[128];
static size_t count;

void add(const char *name, void (*run)(void), bool is_script) {
    CHECK(count < LENGTH(entries));
    entries[count++] = (struct entry){name, run, is_script};
}

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: rank %d: failed: %s\n  last error: %s\n", file, line, rank, condition,
            taglane_error_message());
    exit(EXIT_FAILURE);
}

void join(const taglane_worker_options *options) {
    OK(taglane_worker_open(options, &worker));
    OK(taglane_worker_world(worker, &world));
    OK(taglane_comm_rank(world, &rank));
    OK(taglane_comm_size(world, &size));
    left = (rank + size - 1) % size;
    right = (rank + 1) % size;
}

static unsigned char byte_at(size_t index, int seed) {
    return (unsigned char)(index % 251 + index / 251 + (size_t)seed * 37);
}

unsigned char *pattern(size_t len, int seed) {
    unsigned char *bytes = malloc(len + 1);
    CHECK(bytes);
    for (size_t i = 0; i < len; i++) bytes[i] = byte_at(i, seed);
    return bytes;
}

bool has_pattern(const void *bytes, size_t len, int seed) {
    for (size_t i = 0; i < len; i++) {
        if (((const unsigned char *)bytes)[i] != byte_at(i, seed)) return false;
    }
    return true;
}

int main(int argc, char **argv) {
    int ran = 0;
    for (struct entry *entry = entries; entry < entries + count; entry++) {
        if (argc > 1 ? strcmp(entry->name, argv[1]) != 0 : entry->is_script) continue;
        if (!entry->is_script && !worker.id) join(NULL);
        entry->run();
        if (!entry->is_script) OK(taglane_comm_barrier(world));
        ran++;
    }
    CHECK(ran > 0);
    if (worker.id) OK(taglane_worker_close(&worker));
    if (rank == 0) printf("%d passed\n", ran);
    return EXIT_SUCCESS;
}
