// What ucp.h promises. Every case passes on UCX too.
#include "rig.h"

static void tagged_messages_of_every_size_arrive_expected_or_not(void) {
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    for (size_t at = 0; at < 2 * COUNT(sizes); at++) {
        size_t length = sizes[at / 2];
        unsigned char *sent = pattern(length, at), *room = malloc(length + 9);
        ucp_tag_recv_info_t info;
        void *send = NULL;
        if (at % 2) {
            send = ucp_tag_send_nbx(a.endpoint, sent, length, 0x500 + at, &plain);
            UNTIL(ucp_tag_probe_nb(b.worker, 0x500, 0xf00, 0, &info));
            CHECK(info.length == length);
        }
        void *receive = ucp_tag_recv_nb(b.worker, room, length + 9, ucp_dt_make_contig(1), 0x500, 0xf00,
                                        (ucp_tag_recv_callback_t)(void *)getpid);
        if (at % 2 == 0) send = ucp_tag_send_nbx(a.endpoint, sent, length, 0x500 + at, &plain);
        UNTIL(ucp_tag_recv_request_test(receive, &info) != UCS_INPROGRESS);
        CHECK(*(unsigned char *)receive == FRESH);
        OK(finish(receive));
        OK(finish(send));
        CHECK(info.sender_tag == 0x500 + at && info.length == length && has_pattern(room, length, at));
    }
}

static struct outcome {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
} outcome;

static void note_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data) {
    struct outcome *noted = user_data;
    *noted = (struct outcome){noted->calls + 1, status, info ? *info : noted->info};
}

static const ucp_request_param_t noted = {
    .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
    .cb.recv = note_receive,
    .user_data = &outcome,
};

static void a_receive_is_truncated_cancelled_or_silenced(void) {
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    char room[8] = "";
    void *receive = ucp_tag_recv_nbx(b.worker, room, 4, 0, 0, &noted);
    OK(finish(ucp_tag_send_nbx(a.endpoint, "too long", 8, 3, &plain)));
    CHECK(finish(receive) == UCS_ERR_MESSAGE_TRUNCATED && outcome.calls == 1 && outcome.info.sender_tag == 3 && !room[4]);

    receive = ucp_tag_recv_nbx(b.worker, room, 4, 0, 0, &noted);
    ucp_request_cancel(b.worker, receive);
    CHECK(outcome.calls == 2 && outcome.status == UCS_ERR_CANCELED);
    ucp_request_free(receive);

    ucp_request_free(ucp_tag_recv_nbx(b.worker, room, 1, 0, 0, &noted));
    ucp_request_release(ucp_tag_recv_nbx(b.worker, room + 1, 1, 0, 0, &noted));
    OK(finish(ucp_tag_send_nbx(a.endpoint, "x", 1, 4, &plain)));
    OK(finish(ucp_tag_send_nbx(a.endpoint, "y", 1, 5, &plain)));
    UNTIL(outcome.calls > 2);
    CHECK(outcome.calls == 3 && outcome.info.sender_tag == 5 && !memcmp(room, "xy", 2));
}

static void a_synchronous_send_waits_for_the_receive_of_a_removed_message(void) {
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    char room[4];
    void *send = ucp_tag_send_sync_nbx(a.endpoint, "sync", 4, 9, &plain);
    UNTIL((message = ucp_tag_probe_nb(b.worker, 9, -1, 1, &info)));
    for (int turn = 0; turn < 1000; turn++) progress();
    CHECK(ucp_request_check_status(send) == UCS_INPROGRESS && !ucp_tag_probe_nb(b.worker, 9, -1, 0, &info));
    OK(finish(ucp_tag_msg_recv_nbx(b.worker, room, 4, message, &plain)));
    OK(finish(send));
    CHECK(!memcmp(room, "sync", 4));
}

static void many_messages_keep_their_order(void) {
    enum { MESSAGES = 50000, WINDOW = 100 };
    static uint64_t sent[MESSAGES], room[WINDOW];
    static void *sends[MESSAGES], *receives[WINDOW];
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    for (size_t at = 0; at < MESSAGES; at++) {
        sent[at] = at;
        sends[at] = ucp_tag_send_nbx(a.endpoint, &sent[at], 8, at % 3, &plain);
    }
    for (size_t first = 0; first < MESSAGES; first += WINDOW) {
        for (size_t at = 0; at < WINDOW; at++) receives[at] = ucp_tag_recv_nbx(b.worker, &room[at], 8, 0, 0, &plain);
        for (size_t at = 0; at < WINDOW; at++) CHECK(finish(receives[at]) == UCS_OK && room[at] == first + at);
    }
    for (size_t at = 0; at < MESSAGES; at++) OK(finish(sends[at]));
}

// After a run of short messages from one peer, weftline keeps short receives apart from its queue.
static void receives_amid_a_stream_match_in_the_order_of_their_posting(void) {
    static uint64_t sent[1000], room[4][1000];
    ucp_tag_recv_info_t info;
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    for (uint64_t turn = 0; turn < 16; turn++) {
        for (uint64_t number = 0; number < 300; number++) {
            void *receive = ucp_tag_recv_nbx(b.worker, room[0], 8, 9, -1, &plain);
            OK(finish(ucp_tag_send_nbx(a.endpoint, &number, 8, 9, &plain)));
            CHECK(finish(receive) == UCS_OK && room[0][0] == number);
        }
        int cancels = turn & 1, truncates = turn & 2;
        void *first = ucp_tag_recv_nbx(b.worker, room[0], 8, 1, -1, &plain);
        void *second = ucp_tag_recv_nbx(b.worker, room[1], 8, 2, -1, &plain);
        void *third = ucp_tag_recv_nbx(b.worker, room[2], turn & 4 ? sizeof *room : 8, 0, 0, &plain);
        if (cancels) ucp_request_cancel(b.worker, first);
        const ucp_tag_t tags[] = {turn & 8 ? 2 : 1, turn & 8 ? 1 : 2, 3};
        for (size_t at = 0; at < 3; at++) {
            sent[0] = 100 + tags[at];
            OK(finish(ucp_tag_send_nbx(a.endpoint, sent, truncates && tags[at] == 2 ? 9 : 8, tags[at], &plain)));
        }
        CHECK(cancels ? finish(first) == UCS_ERR_CANCELED : finish(first) == UCS_OK && room[0][0] == 101);
        CHECK(truncates ? finish(second) == UCS_ERR_MESSAGE_TRUNCATED : finish(second) == UCS_OK && room[1][0] == 102);
        CHECK(finish(third) == UCS_OK && room[2][0] == (cancels ? 101 : 103));
        if (cancels) {
            UNTIL(ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
            CHECK(info.sender_tag == 3 && finish(ucp_tag_recv_nbx(b.worker, room[3], 8, 0, 0, &plain)) == UCS_OK);
        }
    }
}

// A datatype whose elements are three bytes of every four. Like MPICH's, it packs only whole elements.
struct pass {
    unsigned char *buffer;
    size_t count;
};
static int open_passes;

static void *start_pass(void *context, void *buffer, size_t count) {
    struct pass *pass = malloc(sizeof *pass);
    *pass = (struct pass){buffer, count};
    open_passes++;
    return pass;
}

static size_t packed_size(void *pass) { return ((struct pass *)pass)->count * 3; }

static size_t pack(void *state, size_t offset, void *out, size_t room) {
    struct pass *pass = state;
    size_t length = (room < pass->count * 3 - offset ? room : pass->count * 3 - offset) / 3 * 3;
    CHECK(offset % 3 == 0);
    for (size_t at = 0; at < length; at++) ((char *)out)[at] = pass->buffer[(offset + at) / 3 * 4 + at % 3];
    return length;
}

static ucs_status_t unpack(void *pass, size_t offset, const void *bytes, size_t length) {
    for (size_t at = offset; at < offset + length; at++)
        ((struct pass *)pass)->buffer[at / 3 * 4 + at % 3] = ((const char *)bytes)[at - offset];
    return UCS_OK;
}

static void finish_pass(void *pass) {
    open_passes--;
    free(pass);
}

static void generic_and_list_datatypes_carry_the_same_bytes(void) {
    ucp_generic_dt_ops_t ops = {(void *)start_pass, start_pass, packed_size, pack, unpack, finish_pass};
    ucp_request_param_t generic = with_datatype(0), list = with_datatype(ucp_dt_make_iov());
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    OK(ucp_dt_create_generic(&ops, NULL, &generic.datatype));
    for (size_t at = 1; at < COUNT(sizes); at++) {
        size_t count = sizes[at];
        unsigned char *sent = pattern(count * 4, at), *packed = malloc(count * 3), *back = calloc(count, 4);
        ucp_dt_iov_t pieces[] = {{packed, count}, {NULL, 0}, {packed + count, 2 * count}};
        void *send = ucp_tag_send_nbx(a.endpoint, sent, count, 1, &generic);
        OK(finish(ucp_tag_recv_nbx(b.worker, pieces, 3, 1, -1, &list)));
        OK(finish(send));
        send = ucp_tag_send_nbx(b.endpoint, pieces, 3, 2, &list);
        OK(finish(ucp_tag_recv_nbx(a.worker, back, count, 2, -1, &generic)));
        OK(finish(send));
        for (size_t byte = 0; byte < count * 4; byte++) CHECK(back[byte] == (byte % 4 == 3 ? 0 : sent[byte]));
        CHECK(open_passes == 0);
    }
    ucp_dt_destroy(generic.datatype);
}

static struct arrival {
    int count, is_rendezvous;
    size_t header_length, length;
    void *data;
    ucp_ep_h reply;
} arrival;

static ucs_status_t keep(void *argument, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    CHECK(argument == &arrival && has_pattern(header, header_length, 99));
    ucp_ep_h reply = param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP ? param->reply_ep : NULL;
    int is_rendezvous = !!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    arrival = (struct arrival){arrival.count + 1, is_rendezvous, header_length, length, data, reply};
    return UCS_INPROGRESS;
}

static void set_handler(struct side *side) {
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG |
                      UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = 300,
        .flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA,
        .cb = keep,
        .arg = &arrival,
    };
    OK(ucp_worker_set_am_recv_handler(side->worker, &handler));
}

static void active_messages_come_eagerly_or_by_rendezvous_and_take_replies(void) {
    const uint32_t ways[] = {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    const size_t headers[] = {0, 24, 2000};
    unsigned char *header = pattern(2000, 99);
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    set_handler(&a);
    set_handler(&b);
    for (size_t turn = 0; turn < 9 * COUNT(sizes); turn++) {
        size_t length = sizes[turn / 9], header_length = headers[turn / 3 % 3];
        uint32_t way = ways[length ? turn % 3 : 0];
        unsigned char *sent = pattern(length, turn), *room = malloc(length + 1);
        ucp_request_param_t param = with_flags(way | UCP_AM_SEND_FLAG_REPLY);
        arrival.count = 0;
        void *send = ucp_am_send_nbx(a.endpoint, 300, header, header_length, sent, length, &param);
        UNTIL(arrival.count == 1);
        CHECK(arrival.header_length == header_length && arrival.length == length && arrival.reply == b.endpoint);
        CHECK(!way || arrival.is_rendezvous == (way == UCP_AM_SEND_FLAG_RNDV));
        if (arrival.is_rendezvous) {
            OK(finish(ucp_am_recv_data_nbx(b.worker, arrival.data, room, length, &plain)));
        } else {
            memcpy(room, arrival.data, length);
            ucp_am_data_release(b.worker, arrival.data);
        }
        OK(finish(send));
        CHECK(has_pattern(room, length, turn));
        OK(finish(ucp_am_send_nbx(arrival.reply, 300, NULL, 0, "back", 4, &plain)));
        UNTIL(arrival.count == 2);
        CHECK(!memcmp(arrival.data, "back", 4) && !arrival.reply);
        ucp_am_data_release(a.worker, arrival.data);
        free(sent);
        free(room);
    }
}

static void *fence_a(void *unused) {
    OK(ucp_worker_fence(a.worker));
    return NULL;
}

// UCX's fence may wait for its target.
static void fence(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, fence_a, NULL);
    while (pthread_tryjoin_np(thread, NULL)) ucp_worker_progress(b.worker);
}

static uint64_t fetch(struct window window, ucp_atomic_op_t operation, size_t width, uint64_t operand, uint64_t reply) {
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(width));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.reply_buffer = &reply;
    OK(finish(ucp_atomic_op_nbx(a.endpoint, operation, &operand, 1, window.place + 8, window.key, &param)));
    return reply;
}

static void one_sided_operations_reach_every_kind_of_memory(void) {
    enum { LENGTH = 4 << 20 };
    void *reserved = mmap(NULL, LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    struct window windows[] = {
        open_window(NULL, LENGTH, 0),
        open_window(calloc(LENGTH, 1), LENGTH, 0),
        open_window(reserved, LENGTH, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED),
    };
    CHECK(windows[2].start == reserved);
    for (struct window *window = windows; window < windows + COUNT(windows); window++) {
        for (size_t at = 0; at < COUNT(sizes); at++) {
            unsigned char *sent = pattern(sizes[at], at), *room = malloc(sizes[at] + 1);
            OK(finish(ucp_put_nbx(a.endpoint, sent, sizes[at], window->place + 5, window->key, &plain)));
            memset(sent, 0, sizes[at]);
            OK(finish(at % 2 ? ucp_ep_flush_nbx(a.endpoint, &plain) : ucp_worker_flush_nbx(a.worker, &plain)));
            CHECK(has_pattern(window->start + 5, sizes[at], at));
            OK(finish(ucp_get_nbx(a.endpoint, room, sizes[at], window->place + 5, window->key, &plain)));
            CHECK(has_pattern(room, sizes[at], at));
        }
        for (size_t width = 4; width <= 8; width += 4) {
            memset(window->start + 8, 0, 8);
            CHECK(fetch(*window, UCP_ATOMIC_OP_ADD, width, 12, 0) == 0);
            CHECK(fetch(*window, UCP_ATOMIC_OP_OR, width, 3, 0) == 12);
            CHECK(fetch(*window, UCP_ATOMIC_OP_AND, width, 6, 0) == 15);
            CHECK(fetch(*window, UCP_ATOMIC_OP_XOR, width, 5, 0) == 6);
            CHECK(fetch(*window, UCP_ATOMIC_OP_CSWAP, width, 4, 50) == 3);
            CHECK(fetch(*window, UCP_ATOMIC_OP_CSWAP, width, 3, 60) == 3);
            OK(ucp_atomic_post(a.endpoint, UCP_ATOMIC_POST_OP_OR, 1, width, window->place + 8, window->key));
            fence();
            CHECK(fetch(*window, UCP_ATOMIC_OP_SWAP, width, 9, 0) == 61 && window->start[8] == 9);
        }
    }
}

static void a_fence_orders_a_flag_behind_a_long_put(void) {
    enum { LENGTH = 2 << 20 };
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    struct window window = open_window(calloc(LENGTH + 8, 1), LENGTH + 8, 0);
    for (uint64_t turn = 1; turn < 6; turn++) {
        unsigned char *sent = pattern(LENGTH, turn);
        void *put = ucp_put_nbx(a.endpoint, sent, LENGTH, window.place + 8, window.key, &plain);
        fence();
        void *flag = ucp_put_nbx(a.endpoint, &turn, 8, window.place, window.key, &plain);
        UNTIL(*(volatile uint64_t *)window.start == turn);
        CHECK(has_pattern(window.start + 8, LENGTH, turn));
        OK(finish(put));
        OK(finish(flag));
    }
}

static void a_stream_has_no_boundaries(void) {
    enum { LENGTH = 4000000 };
    unsigned char *sent = pattern(LENGTH, 1), *room = malloc(LENGTH);
    ucp_request_param_t whole = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    void *sends[COUNT(sizes)], *data;
    size_t total = 0, length;
    ucp_stream_poll_ep_t polled;
    open_pair(ALL, UCS_THREAD_MODE_SINGLE);
    for (size_t at = 0; at < COUNT(sizes); total += sizes[at++])
        sends[at] = ucp_stream_send_nbx(a.endpoint, sent + total, sizes[at], &plain);
    UNTIL(ucp_stream_worker_poll(b.worker, &polled, 1, 0) == 1);
    CHECK(polled.ep == b.endpoint && UCS_PTR_IS_PTR(data = ucp_stream_recv_data_nb(b.endpoint, &length)));
    memcpy(room, data, length);
    ucp_stream_data_release(b.endpoint, data);
    for (size_t have = length, step; have < total; have += step) {
        step = total - have < 77777 ? total - have : 77777;
        OK(finish(ucp_stream_recv_nbx(b.endpoint, room + have, step, &length, &whole)));
    }
    for (size_t at = 0; at < COUNT(sizes); at++) OK(finish(sends[at]));
    CHECK(has_pattern(room, total, 1) && !ucp_stream_recv_data_nb(b.endpoint, &length));
}

static void note_caller(ucp_conn_request_h request, void *slot) { *(ucp_conn_request_h *)slot = request; }

static void a_listener_rejects_and_accepts(void) {
    struct sockaddr_in any_port = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_conn_request_h request = NULL;
    ucp_listener_h listener, second;
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&any_port, sizeof any_port},
        .conn_handler = {note_caller, &request},
    };
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    open_side(&a, ALL, UCS_THREAD_MODE_SINGLE);
    open_side(&b, ALL, UCS_THREAD_MODE_SINGLE);
    OK(ucp_listener_create(b.worker, &params, &listener));
    OK(ucp_listener_query(listener, &bound));
    params.sockaddr.addr = (struct sockaddr *)&bound.sockaddr;
    CHECK(ucp_listener_create(a.worker, &params, &second) == UCS_ERR_BUSY);
    ucp_ep_params_t call = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
        .sockaddr = params.sockaddr,
    };
    open_handled(&a, call);
    UNTIL(request);
    OK(ucp_listener_reject(listener, request));
    UNTIL(a.failure);
    CHECK(a.failure == UCS_ERR_REJECTED);
    finish(ucp_ep_close_nbx(a.endpoint, &force));

    request = NULL;
    open_handled(&a, call);
    void *early = ucp_tag_send_nbx(a.endpoint, "early", 5, 1, &plain);
    UNTIL(request);
    ucp_conn_request_attr_t caller = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    CHECK(ucp_conn_request_query(request, &caller) == UCS_OK && caller.client_id == 77);
    open_handled(&b, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
    char room[5];
    OK(finish(ucp_tag_recv_nbx(b.worker, room, 5, 1, -1, &plain)));
    OK(finish(early));
    size_t length;
    void *read = ucp_stream_recv_nbx(b.endpoint, room, 1, &length, &plain);
    finish(ucp_ep_close_nbx(a.endpoint, &plain));
    UNTIL(b.failure);
    CHECK(b.failure == UCS_ERR_CONNECTION_RESET && !memcmp(room, "early", 5));
    finish(ucp_ep_close_nbx(b.endpoint, &force));
    CHECK(finish(read) != UCS_OK);

    ucp_listener_destroy(listener);
    open_handled(&a, call);
    UNTIL(a.failure);
    CHECK(a.failure == UCS_ERR_NOT_CONNECTED);
}

static void *send_and_flush(void *unused) {
    void *send = ucp_tag_send_sync_nbx(a.endpoint, "wake", 4, 1, &plain);
    while (ucp_request_check_status(send) == UCS_INPROGRESS) ucp_worker_progress(a.worker);
    return NULL;
}

static void *signal_b(void *unused) { return (void *)(long)ucp_worker_signal(b.worker); }

static void a_sleeper_wakes_for_a_message_and_for_a_signal(void) {
    struct pollfd set = {.events = POLLIN};
    pthread_t thread;
    char room[4];
    open_pair(UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP, UCS_THREAD_MODE_SINGLE);
    OK(ucp_worker_get_efd(b.worker, &set.fd));
    void *receive = ucp_tag_recv_nbx(b.worker, room, 4, 1, -1, &plain);
    pthread_create(&thread, NULL, send_and_flush, NULL);
    while (ucp_request_check_status(receive) == UCS_INPROGRESS)
        if (!ucp_worker_progress(b.worker) && ucp_worker_arm(b.worker) == UCS_OK) poll(&set, 1, -1);
    while (pthread_tryjoin_np(thread, NULL)) ucp_worker_progress(b.worker);
    CHECK(!memcmp(room, "wake", 4));
    while (ucp_worker_progress(b.worker) || ucp_worker_arm(b.worker) != UCS_OK || poll(&set, 1, 0)) continue;
    pthread_create(&thread, NULL, signal_b, NULL);
    pthread_join(thread, NULL);
    CHECK(poll(&set, 1, 0) == 1 && ucp_worker_arm(b.worker) == UCS_ERR_BUSY);
}

static void *exchange(void *tag) {
    for (uint64_t turn = 0, room; turn < 300; turn++) {
        void *receive = ucp_tag_recv_nbx(b.worker, &room, 8, (uintptr_t)tag, -1, &plain);
        OK(finish(ucp_tag_send_nbx(a.endpoint, &turn, 8, (uintptr_t)tag, &plain)));
        CHECK(finish(receive) == UCS_OK && room == turn);
    }
    return NULL;
}

static void threads_share_workers(void) {
    pthread_t threads[3];
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    open_pair(ALL, UCS_THREAD_MODE_MULTI);
    CHECK(ucp_worker_query(a.worker, &attr) == UCS_OK && attr.thread_mode == UCS_THREAD_MODE_MULTI);
    for (size_t at = 0; at < COUNT(threads); at++) pthread_create(&threads[at], NULL, exchange, (void *)at);
    for (size_t at = 0; at < COUNT(threads); at++) pthread_join(threads[at], NULL);
}

int main(int argc, char **argv) {
    const struct test_case cases[] = {
        CASE(tagged_messages_of_every_size_arrive_expected_or_not),
        CASE(a_receive_is_truncated_cancelled_or_silenced),
        CASE(a_synchronous_send_waits_for_the_receive_of_a_removed_message),
        CASE(many_messages_keep_their_order),
        CASE(receives_amid_a_stream_match_in_the_order_of_their_posting),
        CASE(generic_and_list_datatypes_carry_the_same_bytes),
        CASE(active_messages_come_eagerly_or_by_rendezvous_and_take_replies),
        CASE(one_sided_operations_reach_every_kind_of_memory),
        CASE(a_fence_orders_a_flag_behind_a_long_put),
        CASE(a_stream_has_no_boundaries),
        CASE(a_listener_rejects_and_accepts),
        CASE(a_sleeper_wakes_for_a_message_and_for_a_signal),
        CASE(threads_share_workers),
    };
    return run_cases(cases, COUNT(cases), argv[1]);
}
