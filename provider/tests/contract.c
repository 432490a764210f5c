// What libfabric's manual pages promise a caller, one case a promise.
#include <signal.h>
#include <sys/syscall.h>

#include "fi_weftline.h"
#include "rig.h"

enum { LARGE = 3 << 20 };

static int offered(struct fi_info *hints) {
    struct fi_info *info = NULL;
    int result = fi_getinfo(API, NULL, NULL, 0, hints, &info);
    fi_freeinfo(info), fi_freeinfo(hints);
    return result;
}

#define REFUSED(change)                      \
    do {                                     \
        struct fi_info *hints = wishes();    \
        hints->change;                       \
        IS(offered(hints), -FI_ENODATA);     \
    } while (0)

static void only_what_is_there_is_offered(void) {
    REFUSED(caps |= FI_HMEM);
    REFUSED(caps |= FI_SOURCE);
    REFUSED(caps |= FI_RMA_EVENT);
    REFUSED(ep_attr->type = FI_EP_MSG);
    REFUSED(tx_attr->msg_order = FI_ORDER_RAW);
    REFUSED(tx_attr->inject_size = 449);
    REFUSED(domain_attr->data_progress = FI_PROGRESS_AUTO);
    REFUSED(domain_attr->cq_data_size = 9);
    REFUSED(ep_attr->max_msg_size = SIZE_MAX);
    REFUSED(ep_attr->protocol_version = 2);
    REFUSED(caps = FI_TAGGED; hints->tx_attr->caps = FI_RMA);
    struct fi_info *hints = wishes(), *info;
    hints->caps = FI_TAGGED;
    OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
    IS(info->caps, FI_TAGGED | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM);
    IS(info->tx_attr->inject_size, 64);
    IS(info->domain_attr->threading, FI_THREAD_SAFE);
    IS(info->domain_attr->mr_cnt > 0 && info->ep_attr->mem_tag_format >> 63, 1);
    OK(strcmp(info->fabric_attr->prov_name, "weftline"));
    fi_freeinfo(info), fi_freeinfo(hints);
}

static void an_answer_has_at_least_what_the_hints_ask(void) {
    struct fi_info *hints = wishes(), *info;
    hints->tx_attr->op_flags = hints->rx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->mr_cnt = hints->domain_attr->ep_cnt = hints->rx_attr->total_buffered_recv = 1 << 20;
    // A node makes the hints' own destination count for nothing.
    hints->dest_addr = strdup("?"), hints->dest_addrlen = 2;
    OK(fi_getinfo(API, "fi_sockaddr_in://127.0.0.1:7471", NULL, 0, hints, &info));
    IS(info->tx_attr->op_flags & info->rx_attr->op_flags, FI_DELIVERY_COMPLETE);
    IS(info->domain_attr->mr_cnt & info->domain_attr->ep_cnt & info->rx_attr->total_buffered_recv, 1 << 20);
    IS(ntohs(((struct sockaddr_in *)info->dest_addr)->sin_port), 7471);
    fi_freeinfo(info), fi_freeinfo(hints);
}

static void socket_addresses_are_inserted_in_ranges_and_as_text(void) {
    const char *wanted[] = {"127.0.0.255:5000", "127.0.0.255:5001", "127.0.1.0:5000", "127.0.1.0:5001", "127.0.0.9:9"};
    fi_addr_t addrs[5];
    IS(fi_av_insertsym(a.av, "127.0.0.255", 2, "5000", 2, addrs, 0, NULL), 4);
    IS(fi_av_insertsvc(a.av, "fi_sockaddr_in://127.0.0.9:9", NULL, &addrs[4], 0, NULL), 1);
    for (int i = 0; i < 5; i++) {
        char name[64], text[64];
        OK(fi_av_lookup(a.av, addrs[i], name, &(size_t){sizeof name}));
        OK(strcmp(fi_av_straddr(a.av, name, text, &(size_t){sizeof text}) + strlen("fi_sockaddr_in://"), wanted[i]));
    }
    IS(fi_av_insertsym(a.av, "127.0.0.1", 1, "65535", 2, addrs, 0, NULL), 1);
    IS(addrs[1], FI_ADDR_NOTAVAIL);
}

static void an_event_queue_carries_the_callers_events_among_its_own(void) {
    struct fid_eq *queue;
    struct fid_av *vector;
    struct fi_eq_entry entry;
    struct fi_eq_err_entry failure = {0};
    char names[2][64] = {0}, text[100] = "an event of any length", back[100];
    uint32_t kind;
    OK(fi_eq_open(a.fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_UNSPEC}, &queue, NULL));
    OK(fi_av_open(a.domain, &(struct fi_av_attr){.flags = FI_EVENT}, &vector, NULL));
    OK(fi_av_bind(vector, &queue->fid, 0));
    IS(fi_eq_write(queue, FI_NOTIFY, text, sizeof text, 0), sizeof text);
    memcpy(names[0], b.name, 64);
    OK(fi_av_insert(vector, names, 2, NULL, 0, CONTEXT(1)));
    IS(fi_eq_read(queue, &kind, back, sizeof back - 1, 0), -FI_ETOOSMALL);
    IS(fi_eq_read(queue, &kind, back, sizeof back, FI_PEEK), sizeof text);
    IS(fi_eq_sread(queue, &kind, back, sizeof back, -1, 0), sizeof text);
    OK(kind != FI_NOTIFY || memcmp(back, text, sizeof text));
    IS(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), -FI_EAVAIL);
    IS(fi_eq_readerr(queue, &failure, 0), sizeof failure);
    IS(failure.data == 1 && failure.err == FI_EINVAL && failure.err_data, 1);
    IS(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), sizeof entry);
    IS(kind == FI_AV_COMPLETE && entry.fid == &vector->fid && entry.context == CONTEXT(1) && entry.data == 1, 1);
    IS(fi_eq_sread(queue, &kind, &entry, sizeof entry, 5, 0), -FI_EAGAIN);
    IS(fi_close(&queue->fid), -FI_EBUSY);
    OK(fi_close(&vector->fid) || fi_close(&queue->fid));
}

static void on_timer(int number) {}

static void a_unix_signal_ends_a_wait_on_either_kind_of_queue(void) {
    struct fid_eq *queue;
    struct fi_cq_tagged_entry entry;
    timer_t timer;
    OK(fi_eq_open(a.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &queue, NULL));
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_timer}, NULL));
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){{0, 10000000}, {0, 10000000}}, NULL));
    IS(fi_cq_sread(a.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
    IS(fi_eq_sread(queue, &(uint32_t){0}, &entry, sizeof entry, -1, 0), -FI_EAGAIN);
    IS(fi_cntr_wait(a.sent, 1, 50), -FI_ETIMEDOUT);
    OK(timer_delete(timer) || fi_close(&queue->fid));
}

static void names_are_looked_up_and_a_damaged_one_is_refused(void) {
    char names[3][64], text[64];
    size_t len = 0;
    IS(fi_getname(&a.ep->fid, NULL, &len), -FI_ETOOSMALL);
    IS(len, 64);
    for (int i = 0; i < 3; i++) OK(fi_av_lookup(a.av, B, names[i], &len));
    OK(memcmp(names[0], b.name, 64));
    OK(strncmp(fi_av_straddr(a.av, b.name, text, &len), "weftline://", 11));
    names[1][20] ^= 1;
    fi_addr_t addrs[3];
    IS(fi_av_insert(a.av, names, 3, addrs, 0, NULL), 2);
    IS(addrs[0] == 2 && addrs[1] == FI_ADDR_NOTAVAIL && addrs[2] == 3, 1);
    POST(fi_inject(a.ep, NULL, 0, 2));
    OK(fi_av_remove(a.av, addrs, 1, 0));
    IS(fi_inject(a.ep, NULL, 0, 2), -FI_EINVAL);
    IS(fi_av_insert(a.av, a.name, 1, addrs, 0, NULL), 1);
    IS(addrs[0], 2);
    POST(fi_inject(a.ep, NULL, 0, 2));
    OK(fi_recv(a.ep, NULL, 0, NULL, A, CONTEXT(1)));
    EXPECT(&a, 1, 0);
}

static void lists_of_every_size_arrive_with_their_tag_and_data(void) {
    for (size_t len = 0; len < LARGE; len = len * 7 + 1) {
        char *out = pattern(len, len), *in = calloc(1, len + 1);
        struct iovec from[] = {{out, len / 3}, {NULL, 0}, {out + len / 3, len - len / 3}};
        struct iovec to[] = {{in, len / 2}, {in + len / 2, len - len / 2 + 1}};
        struct fi_msg_tagged message = {from, NULL, 3, B, 1ull << 63 | 0xF5, 0, CONTEXT(1), ~len};
        POST(fi_trecvv(b.ep, to, NULL, 2, A, 1ull << 63 | 5, 0xF0, CONTEXT(2)));
        POST(fi_tsendmsg(a.ep, &message, FI_COMPLETION | FI_REMOTE_CQ_DATA));
        IS(EXPECT(&a, 1, 0).flags, FI_SEND | FI_TAGGED);
        struct fi_cq_err_entry entry = EXPECT(&b, 2, 0);
        IS(entry.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
        IS(entry.len == len && entry.tag == message.tag && entry.data == ~len, 1);
        OK(memcmp(in, out, len) || in[len]);
        free(in), free(out);
    }
}

static void a_directed_receive_takes_its_source_alone_and_plain_is_not_tagged(void) {
    char got[3] = {0};
    OK(fi_trecv(b.ep, &got[0], 1, NULL, B, 0, ~0ull, CONTEXT(1)));
    OK(fi_trecv(b.ep, &got[1], 1, NULL, ANY, 0, ~0ull, CONTEXT(2)));
    POST(fi_inject(a.ep, "p", 1, B));
    POST(fi_tinject(a.ep, "a", 1, B, 0));
    EXPECT(&b, 2, 0);
    POST(fi_tinject(b.ep, "b", 1, B, 0));
    EXPECT(&b, 1, 0);
    OK(fi_recv(b.ep, &got[2], 1, NULL, A, CONTEXT(3)));
    IS(EXPECT(&b, 3, 0).flags, FI_RECV | FI_MSG);
    OK(memcmp(got, "bap", 3));
    IS(fi_inject(a.ep, got, 449, B), -FI_EMSGSIZE);
}

static void errors_keep_their_place_and_have_their_text(void) {
    char room[4] = "...";
    for (int i = 1; i <= 3; i++) OK(fi_trecv(b.ep, room, 2, NULL, ANY, i, 0, CONTEXT(i)));
    POST(fi_tinject(a.ep, "x", 1, B, 1));
    POST(fi_tinjectdata(a.ep, "hello", 5, 9, B, 2));
    EXPECT(&b, 1, 0);
    struct fi_cq_err_entry entry = EXPECT(&b, 2, FI_ETRUNC);
    IS(entry.len == 2 && entry.olen == 3 && entry.tag == 2 && entry.data == 9 && !strcmp(room, "he."), 1);
    IS(says(&b, entry, "has 5 bytes, and the receive holds 2"), 1);
    OK(fi_cancel(&b.ep->fid, CONTEXT(2)));
    OK(fi_cancel(&b.ep->fid, CONTEXT(3)));
    EXPECT(&b, 3, FI_ECANCELED);
    QUIET(&b);
}

static void a_peek_finds_claims_and_discards(void) {
    char *out = pattern(LARGE, 1), *in = malloc(LARGE);
    struct fi_msg_tagged message = {&(struct iovec){in, LARGE}, NULL, 1, A, 7, 0, CONTEXT(1)};
    OK(fi_trecvmsg(b.ep, &message, FI_PEEK | FI_COMPLETION));
    EXPECT(&b, 1, FI_ENOMSG);
    IS(fi_trecvmsg(b.ep, &message, FI_CLAIM), -FI_EINVAL);
    OK(fi_tsend(a.ep, out, LARGE, NULL, B, 7, CONTEXT(2)));
    OK(fi_tsend(a.ep, out, LARGE - 1, NULL, B, 7, CONTEXT(3)));
    for (int discards = 0; discards < 2; discards++) {
        struct fi_cq_err_entry entry;
        do {
            turn();
            OK(fi_trecvmsg(b.ep, &message, FI_PEEK | FI_CLAIM | FI_COMPLETION));
        } while ((entry = next(&b)).err == FI_ENOMSG);
        IS(entry.len, LARGE - discards);
        OK(fi_trecvmsg(b.ep, &message, FI_CLAIM | FI_COMPLETION | (discards ? FI_DISCARD : 0)));
        EXPECT(&b, 1, 0), EXPECT(&a, 2 + discards, 0);
    }
    OK(memcmp(in, out, LARGE));
    free(in), free(out);
}

static void only_chosen_successes_make_entries_and_all_are_counted(void) {
    struct fi_msg message = {&(struct iovec){"x", 1}, NULL, 1, B, CONTEXT(1)};
    OK(fi_sendmsg(a.ep, &message, 0));
    POST(fi_inject(a.ep, "y", 1, B));
    POST(fi_sendmsg(a.ep, &message, FI_INJECT | FI_COMPLETION));
    EXPECT(&a, 1, 0);
    QUIET(&a);
    OK(fi_cntr_wait(a.sent, 3, 0));
    IS(fi_cntr_wait(a.sent, 4, 10), -FI_ETIMEDOUT);
    IS(fi_sendmsg(a.ep, &message, FI_FENCE), -FI_EBADFLAGS);
}

static void a_send_that_asks_for_delivery_waits_for_its_peer_and_for_no_receive(void) {
    enum { COUNT = 8 };
    POST(fi_inject(a.ep, NULL, 0, B));
    for (int i = 0; i < COUNT; i++) {
        size_t len = (size_t)i * i * 80;
        char *out = pattern(len, i);
        struct fi_msg_tagged message = {&(struct iovec){out, len}, NULL, 1, B, 4, 0, CONTEXT(1)};
        OK(fi_tsendmsg(a.ep, &message, FI_COMPLETION | (i % 2 ? FI_DELIVERY_COMPLETE : FI_TRANSMIT_COMPLETE)));
        for (int poll = 0; poll < 1000; poll++) IS(fi_cq_read(a.cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
        EXPECT(&a, 1, 0);
        free(memset(out, 0, len));
    }
    for (int i = 0; i < COUNT; i++) {
        // Each completes once, and outlives its sender.
        if (i == COUNT / 2) {
            QUIET(&a);
            IS(fi_cntr_read(a.sent), 1 + COUNT);
            close_side(&a);
            QUIET(&b);
        }
        char in[COUNT * COUNT * 80], *out = pattern(sizeof in, i);
        OK(fi_trecv(b.ep, in, sizeof in, NULL, A, 4, 0, CONTEXT(2)));
        IS(EXPECT(&b, 2, 0).len, i * i * 80);
        OK(memcmp(in, out, i * i * 80));
        free(out);
    }
}

static void a_delivered_send_completes_though_its_receiver_makes_no_further_call(void) {
    OK(fi_control(&a.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT | FI_COMPLETION | FI_DELIVERY_COMPLETE}));
    for (size_t len = 1; len < LARGE; len *= 11) {
        char *out = pattern(len, len), *in = malloc(len);
        struct fi_cq_tagged_entry entry;
        OK(fi_trecv(b.ep, in, len, NULL, A, 0, 0, CONTEXT(2)));
        OK(fi_tsend(a.ep, out, len, NULL, B, 0, CONTEXT(1)));
        EXPECT(&b, 2, 0);
        IS(fi_cq_sread(a.cq, &entry, 1, NULL, -1), 1);
        OK(memcmp(in, out, len));
        free(in), free(out);
    }
}

static void a_send_that_asks_for_a_match_waits_for_its_receive(void) {
    struct fi_msg_tagged message = {NULL, NULL, 0, B, 4, 0, CONTEXT(1)};
    OK(fi_tsendmsg(a.ep, &message, FI_COMPLETION | FI_MATCH_COMPLETE));
    QUIET(&a);
    OK(fi_trecv(b.ep, NULL, 0, NULL, ANY, 4, 0, NULL));
    EXPECT(&a, 1, 0);
}

static void post_multi(char *buffer, size_t len, int context) {
    struct fi_msg message = {&(struct iovec){buffer, len}, NULL, 1, ANY, CONTEXT(context)};
    OK(fi_recvmsg(b.ep, &message, FI_MULTI_RECV | FI_COMPLETION));
}

static void multi_receive_buffers_fill_in_order_and_are_released(void) {
    char first[10], second[10], third[10], last[4];
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){3}, sizeof(size_t)));
    post_multi(first, 10, 1), post_multi(second, 10, 2);
    OK(fi_recv(b.ep, last, 4, NULL, ANY, CONTEXT(3)));
    post_multi(third, 10, 4);
    const char *texts[] = {"abcd", "efgh", "ijklmn", "opqrs", "t"};
    for (int i = 0; i < 5; i++) POST(fi_inject(a.ep, texts[i], strlen(texts[i]), B));
    IS(EXPECT(&b, 1, 0).flags, FI_RECV | FI_MSG);
    struct fi_cq_err_entry entry = EXPECT(&b, 1, 0);
    IS(entry.buf == first + 4 && entry.len == 4 && entry.flags == (FI_RECV | FI_MSG | FI_MULTI_RECV), 1);
    IS(EXPECT(&b, 2, 0).len, 6);
    IS(EXPECT(&b, 2, 0).flags, FI_MULTI_RECV);
    IS(EXPECT(&b, 3, FI_ETRUNC).olen, 1);
    IS(EXPECT(&b, 4, 0).buf, third);
    OK(memcmp(first, "abcdefgh", 8) || memcmp(second, "ijklmn", 6) || memcmp(last, "opqr", 4) || *third != 't');
    OK(fi_cancel(&b.ep->fid, CONTEXT(4)));
    EXPECT(&b, 4, FI_ECANCELED);
}

static void a_multi_receive_buffer_is_kept_until_its_large_message_has_landed(void) {
    char *out = pattern(LARGE, 2), *in = malloc(LARGE + 1);
    post_multi(in, LARGE + 1, 1);
    OK(fi_send(a.ep, out, LARGE, NULL, B, NULL));
    struct fi_cq_err_entry entry = EXPECT(&b, 1, 0);
    IS(entry.len == LARGE && entry.flags & FI_MULTI_RECV && !memcmp(in, out, LARGE), 1);
    free(in), free(out);
}

static void injects_beyond_the_credit_can_be_received_last_first(void) {
    enum { COUNT = 100000 };
    for (uint64_t i = 0; i < COUNT; i++) POST(fi_tinject(a.ep, &i, 8, B, i));
    for (uint64_t i = COUNT, got; i-- > 0;) {
        OK(fi_trecv(b.ep, &got, 8, NULL, A, i, 0, CONTEXT(i)));
        EXPECT(&b, i, 0);
        IS(got, i);
    }
}

static void reads_and_writes_are_checked_by_their_target(void) {
    char *window = calloc(1, LARGE), *out = pattern(LARGE, 3), *in = malloc(LARGE);
    struct fid_mr *region, *readable;
    OK(fi_mr_reg(b.domain, window, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    IS(fi_mr_reg(b.domain, window, 8, FI_REMOTE_READ, 0, 0, 0, &readable, NULL), -FI_ENOKEY);
    OK(fi_mr_reg(b.domain, window, 8, FI_REMOTE_READ, 0, 77, 0, &readable, NULL));
    IS(fi_mr_key(readable), 77);
    OK(fi_writedata(a.ep, out, LARGE - 1, NULL, 42, B, 1, 0, CONTEXT(1)));
    IS(EXPECT(&b, 0, 0).data, 42);
    IS(EXPECT(&a, 1, 0).flags, FI_RMA | FI_WRITE);
    char byte = '!';
    OK(fi_inject_write(a.ep, &byte, 1, B, 0, 0));
    for (byte = 0; fi_cntr_read(a.accessed) < 2;) turn();
    OK(fi_read(a.ep, in, LARGE, NULL, B, 0, 0, CONTEXT(2)));
    EXPECT(&a, 2, 0);
    OK(*in != '!' || memcmp(in + 1, out, LARGE - 1));
    OK(fi_write(a.ep, "no", 2, NULL, B, LARGE - 1, 0, CONTEXT(3)));
    EXPECT(&a, 3, FI_EACCES);
    OK(fi_write(a.ep, "no", 2, NULL, B, 0, 77, CONTEXT(4)));
    IS(says(&a, EXPECT(&a, 4, FI_EACCES), "not registered with that right"), 1);
    OK(fi_close(&region->fid) || fi_close(&readable->fid));
    OK(fi_write(a.ep, "no", 2, NULL, B, 0, 0, CONTEXT(5)));
    EXPECT(&a, 5, FI_EKEYREJECTED);
    IS(fi_cntr_readerr(a.accessed), 3);
    OK(memcmp(window, in, LARGE));
    struct fi_weftline_domain_ops *extension;
    OK(fi_open_ops(&b.domain->fid, FI_WEFTLINE_DOMAIN_OPS, 0, (void **)&extension, NULL));
    OK(extension->size != sizeof *extension || extension->invalidate(b.domain, window, LARGE));
    free(window), free(in), free(out);
}

static void the_entry_of_a_write_with_data_has_its_length(void) {
    size_t lens[] = {0, 1, LARGE, 448, 70000, 5};
    char *window = calloc(1, LARGE), *out = pattern(LARGE, 4);
    struct fid_mr *region;
    OK(fi_mr_reg(b.domain, window, LARGE, FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    for (int i = 0; i < 6; i++) {
        // One that fails makes no entry at the target, and changes no other's.
        OK(fi_writedata(a.ep, out, 77, NULL, 99, B, LARGE, 0, NULL));
        OK(lens[i] > 64 ? fi_writedata(a.ep, out, lens[i], NULL, i, B, 0, 0, NULL)
                        : fi_inject_writedata(a.ep, out, lens[i], i, B, 0, 0));
    }
    for (int i = 0; i < 6; i++) {
        struct fi_cq_err_entry entry = EXPECT(&b, 0, 0);
        IS(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        IS(entry.data, i);
        IS(entry.len, lens[i]);
    }
    while (fi_cntr_read(a.accessed) < 6) turn();
    IS(fi_cntr_readerr(a.accessed), 6);
    IS(fi_cntr_read(a.sent), 0);
    OK(fi_close(&region->fid));
    free(window), free(out);
}

static void a_cancel_finds_each_kind_of_receive_and_takes_one_at_a_time(void) {
    static char room[1 << 16];
    post_multi(room, 100, 9);
    for (int round = 0; round < 2000; round++) {
        OK(fi_trecv(b.ep, room, 1, NULL, A, 0, 0, CONTEXT(1)));
        OK(fi_trecv(b.ep, room, sizeof room, NULL, ANY, 0, 0, CONTEXT(2)));
        OK(fi_trecv(b.ep, room, 1, NULL, ANY, 1, 0, CONTEXT(2)));
        OK(fi_recv(b.ep, room, 1, NULL, ANY, CONTEXT(3)));
        for (const char *context = "2312"; *context; context++) {
            OK(fi_cancel(&b.ep->fid, CONTEXT(*context - '0')));
            EXPECT(&b, *context - '0', FI_ECANCELED);
        }
    }
    OK(fi_cancel(&b.ep->fid, CONTEXT(2)));
    QUIET(&b);
}

static void atomics_apply_in_order_and_give_the_old_value(void) {
    struct { int op; int32_t operand, old; } steps[] = {
        {FI_SUM, -7, 5},  {FI_MIN, 3, -2}, {FI_MAX, 3, -2}, {FI_BOR, 12, 3}, {FI_BAND, 6, 15},        {FI_BXOR, 3, 6},
        {FI_LAND, 9, 5},  {FI_LXOR, 4, 1}, {FI_LOR, 8, 0},  {FI_ATOMIC_WRITE, 20, 1}, {FI_ATOMIC_READ, 0, 20}};
    struct { int32_t narrow, beside; uint64_t wide; } window = {5, 99, 0};
    int32_t old[12] = {0};
    struct fid_mr *region;
    OK(fi_mr_reg(b.domain, &window, 16, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &region, NULL));
    for (int i = 0; i < 11; i++)
        OK(fi_fetch_atomic(a.ep, &steps[i].operand, 1, NULL, &old[i], NULL, B, 0, 1, FI_INT32, steps[i].op, CONTEXT(i)));
    for (int i = 0; i < 11; i++) IS((EXPECT(&a, i, 0), old[i]), steps[i].old);
    uint64_t high = 1ull << 63, nine = 9, before;
    OK(fi_inject_atomic(a.ep, &high, 1, B, 8, 1, FI_UINT64, FI_MAX));
    OK(fi_compare_atomic(a.ep, &nine, 1, NULL, &high, NULL, &before, NULL, B, 8, 1, FI_UINT64, FI_CSWAP, CONTEXT(1)));
    IS(EXPECT(&a, 1, 0).flags, FI_ATOMIC | FI_READ);
    IS(before == high && window.wide == 9 && window.narrow == 20 && window.beside == 99 && old[11] == 0, 1);
    size_t count;
    IS(fi_atomicvalid(a.ep, FI_DOUBLE, FI_SUM, &count), -FI_EOPNOTSUPP);
    IS(fi_compare_atomicvalid(a.ep, FI_INT64, FI_CSWAP, &count) == 0 && count == 1, 1);
    IS(fi_atomic(a.ep, old, 2, NULL, B, 0, 1, FI_INT32, FI_SUM, NULL), -FI_EMSGSIZE);
    OK(fi_close(&region->fid));
}

static void a_peer_that_has_left_fails_sends_and_not_receives(void) {
    close_side(&b);
    OK(fi_trecv(a.ep, NULL, 0, NULL, B, 0, 0, CONTEXT(1)));
    OK(fi_tsend(a.ep, NULL, 0, NULL, B, 0, CONTEXT(2)));
    IS(says(&a, EXPECT(&a, 2, FI_EHOSTUNREACH), "cannot reach peer 1"), 1);
    IS(fi_tinject(a.ep, NULL, 0, B, 0), -FI_EHOSTUNREACH);
    OK(fi_trecv(a.ep, NULL, 0, NULL, B, 0, 0, CONTEXT(3)));
    QUIET(&a);
    for (int context = 3; context > 0; context -= 2) {
        OK(fi_cancel(&a.ep->fid, CONTEXT(context)));
        EXPECT(&a, context, FI_ECANCELED);
    }
}

enum { THREADS = 3, EACH = 5000 };

static void *send_many(void *tag) {
    for (uint64_t i = 0; i < EACH; i++) POST(fi_tinject(a.ep, &i, 8, B, (uintptr_t)tag));
    return NULL;
}

static void threads_share_an_endpoint_and_a_signal_ends_a_wait(void) {
    pthread_t threads[THREADS];
    uint64_t due[THREADS] = {0}, got;
    struct fi_cq_tagged_entry entry;
    for (int i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, send_many, CONTEXT(i)));
    for (int i = 0; i < THREADS * EACH; i++) {
        OK(fi_trecv(b.ep, &got, 8, NULL, ANY, 0, ~0ull, NULL));
        IS(fi_cq_sread(b.cq, &entry, 1, NULL, -1), 1);
        IS(got, due[entry.tag]++);
    }
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    IS(fi_cq_sread(b.cq, &entry, 1, NULL, 5), -FI_EAGAIN);
    OK(fi_cq_signal(b.cq));
    IS(fi_cq_sread(b.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
}

static void *wait_on_queue(void *id) {
    __atomic_store_n((long *)id, syscall(SYS_gettid), __ATOMIC_RELEASE);
    IS(fi_cq_sread(b.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAGAIN);
    return NULL;
}

static int sleeps(long *id) {
    char path[64], state = 0;
    sprintf(path, "/proc/self/task/%ld/stat", __atomic_load_n(id, __ATOMIC_ACQUIRE));
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    IS(fscanf(file, "%*d %*s %c", &state), 1);
    fclose(file);
    return state == 'S';
}

static void one_signal_ends_the_wait_of_every_thread(void) {
    pthread_t threads[THREADS];
    long ids[THREADS] = {0};
    for (int i = 0; i < THREADS; i++) {
        OK(pthread_create(&threads[i], NULL, wait_on_queue, &ids[i]));
        while (!sleeps(&ids[i])) usleep(1000);
    }
    OK(fi_cq_signal(b.cq));
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
}

static void run_cases(void) {
    RUN(only_what_is_there_is_offered);
    RUN(an_answer_has_at_least_what_the_hints_ask);
    RUN_ON("127.0.0.1", socket_addresses_are_inserted_in_ranges_and_as_text);
    RUN(an_event_queue_carries_the_callers_events_among_its_own);
    RUN(a_unix_signal_ends_a_wait_on_either_kind_of_queue);
    RUN(names_are_looked_up_and_a_damaged_one_is_refused);
    RUN(lists_of_every_size_arrive_with_their_tag_and_data);
    RUN(a_directed_receive_takes_its_source_alone_and_plain_is_not_tagged);
    RUN(errors_keep_their_place_and_have_their_text);
    RUN(a_peek_finds_claims_and_discards);
    RUN(only_chosen_successes_make_entries_and_all_are_counted);
    RUN(a_send_that_asks_for_delivery_waits_for_its_peer_and_for_no_receive);
    RUN(a_delivered_send_completes_though_its_receiver_makes_no_further_call);
    RUN(a_send_that_asks_for_a_match_waits_for_its_receive);
    RUN(multi_receive_buffers_fill_in_order_and_are_released);
    RUN(a_multi_receive_buffer_is_kept_until_its_large_message_has_landed);
    RUN(injects_beyond_the_credit_can_be_received_last_first);
    RUN(reads_and_writes_are_checked_by_their_target);
    RUN(the_entry_of_a_write_with_data_has_its_length);
    RUN(a_cancel_finds_each_kind_of_receive_and_takes_one_at_a_time);
    RUN(atomics_apply_in_order_and_give_the_old_value);
    RUN(a_peer_that_has_left_fails_sends_and_not_receives);
    RUN(threads_share_an_endpoint_and_a_signal_ends_a_wait);
    RUN(one_signal_ends_the_wait_of_every_thread);
}
