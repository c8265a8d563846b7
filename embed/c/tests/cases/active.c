// Active messages.
#include "harness.h"

enum { ECHO, ECHOED = 2, MEDIUM = 4096 };

typedef struct {
    taglane_active active;
    int requests, replies;
} state;

// Sends back what came. A long payload goes to the second half of the source's window.
static void echo(void *context, const taglane_active_message *message) {
    state *own = context;
    bool is_long = message->offset != TAGLANE_NO_OFFSET;
    CHECK(message->source == left && message->argument_count == 2);
    CHECK(message->arguments[0] == (uint64_t)own->requests++);
    CHECK(message->len == message->arguments[1] && (!is_long || message->offset == 0));
    FAILS(taglane_comm_barrier(world), INVALID, "from a handler");
    FAILS(taglane_active_flush(own->active, FOREVER), INVALID, "from a handler");
    OK(taglane_active_reply(ECHOED, message->arguments, 2, message->payload, message->len,
                            is_long ? LARGE : TAGLANE_NO_OFFSET));
    FAILS(taglane_active_reply(ECHOED, NULL, 0, NULL, 0, TAGLANE_NO_OFFSET), INVALID, "already");
}

static void echoed(void *context, const taglane_active_message *message) {
    state *own = context;
    CHECK(message->source == right && message->arguments[0] == (uint64_t)own->replies++);
    CHECK(message->len == message->arguments[1]);
    CHECK(has_pattern(message->payload, message->len, rank));
    FAILS(taglane_active_reply(ECHO, NULL, 0, NULL, 0, TAGLANE_NO_OFFSET), INVALID, "a reply");
}

CASE(short_medium_and_long_requests_are_echoed) {
    const taglane_handler handlers[] = {[ECHO] = echo, [ECHOED] = echoed};
    const size_t lens[] = {0, MEDIUM, LARGE};
    unsigned char *bytes = pattern(LARGE, rank);
    taglane_window window;
    state own = {.requests = 0};
    OK(taglane_window_open(world, NULL, 2 * LARGE, &window));
    OK(taglane_active_open(world, handlers, LENGTH(handlers), &own, window, &own.active));
    FAILS(taglane_window_close(&window), INVALID, "active messages");
    for (size_t i = 0; i < LENGTH(lens); i++) {
        OK(taglane_active_request(own.active, right, ECHO, (uint64_t[]){i, lens[i]}, 2, bytes,
                                  lens[i], lens[i] > MEDIUM ? 0 : TAGLANE_NO_OFFSET));
    }
    OK(taglane_active_flush(own.active, FOREVER));
    CHECK(own.replies == 3);
    while (own.requests < 3) OK(taglane_active_wait(own.active, FOREVER));
    FAILS(taglane_active_wait(own.active, MILLISECOND), TIMEOUT, "");

#define REFUSED(handler, len, offset, words)                                                       \
    FAILS(taglane_active_request(own.active, right, handler, NULL, 0, bytes, len, offset),         \
          INVALID, words)
    REFUSED(256, 0, TAGLANE_NO_OFFSET, "handler 256");
    REFUSED(ECHO, MEDIUM + 1, TAGLANE_NO_OFFSET, "4097 bytes");
    REFUSED(ECHO, 1, 2 * LARGE, "outside");
    REFUSED(ECHO, 1, -1, "negative");
    FAILS(taglane_active_reply(ECHO, NULL, 0, NULL, 0, TAGLANE_NO_OFFSET), INVALID, "only a");
    OK(taglane_active_close(&own.active));
    OK(taglane_window_close(&window));
    free(bytes);
}

CASE(a_request_for_a_missing_handler_fails_on_both_ranks) {
    taglane_active active;
    OK(taglane_active_open(world, (taglane_handler[]){NULL}, 1, NULL, (taglane_window){0}, &active));
    if (rank == 0) {
        OK(taglane_active_request(active, 1, 0, NULL, 0, NULL, 0, TAGLANE_NO_OFFSET));
        FAILS(taglane_active_flush(active, 60000 * MILLISECOND), MISMATCH, "no handler 0");
        CHECK(taglane_error_rank() == 1);
    } else if (rank == 1) {
        FAILS(taglane_active_wait(active, FOREVER), INVALID, "no handler 0");
    }
    OK(taglane_active_close(&active));
}
