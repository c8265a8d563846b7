/* What the wrappers round the libfabric REAL share. Each is one source file that includes this. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "broken rule: %s\n", #rule), abort()))
#define NEXT(name, version) ((__typeof__(&name))next(#name, version))

/* Points an object at a copy of its table, and keeps the provider's own in real_NAME. */
#define TABLE(type, name) static struct type *real_##name, our_##name
#define WRAP(table, name, ...)              \
    do {                                    \
        if (!real_##name) {                 \
            real_##name = table;            \
            our_##name = *table;            \
            __VA_ARGS__;                    \
        }                                   \
        table = &our_##name;                \
    } while (0)

static void *next(const char *name, const char *version) {
    void *library = dlopen(REAL, RTLD_NOW);
    REQUIRE(library);
    return dlvsym(library, name, version);
}

struct fi_info *fi_dupinfo(const struct fi_info *info) {
    return NEXT(fi_dupinfo, "FABRIC_1.3")(info);
}

void fi_freeinfo(struct fi_info *info) { NEXT(fi_freeinfo, "FABRIC_1.3")(info); }

const char *fi_strerror(int code) { return NEXT(fi_strerror, "FABRIC_1.0")(code); }
