// Preloaded into Open MPI's launcher, this pauses its main thread as a loaded host might: after PMIx
// has queued an answer to a rank, and before it has noted that the rank is finalizing.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void event_active(void *event, int result, short calls) {
    void (*activate)(void *, int, short) = dlsym(RTLD_NEXT, "event_active");
    activate(event, result, calls);
    if (getenv("PMIX_RANK") || gettid() != getpid()) return;
    // The answer comes from a callback, which has no exported name.
    Dl_info caller;
    if (!dladdr(__builtin_return_address(0), &caller) || caller.dli_sname) return;
    if (strstr(caller.dli_fname, "libpmix")) usleep(100000);
}
