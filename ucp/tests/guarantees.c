// What weftline promises beyond ucp.h: an error for each wrong argument, an end for each operation, and bounded memory.
#include <malloc.h>

#include "rig.h"
// It needs ucp.h first.
#include <ucp/api/device/ucp_host.h>

#define REFUSES(call, status) CHECK(UCS_PTR_STATUS(call) == (status))

static void a_wrong_argument_gets_an_error_and_breaks_nothing(void) {
    char room[64] = "no address, and no key";
    ucp_request_param_t huge = with_datatype(ucp_dt_make_contig(1ul << 40)), odd = with_datatype(5);
    ucp_request_param_t word = with_datatype(ucp_dt_make_contig(8)), half = with_datatype(ucp_dt_make_contig(2));
    ucp_request_param_t gpu = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_CUDA};
    ucp_ep_params_t nowhere = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)room};
    ucp_ep_h endpoint;
    ucp_rkey_h key;
    ucp_context_h context;
    open_pair(ALL & ~UCP_FEATURE_STREAM, UCS_THREAD_MODE_SINGLE);
    struct window window = open_window(calloc(64, 1), 64, 0);

    CHECK(ucp_init(&(ucp_params_t){0}, NULL, &context) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_worker_create(NULL, &(ucp_worker_params_t){0}, NULL) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_ep_create(a.worker, &(ucp_ep_params_t){0}, &endpoint) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_ep_create(a.worker, &nowhere, &endpoint) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_ep_rkey_unpack(a.endpoint, room, &key) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_worker_arm(a.worker) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_device_local_mem_list_create(NULL, NULL) == UCS_ERR_UNSUPPORTED);
    REFUSES(ucp_tag_send_nbx(NULL, room, 1, 0, &plain), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_tag_send_nbx(a.endpoint, NULL, 1, 0, &plain), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_tag_send_nbx(a.endpoint, room, 1, 0, NULL), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_tag_send_nbx(a.endpoint, room, 1ul << 30, 0, &huge), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_tag_send_nbx(a.endpoint, room, 1, 0, &odd), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_tag_send_nbx(a.endpoint, room, 1, 0, &gpu), UCS_ERR_UNSUPPORTED);
    REFUSES(ucp_tag_recv_nbx(b.worker, NULL, 1, 0, 0, &plain), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_tag_msg_recv_nbx(b.worker, room, 1, NULL, &plain), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_stream_send_nbx(a.endpoint, room, 1, &plain), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_am_send_nbx(a.endpoint, 1, room, 1 << 20, NULL, 0, &plain), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_am_recv_data_nbx(b.worker, room, room, 1, &plain), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_put_nbx(a.endpoint, room, 8, window.place + 60, window.key, &plain), UCS_ERR_INVALID_ADDR);
    REFUSES(ucp_get_nbx(a.endpoint, room, 8, window.place - 1, window.key, &plain), UCS_ERR_INVALID_ADDR);
    REFUSES(ucp_get_nbx(a.endpoint, room, 8, window.place, NULL, &plain), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_atomic_op_nbx(a.endpoint, 0, room, 1, window.place + 4, window.key, &word), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_atomic_op_nbx(a.endpoint, 0, room, 1, window.place, window.key, &half), UCS_ERR_INVALID_PARAM);
    REFUSES(ucp_atomic_op_nbx(a.endpoint, 99, room, 1, window.place, window.key, &word), UCS_ERR_INVALID_PARAM);

    OK(finish(ucp_tag_send_nbx(a.endpoint, "fine", 5, 0, &plain)));
    CHECK(finish(ucp_tag_recv_nbx(b.worker, room, 5, 0, 0, &plain)) == UCS_OK && !strcmp(room, "fine"));
    OK(finish(ucp_ep_close_nbx(a.endpoint, &plain)));
    REFUSES(ucp_tag_send_nbx(a.endpoint, room, 1, 0, &plain), UCS_ERR_NOT_CONNECTED);
}

static void a_key_to_unmapped_memory_changes_nothing(void) {
    static char memory[100000];
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    struct window window = open_window(memory, sizeof memory, 0);
    OK(finish(ucp_put_nbx(a.endpoint, "1", 1, window.place, window.key, &plain)));
    OK(finish(ucp_ep_flush_nbx(a.endpoint, &plain)));
    OK(ucp_mem_unmap(b.context, window.memory));
    ucs_status_t put = finish(ucp_put_nbx(a.endpoint, "2", 1, window.place, window.key, &plain));
    CHECK((put ? put : finish(ucp_ep_flush_nbx(a.endpoint, &plain))) == UCS_ERR_INVALID_ADDR && memory[0] == '1');
}

// The target does what a rank does that spins on its window: it calls for progress only while a flush is open.
static void a_worker_that_only_flushes_serves_atomics(void) {
    static uint64_t word, one = 1;
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    struct window window = open_window(&word, sizeof word, 0);
    ucp_request_param_t wide = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
    void *add = ucp_atomic_op_nbx(a.endpoint, UCP_ATOMIC_OP_ADD, &one, 1, window.place, window.key, &wide);
    while (!*(volatile uint64_t *)&word) {
        ucp_worker_progress(a.worker);
        OK(finish(ucp_worker_flush_nbx(b.worker, &plain)));
    }
    OK(finish(add));
}

// A put to registered memory polls within its call, and so can finish an earlier atomic.
static void a_flush_that_is_over_has_stored_every_old_value(void) {
    static uint64_t words[2] = {7, 0}, one = 1;
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    struct window window = open_window(words, sizeof words, 0);
    ucp_request_param_t wide = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
    for (uint64_t round = 0; round < 20; round++) {
        uint64_t old = 0;
        ucp_request_param_t fetching = wide;
        fetching.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER, fetching.reply_buffer = &old;
        void *fetch = ucp_atomic_op_nbx(a.endpoint, UCP_ATOMIC_OP_ADD, &one, 1, window.place, window.key, &fetching);
        // The first opens the connection.
        if (round == 0) UNTIL(old);
        while (*(volatile uint64_t *)words == 7 + round) ucp_worker_progress(b.worker);
        ucp_worker_progress(b.worker);
        OK(finish(ucp_put_nbx(a.endpoint, &one, 8, window.place + 8, window.key, &plain)));
        OK(finish(ucp_ep_flush_nbx(a.endpoint, &plain)));
        CHECK(old == 7 + round);
        OK(finish(fetch));
    }
}

// Starts a process whose worker only makes progress. Returns it, with the worker's address.
static pid_t start_peer(char address[4096]) {
    int ends[2];
    CHECK(!pipe(ends));
    pid_t peer = fork();
    if (!peer) {
        ucp_address_t *own;
        size_t length;
        alarm(240);
        open_side(&b, ALL, UCS_THREAD_MODE_SINGLE);
        OK(ucp_worker_get_address(b.worker, &own, &length));
        CHECK(write(ends[1], own, length) > 0);
        UNTIL(0);
    }
    CHECK(read(ends[0], address, 4096) > 0);
    return peer;
}

static void a_killed_peer_fails_its_operations_and_calls_the_handler(void) {
    char address[4096];
    pid_t peer = start_peer(address);
    open_side(&a, ALL, UCS_THREAD_MODE_SINGLE);
    open_handled(&a, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)address});
    OK(finish(ucp_tag_send_nbx(a.endpoint, "x", 1, 0, &plain)));
    void *send = ucp_tag_send_sync_nbx(a.endpoint, "y", 1, 0, &plain);
    kill(peer, SIGKILL);
    CHECK(finish(send) == UCS_ERR_CONNECTION_RESET);
    UNTIL(a.failure);
    CHECK(a.failure == UCS_ERR_CONNECTION_RESET);
    CHECK(finish(ucp_tag_send_nbx(a.endpoint, "z", 1, 0, &plain)) == UCS_ERR_CONNECTION_RESET);
    OK(finish(ucp_ep_close_nbx(a.endpoint, &plain)));
}

static void a_rank_that_waits_for_a_killed_peer_exits(void) {
    char address[4096];
    int status;
    pid_t peer = start_peer(address), rank = fork();
    if (!rank) {
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)address};
        alarm(240);
        setenv("PMI_RANK", "0", 1);
        open_side(&a, ALL, UCS_THREAD_MODE_SINGLE);
        OK(ucp_ep_create(a.worker, &params, &a.endpoint));
        OK(finish(ucp_tag_send_nbx(a.endpoint, "x", 1, 0, &plain)));
        kill(peer, SIGKILL);
        finish(ucp_tag_recv_nbx(a.worker, address, 1, 0, 0, &plain));
        _exit(0);
    }
    waitpid(rank, &status, 0);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 1);
}

static size_t heap(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

static void a_sender_that_waits_for_its_sends_cannot_fill_the_receiver(void) {
    static char message[2000];
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    size_t before = heap(), sent = 0;
    for (void *send = NULL; !send && sent < 200000; sent++) {
        send = ucp_tag_send_nbx(a.endpoint, message, sizeof message, 0, &plain);
        CHECK(!UCS_PTR_IS_ERR(send));
        for (int turn = 0; turn < 300000 && send && ucp_request_check_status(send) == UCS_INPROGRESS; turn++) progress();
        if (send && ucp_request_check_status(send) == UCS_OK) {
            ucp_request_free(send);
            send = NULL;
        }
    }
    CHECK(sent > 100 && heap() - before < 64 << 20);
    while (sent--) OK(finish(ucp_tag_recv_nbx(b.worker, message, sizeof message, 0, 0, &plain)));
}

static void workers_that_come_and_go_leave_nothing_behind(void) {
    size_t settled = 0;
    char byte;
    open_side(&b, ALL, UCS_THREAD_MODE_SINGLE);
    for (int turn = 0; turn < 300; turn++) {
        open_side(&a, ALL, UCS_THREAD_MODE_SINGLE);
        join(&a, &b);
        void *send = ucp_tag_send_sync_nbx(a.endpoint, "x", 1, 0, &plain);
        OK(finish(ucp_tag_recv_nbx(b.worker, &byte, 1, 0, 0, &plain)));
        OK(finish(send));
        ucp_worker_destroy(a.worker);
        ucp_cleanup(a.context);
        a.worker = NULL;
        for (int poll = 0; poll < 3000; poll++) progress();
        if (turn == 99) settled = heap();
    }
    CHECK(heap() < settled + 200 * 500);
}

int main(int argc, char **argv) {
    const struct test_case cases[] = {
        CASE(a_wrong_argument_gets_an_error_and_breaks_nothing),
        CASE(a_key_to_unmapped_memory_changes_nothing),
        CASE(a_worker_that_only_flushes_serves_atomics),
        CASE(a_flush_that_is_over_has_stored_every_old_value),
        CASE(a_killed_peer_fails_its_operations_and_calls_the_handler),
        CASE(a_rank_that_waits_for_a_killed_peer_exits),
        CASE(a_sender_that_waits_for_its_sends_cannot_fill_the_receiver),
        CASE(workers_that_come_and_go_leave_nothing_behind),
    };
    return run_cases(cases, COUNT(cases), argv[1]);
}
