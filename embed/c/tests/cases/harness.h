// One test program. With no argument it runs every CASE on one worker, and with a name it runs that
// CASE or SCRIPT. They work on any number of ranks from two up, unless they say otherwise.
#ifndef HARNESS_H
#define HARNESS_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <taglane.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define MILLISECOND INT64_C(1000000)
#define FOREVER TAGLANE_FOREVER

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == TAGLANE_OK)
// The call gives this error, with a message that contains `words`.
#define FAILS(call, code, words)                                                                   \
    CHECK((call) == TAGLANE_ERROR_##code && strstr(taglane_error_message(), words))
#define OPTIONS(...) (&(taglane_options){.struct_size = sizeof(taglane_options), __VA_ARGS__})
#define ACCESS(...) ((taglane_access){.struct_size = sizeof(taglane_access), __VA_ARGS__})
#define LAYOUT(...) (&(taglane_layout){.struct_size = sizeof(taglane_layout), __VA_ARGS__})
#define SIZES(...) ((const size_t[]){__VA_ARGS__})

#define ENTRY(name, is_script)                                                                     \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add(#name, name, is_script); }     \
    static void name(void)
#define CASE(name) ENTRY(name, false)
// It needs a job of its own, and opens its own worker.
#define SCRIPT(name) ENTRY(name, true)

extern taglane_worker worker;
extern taglane_comm world;
extern int rank, size, left, right;

// Lengths on both sides of the eager limits.
enum { LARGE = 600000 };
extern const size_t LENGTHS[5];

void add(const char *name, void (*run)(void), bool is_script);
__attribute__((noreturn)) void fail(const char *file, int line, const char *condition);

// Opens `worker`, and sets the variables above.
void join(const taglane_worker_options *options);

// `len` allocated bytes that depend on `seed`, and a check for them.
unsigned char *pattern(size_t len, int seed);
bool has_pattern(const void *bytes, size_t len, int seed);

#endif
