// The glue between the module `taglane` and the C library. It gets each array as the descriptor of
// the program's own, so the compiler has no reason to copy one. The descriptor's layout belongs to
// the Fortran compiler, so define TAGLANE_FORTRAN_BINDING as the quoted path of that one's header.

#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef TAGLANE_FORTRAN_BINDING
#include TAGLANE_FORTRAN_BINDING
#else
#include <ISO_Fortran_binding.h>
#endif

#include <taglane.h>

// One call of a subroutine. Once it has an error, the later steps make no call into the library, which
// could replace the message.
typedef struct {
    const char *name;
    int code;
    // What must be freed when it ends: at most a list for each of its buffers.
    void *allocations[2];
    int allocation_count;
} call_state;

// The module's `error stop`.
void taglane_fortran_stop(const char *name);

// The message becomes the library's last error, so that C sees it too, and so that
// taglane_thread_run takes it from a task to its caller.
__attribute__((cold, format(printf, 2, 3))) static void refuse(call_state *call, const char *format,
                                                               ...) {
    if (call->code) return;
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    call->code = taglane_error_set(TAGLANE_ERROR_INVALID, message);
}

// Room for `count` sizes, which lasts until the call ends.
static size_t *scratch(call_state *call, size_t count) {
    if (call->code) return NULL;
    size_t *room = calloc(count + 1, sizeof *room);
    if (!room) {
        refuse(call, "out of resources: no memory for a list of %zu entries", count);
        call->code = TAGLANE_ERROR_EXHAUSTED;
    }
    return call->allocations[call->allocation_count++] = room;
}

// As with Fortran's own `stat=`, an error stops a program that has not asked for its code.
static void finish(call_state *call, int *ierror) {
    while (call->allocation_count) free(call->allocations[--call->allocation_count]);
    if (ierror) {
        *ierror = call->code;
    } else if (call->code) {
        taglane_fortran_stop(call->name);
    }
}

// A size or a position as C counts it, from a number whose least value is `least`.
static size_t from_fortran(call_state *call, int64_t value, int least, const char *name) {
    if (value < least) refuse(call, "`%s` is %lld, and must be at least %d", name, (long long)value, least);
    return (size_t)value - (size_t)least;
}

static size_t to_fortran(call_state *call, size_t value, size_t limit, const char *name) {
    if (value <= limit) return value;
    refuse(call, "`%s` is %zu, which needs a 64-bit integer", name, value);
    return 0;
}
