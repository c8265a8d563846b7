/* The yardstick's ping-pong at many sizes, on and just past each power of two and halfway to the
 * next, where a protocol switch would show. A case is named by its size in bytes.
 */
#define main yardstick_main
#include "yardstick.c"
#undef main

enum { MAX_SIZES = 64 };

static struct test_case sizes[MAX_SIZES];
static size_t count;

static void add_size(size_t bytes) {
    static char names[MAX_SIZES][24];
    snprintf(names[count], sizeof *names, "%zu", bytes);
    sizes[count] = (struct test_case){names[count], pingpong, bytes, 2 + 2000000 / (bytes + 1000)};
    count++;
}

int main(int argc, char **argv) {
    for (size_t bytes = 8; bytes < MAX_BYTES; bytes *= 2) {
        add_size(bytes);
        if (bytes >= 32) add_size(bytes + 8);
        if (bytes >= 16) add_size(bytes + bytes / 2);
    }
    add_size(MAX_BYTES);
    return run_cases(sizes, count, argc, argv);
}
