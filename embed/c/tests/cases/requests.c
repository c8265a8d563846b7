// Waits, cancels and persistent requests.
#include "harness.h"

// Messages to this rank itself, so that a case decides when each receive completes.
static void send_to_self(int tag) { OK(taglane_send(world, &tag, sizeof tag, rank, tag, NULL)); }

CASE(waits_for_any_and_some_report_each_completion_once) {
    int in[5] = {0};
    taglane_request requests[5] = {{0}};
    taglane_status statuses[5];
    size_t index, completed, indices[5];
    for (int i = 1; i < 4; i++) {
        OK(taglane_irecv(world, &in[i], sizeof *in, rank, i, NULL, &requests[i]));
    }
    OK(taglane_recv_init(world, &in[4], sizeof *in, rank, 4, NULL, &requests[4]));
    OK(taglane_start(requests[4]));
    FAILS(taglane_wait_any(requests, 5, TAGLANE_NOW, &index, NULL), TIMEOUT, "");
    FAILS(taglane_wait_some(requests, 5, MILLISECOND, &completed, indices, NULL), TIMEOUT, "");
    CHECK(index == 5 && completed == 0);

    send_to_self(2);
    OK(taglane_wait_any(requests, 5, FOREVER, &index, statuses));
    CHECK(index == 2 && in[2] == 2 && statuses[0].tag == 2 && !requests[2].id);

    send_to_self(1);
    send_to_self(4);
    FAILS(taglane_wait_all(requests, 5, 5 * MILLISECOND, statuses), TIMEOUT, "");
    OK(taglane_wait_some(requests, 5, FOREVER, &completed, indices, statuses));
    CHECK(completed == 2 && indices[0] == 1 && indices[1] == 4 && statuses[1].tag == 4);
    CHECK(!requests[1].id && requests[4].id);

    send_to_self(3);
    int code;
    do code = taglane_wait(&requests[3], TAGLANE_NOW, NULL);
    while (code == TAGLANE_ERROR_TIMEOUT);
    CHECK(code == TAGLANE_OK && in[3] == 3);

    OK(taglane_wait_any(requests, 5, FOREVER, &index, NULL));
    OK(taglane_wait_some(requests, 5, FOREVER, &completed, indices, NULL));
    CHECK(index == 5 && completed == 0);
    OK(taglane_wait_all(NULL, 0, FOREVER, NULL));
    OK(taglane_request_free(&requests[4]));
}

CASE(a_wait_for_all_gives_each_error_in_its_status) {
    int whole;
    char too_short;
    taglane_request requests[3] = {{0}};
    taglane_status statuses[3];
    OK(taglane_irecv(world, &too_short, 1, rank, 1, NULL, &requests[0]));
    OK(taglane_irecv(world, &whole, sizeof whole, rank, 2, NULL, &requests[2]));
    send_to_self(1);
    send_to_self(2);
    FAILS(taglane_wait_all(requests, 3, FOREVER, statuses), TRUNCATED, "with tag 1");
    CHECK(statuses[0].error == TAGLANE_ERROR_TRUNCATED && statuses[0].len == sizeof(int));
    CHECK(statuses[1].error == TAGLANE_OK && statuses[1].source == TAGLANE_NULL_RANK);
    CHECK(statuses[2].error == TAGLANE_OK && whole == 2 && !requests[0].id && !requests[2].id);
}

CASE(unmatched_sends_and_receives_can_be_cancelled) {
    taglane_request requests[2];
    taglane_status statuses[2];
    const taglane_options *synchronous = OPTIONS(.mode = TAGLANE_MODE_SYNCHRONOUS);
    OK(taglane_irecv(world, NULL, 0, left, 1, NULL, &requests[0]));
    OK(taglane_isend(world, NULL, 0, right, 2, synchronous, &requests[1]));
    OK(taglane_cancel(requests[0]));
    OK(taglane_cancel(requests[1]));
    OK(taglane_wait_all(requests, 2, FOREVER, statuses));
    CHECK(statuses[0].cancelled && statuses[1].cancelled);
    OK(taglane_comm_barrier(world));
    FAILS(taglane_probe(world, left, 2, TAGLANE_NOW, NULL), TIMEOUT, "");
}

CASE(freed_requests_go_on) {
    unsigned char *out = pattern(LARGE, rank), *in = malloc(LARGE);
    int value = 0;
    taglane_request request;
    OK(taglane_isend(world, out, LARGE, right, 1, NULL, &request));
    OK(taglane_request_free(&request));
    OK(taglane_recv(world, in, LARGE, left, 1, NULL, NULL));
    CHECK(has_pattern(in, LARGE, left) && !request.id);
    OK(taglane_comm_barrier(world));
    free(in);
    free(out);

    // It takes its message, and does not pass it on from memory that may have been freed.
    OK(taglane_recv_init(world, &value, sizeof value, rank, 7, NULL, &request));
    OK(taglane_start(request));
    OK(taglane_request_free(&request));
    send_to_self(7);
    FAILS(taglane_probe(world, rank, 7, 5 * MILLISECOND, NULL), TIMEOUT, "");
    CHECK(value == 7);
}

CASE(persistent_requests_restart_after_a_completion_or_a_cancel) {
    for (size_t i = 1; i < LENGTH(LENGTHS); i++) {
        size_t len = LENGTHS[i];
        unsigned char *out = malloc(len), *in = malloc(len);
        taglane_request pair[2];
        taglane_status statuses[2];
        OK(taglane_send_init(world, out, len, right, 8, NULL, &pair[0]));
        OK(taglane_recv_init(world, in, len, left, 8, NULL, &pair[1]));

        OK(taglane_start(pair[1]));
        FAILS(taglane_start(pair[1]), ACTIVE, "active");
        FAILS(taglane_start_all(pair, 2), ACTIVE, "active");
        OK(taglane_cancel(pair[1]));
        OK(taglane_wait(&pair[1], FOREVER, statuses));
        CHECK(statuses[0].cancelled);
        OK(taglane_comm_barrier(world));

        for (int step = 0; step < 5; step++) {
            memset(out, step * size + rank, len);
            OK(taglane_start_all(pair, 2));
            OK(taglane_wait_all(pair, 2, FOREVER, statuses));
            CHECK(in[0] == step * size + left && in[len - 1] == in[0] && statuses[1].len == len);
        }
        OK(taglane_request_free(&pair[0]));
        OK(taglane_request_free(&pair[1]));
        free(in);
        free(out);
    }
}

CASE(many_requests_wait_together) {
    enum { COUNT = 5000 };
    static int in[COUNT], out[COUNT];
    static taglane_request requests[2 * COUNT];
    for (int i = 0; i < COUNT; i++) {
        out[i] = i * size + rank;
        OK(taglane_irecv(world, &in[i], sizeof *in, left, i, NULL, &requests[2 * i]));
        OK(taglane_isend(world, &out[i], sizeof *out, right, i, NULL, &requests[2 * i + 1]));
    }
    OK(taglane_wait_all(requests, LENGTH(requests), FOREVER, NULL));
    for (int i = 0; i < COUNT; i++) CHECK(in[i] == i * size + left);
}

// Its allocations are counted from outside.
SCRIPT(a_warm_loop) {
    int in, out = 1;
    size_t completed, indices[2];
    taglane_request persistent[2], once[2];
    join(NULL);
    OK(taglane_recv_init(world, &in, sizeof in, left, 0, NULL, &persistent[0]));
    OK(taglane_send_init(world, &out, sizeof out, right, 0, NULL, &persistent[1]));
    for (int steps = atoi(getenv("STEPS")); steps > 0; steps--) {
        OK(taglane_start_all(persistent, 2));
        OK(taglane_wait_all(persistent, 2, FOREVER, NULL));
        OK(taglane_send(world, &out, sizeof out, right, 1, NULL));
        OK(taglane_recv(world, &in, sizeof in, left, 1, NULL, NULL));
        FAILS(taglane_probe(world, left, 3, TAGLANE_NOW, NULL), TIMEOUT, "");
        OK(taglane_irecv(world, &in, sizeof in, left, 2, NULL, &once[0]));
        OK(taglane_isend(world, &out, sizeof out, right, 2, NULL, &once[1]));
        do OK(taglane_wait_some(once, 2, FOREVER, &completed, indices, NULL));
        while (completed > 0);
    }
}
