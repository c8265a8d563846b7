/* The cases of one MPI test program, which runs those named on its command line. */
#ifndef HARNESS_H
#define HARNESS_H

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD all_ranks
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define CHECK_CLASS(call, expected) CHECK(class_of(call) == (expected))

#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }           \
    static void name(void)

/* `peer` is the other of ranks 0 and 1. */
extern int rank, size, peer;

/* MPI_COMM_WORLD, or with --session a communicator of the same ranks. */
extern MPI_Comm all_ranks;
MPI_Comm start_session(void);
void end_session(void);

/* Lengths on both sides of every change of protocol. */
enum { LARGE = 3 << 20 };
extern const int LENGTHS[12];

void add_case(const char *name, void (*run)(void));
_Noreturn void fail(const char *file, int line, const char *condition);
int class_of(int error);
int count_of(const MPI_Status *, MPI_Datatype);

/* `len` bytes that depend on `seed`, and a check for them. */
uint8_t *pattern(size_t len, unsigned seed);
bool has_pattern(const uint8_t *bytes, size_t len, unsigned seed);

/* A duplicate of the world that returns its errors. */
MPI_Comm forgiving_world(void);

/* MPI_Isend and its kin, and the calls that make persistent sends. */
typedef int Start(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

/* A buffer for buffered sends. */
void attach(int len);
void detach(void);

bool was_cancelled(const MPI_Status *);

/* The bytes of the blocks that the component has allocated since the first call, and not freed. */
void count_component_heap(void);
long component_heap(void);
/* The most periods, apart from the first, in which any one of those blocks has been lengthened. */
int end_heap_period(void);

uint32_t next_random(uint64_t *state);

#endif
