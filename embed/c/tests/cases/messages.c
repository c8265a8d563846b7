// Sends, receives, probes and communicators.
#include "harness.h"

CASE(every_mode_delivers_every_length) {
    for (int mode = TAGLANE_MODE_STANDARD; mode <= TAGLANE_MODE_READY; mode++) {
        for (size_t i = 0; i < LENGTH(LENGTHS); i++) {
            size_t len = LENGTHS[i];
            unsigned char *out = pattern(len, rank), *in = malloc(len + 1);
            taglane_request receive;
            taglane_status status;
            OK(taglane_irecv(world, in, len + 1, TAGLANE_ANY, TAGLANE_ANY, NULL, &receive));
            OK(taglane_comm_barrier(world));
            OK(taglane_send(world, out, len, right, TAGLANE_MAX_TAG, OPTIONS(.mode = mode)));
            free(out);
            OK(taglane_wait(&receive, FOREVER, &status));
            CHECK(status.source == left && status.tag == TAGLANE_MAX_TAG && status.len == len);
            CHECK(status.error == TAGLANE_OK && !status.cancelled && !receive.id);
            CHECK(has_pattern(in, len, left));
            free(in);
        }
    }
}

CASE(a_synchronous_send_waits_and_a_buffered_one_does_not) {
    unsigned char *out = pattern(LARGE, rank), *in = malloc(LARGE);
    taglane_request send;
    OK(taglane_isend(world, NULL, 0, right, 1, OPTIONS(.mode = TAGLANE_MODE_SYNCHRONOUS), &send));
    OK(taglane_send(world, out, LARGE, right, 2, OPTIONS(.mode = TAGLANE_MODE_BUFFERED)));
    memset(out, 0, LARGE);
    FAILS(taglane_wait(&send, 5 * MILLISECOND, NULL), TIMEOUT, "deadline");
    OK(taglane_comm_barrier(world));
    OK(taglane_recv(world, NULL, 0, left, 1, NULL, NULL));
    OK(taglane_recv(world, in, LARGE, left, 2, NULL, NULL));
    OK(taglane_wait(&send, FOREVER, NULL));
    CHECK(has_pattern(in, LARGE, left));
    free(in);
    free(out);
}

CASE(a_truncated_receive_sets_its_status_and_stays_in_its_buffer) {
    for (size_t i = 1; i < LENGTH(LENGTHS); i++) {
        size_t len = LENGTHS[i];
        unsigned char *out = pattern(len, rank), *in = calloc(len, 1);
        taglane_status status;
        int code =
            taglane_sendrecv(world, out, len, right, 3, NULL, in, len - 1, left, 3, NULL, &status);
        FAILS(code, TRUNCATED, "does not fit");
        CHECK(status.source == left && status.tag == 3 && status.len == len);
        CHECK(status.error == TAGLANE_ERROR_TRUNCATED);
        CHECK(has_pattern(in, len - 1, left) && in[len - 1] == 0);
        free(in);
        free(out);
    }
}

CASE(strided_buffers_move_only_their_blocks) {
    enum { ROWS = 20000 };
    static int out[ROWS][3], in[ROWS][5];
    for (int rows = 4; rows <= ROWS; rows *= ROWS / 4) {
        memset(in, 0, sizeof in);
        for (int row = 0; row < rows; row++) out[row][1] = row * size + rank;
        size_t len = (size_t)rows * sizeof(int);
        taglane_request requests[2];
        OK(taglane_irecv(world, &in[0][4], len, left, 4,
                         OPTIONS(.block = sizeof(int), .stride = sizeof *in), &requests[0]));
        OK(taglane_isend(world, &out[0][1], len, right, 4,
                         OPTIONS(.block = sizeof(int), .stride = sizeof *out), &requests[1]));
        OK(taglane_wait_all(requests, 2, FOREVER, NULL));
        for (int row = 0; row < ROWS; row++) {
            CHECK(in[row][4] == (row < rows ? row * size + left : 0) && !in[row][0] && !in[row][3]);
        }
    }
}

CASE(the_null_rank_completes_at_once) {
    int value = 5;
    taglane_status status;
    OK(taglane_send(world, &value, sizeof value, TAGLANE_NULL_RANK, 0, NULL));
    OK(taglane_recv(world, &value, sizeof value, TAGLANE_NULL_RANK, 0, NULL, &status));
    CHECK(status.source == TAGLANE_NULL_RANK && status.len == 0 && value == 5);
}

CASE(a_probe_leaves_a_message_and_a_matched_probe_takes_it) {
    taglane_status status;
    taglane_message first, second;
    taglane_request receive;
    int value = 0;
    FAILS(taglane_probe(world, left, 5, TAGLANE_NOW, &status), TIMEOUT, "");
    FAILS(taglane_mprobe(world, left, 5, MILLISECOND, &first, NULL), TIMEOUT, "");
    CHECK(!first.id);
    OK(taglane_comm_barrier(world));
    for (int i = 1; i <= 2; i++) OK(taglane_send(world, &i, sizeof i, right, 5, NULL));

    OK(taglane_probe(world, TAGLANE_ANY, TAGLANE_ANY, FOREVER, &status));
    CHECK(status.source == left && status.tag == 5 && status.len == sizeof value);
    OK(taglane_mprobe(world, left, 5, TAGLANE_NOW, &first, NULL));
    OK(taglane_message_free(&first));
    OK(taglane_mprobe(world, left, 5, FOREVER, &first, &status));
    CHECK(status.source == left && status.len == sizeof value);
    OK(taglane_mprobe(world, left, 5, 60000 * MILLISECOND, &second, NULL));
    FAILS(taglane_probe(world, left, 5, TAGLANE_NOW, NULL), TIMEOUT, "");

    FAILS(taglane_mrecv(&second, NULL, 4, NULL, NULL), INVALID, "`buffer`");
    OK(taglane_mrecv(&second, &value, sizeof value, NULL, NULL));
    CHECK(value == 2 && !second.id);
    OK(taglane_imrecv(&first, &value, sizeof value, NULL, &receive));
    OK(taglane_wait(&receive, FOREVER, NULL));
    CHECK(value == 1 && !first.id);
}

CASE(a_duplicate_keeps_its_messages_apart_and_its_requests_outlive_it) {
    taglane_comm copy;
    taglane_request receive;
    int one = 1, two = 2, in_copy, in_world;
    OK(taglane_comm_duplicate(world, &copy));
    OK(taglane_send(world, &one, sizeof one, right, 6, NULL));
    OK(taglane_irecv(copy, &in_copy, sizeof in_copy, left, 6, NULL, &receive));
    OK(taglane_send(copy, &two, sizeof two, right, 6, NULL));
    OK(taglane_comm_free(&copy));
    OK(taglane_wait(&receive, FOREVER, NULL));
    OK(taglane_recv(world, &in_world, sizeof in_world, left, 6, NULL, NULL));
    CHECK(in_copy == 2 && in_world == 1 && !copy.id);
}

CASE(a_split_ranks_by_key_and_leaves_out_negative_colours) {
    taglane_comm part;
    OK(taglane_comm_split(world, rank == 0 ? -1 : 9, -rank, &part));
    CHECK((rank == 0) == !part.id);
    if (rank == 0) return;
    int part_rank, part_size, first;
    OK(taglane_comm_rank(part, &part_rank));
    OK(taglane_comm_size(part, &part_size));
    OK(taglane_comm_job_rank(part, 0, &first));
    CHECK(part_size == size - 1 && part_rank == size - 1 - rank && first == size - 1);
    OK(taglane_comm_barrier(part));
    OK(taglane_comm_free(&part));
}

CASE(separate_buffers_are_gathered_and_scattered) {
    unsigned char *whole = pattern(LARGE, rank), *tail = malloc(LARGE - 8), head[8];
    CHECK(tail);
    // The second half leaves first.
    size_t halves[] = {LARGE / 2, LARGE / 2}, places[] = {LARGE / 2, 0};
    size_t lens[] = {8, LARGE - 8}, addresses[] = {(size_t)head, (size_t)tail};
    taglane_layout swapped = {sizeof swapped, 0, 2, halves, places};
    taglane_layout apart = {sizeof apart, 0, 2, lens, addresses};
    OK(taglane_sendrecv(world, whole, LARGE, right, 1, OPTIONS(.layout = &swapped), NULL, LARGE,
                        left, 1, OPTIONS(.layout = &apart), NULL));
    unsigned char *theirs = pattern(LARGE, left);
    CHECK(!memcmp(head, theirs + LARGE / 2, 8) && !memcmp(tail + LARGE / 2 - 8, theirs, LARGE / 2));
    CHECK(!memcmp(tail, theirs + LARGE / 2 + 8, LARGE / 2 - 8));

    FAILS(taglane_send(world, NULL, 8, right, 1, OPTIONS(.layout = &apart)), INVALID, "600000 bytes");
    FAILS(taglane_send(world, NULL, LARGE, right, 1, OPTIONS(.layout = &apart, .block = 8)), INVALID,
          "both");
    swapped.block = 1;
    FAILS(taglane_send(world, NULL, 8, right, 1, OPTIONS(.layout = &swapped)), INVALID, "null");
    free(whole), free(tail), free(theirs);
}

CASE(no_wildcard_takes_a_runtime_tag) {
    int value, own = TAGLANE_RUNTIME_TAGS - 5, first = 1, second = 2;
    taglane_status status;
    OK(taglane_send(world, &first, sizeof first, right, own, NULL));
    OK(taglane_send(world, &second, sizeof second, right, 5, NULL));
    OK(taglane_recv(world, &value, sizeof value, left, TAGLANE_ANY, NULL, &status));
    CHECK(value == second && status.tag == 5);
    OK(taglane_probe(world, left, own, FOREVER, &status));
    OK(taglane_recv(world, &value, sizeof value, left, status.tag, NULL, &status));
    CHECK(value == first && status.tag == own);
    OK(taglane_send(world, NULL, 0, TAGLANE_NULL_RANK, TAGLANE_RUNTIME_TAGS - 8387584, NULL));
    FAILS(taglane_send(world, NULL, 0, right, TAGLANE_RUNTIME_TAGS - 8387585, NULL), INVALID, "tag");
    FAILS(taglane_send(world, NULL, 0, right, TAGLANE_RUNTIME_TAGS, NULL), INVALID, "tag");
}

CASE(the_options_of_the_first_release_still_work) {
    // It is allocated, so that valgrind would see a read past its end.
    struct first {
        size_t struct_size, block, stride;
        int mode;
    } *options = malloc(sizeof *options);
    CHECK(options);
    *options = (struct first){sizeof *options, 1, 2, TAGLANE_MODE_BUFFERED};
    char got[3];
    OK(taglane_send(world, "a-b-c", 3, right, 1, (const taglane_options *)options));
    OK(taglane_recv(world, got, 3, left, 1, NULL, NULL));
    CHECK(!memcmp(got, "abc", 3));
    options->struct_size -= 8;
    FAILS(taglane_send(world, "a", 1, right, 1, (const taglane_options *)options), INVALID, "sizeof");
    free(options);
}
