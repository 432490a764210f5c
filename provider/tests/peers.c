// Peers that refuse, restart, come and go, or lack the key. Every operation on them ends, and none is kept for ever.
#include <limits.h>
#include <malloc.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "rig.h"

#define LOOPBACK "127.0.0.1"

static fi_addr_t introduce(struct side *side, struct side *other) {
    fi_addr_t addr;
    IS(fi_av_insert(side->av, other->name, 1, &addr, 0, NULL), 1);
    return addr;
}

// Opens a side again with one variable set.
static void reopen_with(struct side *side, const char *node, const char *name, const char *value) {
    char *before = getenv(name);
    close_side(side);
    setenv(name, value, 1);
    open_side(side, node, NULL);
    before ? setenv(name, before, 1) : unsetenv(name);
}

static void carry(struct side *from, fi_addr_t addr, struct side *to, char byte) {
    char got = 0;
    OK(fi_recv(to->ep, &got, 1, NULL, ANY, CONTEXT(1)));
    POST(fi_inject(from->ep, &byte, 1, addr));
    EXPECT(to, 1, 0);
    IS(got, byte);
}

static const char *port_of(struct side *side) {
    static char port[8];
    sprintf(port, "%d", ntohs(((struct sockaddr_in *)side->name)->sin_port));
    return port;
}

static void a_full_peer_fails_each_kind_of_call_until_it_has_room(void) {
    reopen_with(&b, NULL, "WEFTLINE_MAX_PEERS", "1");
    open_side(&c, NULL, NULL);
    carry(&c, introduce(&c, &b), &b, 'c');
    fi_addr_t full = introduce(&a, &b);
    struct fi_msg message = {NULL, NULL, 0, full, CONTEXT(2)};
    OK(fi_sendmsg(a.ep, &message, FI_MATCH_COMPLETE));
    IS(says(&a, EXPECT(&a, 2, FI_ECONNREFUSED), "WEFTLINE_MAX_PEERS"), 1);
    IS(fi_tinject(a.ep, NULL, 0, full, 0), -FI_ECONNREFUSED);
    // Each of these dials again, and is refused again.
    uint64_t word = 1;
    POST(fi_write(a.ep, &word, 8, NULL, full, 0, 0, CONTEXT(3)));
    EXPECT(&a, 3, FI_ECONNREFUSED);
    IS(fi_atomic(a.ep, &word, 1, NULL, full, 0, 0, FI_UINT64, FI_SUM, NULL), -FI_ECONNREFUSED);
    close_side(&c);
    QUIET(&b);
    carry(&a, full, &b, 'a');
}

static void a_sender_without_descriptors_gets_errors_until_it_has_some(void) {
    // The library would raise a soft limit, so every descriptor below a hard one is taken.
    enum { LIMIT = 512 };
    int taken[LIMIT], count = 0;
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
    while ((taken[count] = dup(2)) >= 0) count++;
    for (int i = 0; i < 2; i++) IS(ANSWER(fi_inject(a.ep, NULL, 0, B)), -FI_ECONNREFUSED);
    while (count > 0) OK(close(taken[--count]));
    carry(&a, B, &b, 'a');
}

static void sends_are_taken_up_to_the_advertised_limit_and_then_fail(void) {
    IS(a.info->tx_attr->size >= 4000000, 1);
    // The peer makes no progress, so none finishes.
    for (size_t i = 0; i < a.info->tx_attr->size; i++) OK(fi_tsend(a.ep, NULL, 0, NULL, B, 0, NULL));
    IS(fi_tsend(a.ep, NULL, 0, NULL, B, 0, NULL), -FI_ENOSPC);
    IS(fi_tinject(a.ep, NULL, 0, B, 0), -FI_ENOSPC);
    IS(fi_read(a.ep, NULL, 0, NULL, B, 0, 0, NULL), -FI_ENOSPC);
    carry(&a, A, &a, 'a');
}

static void a_server_that_closes_and_opens_again_is_the_same_entry(void) {
    const char *port = port_of(&b);
    char got[3] = {0};
    POST(fi_trecv(a.ep, &got[0], 1, NULL, B, 1, 0, CONTEXT(2)));
    POST(fi_trecv(a.ep, &got[1], 1, NULL, B, 1, 0, CONTEXT(3)));
    POST(fi_tinject(b.ep, "o", 1, A, 2));
    for (int restart = 0; restart < 2; restart++) {
        close_side(&b);
        QUIET(&a);
        open_side(&b, LOOPBACK, port);
        // The first time a send finds the new server. The second time the client only waits for it.
        if (restart == 0) carry(&a, B, &b, 'a');
        fi_addr_t client = introduce(&b, &a);
        POST(fi_tinject(b.ep, &"12"[restart], 1, client, 1));
        EXPECT(&a, 2 + restart, 0);
    }
    OK(fi_trecv(a.ep, &got[2], 1, NULL, B, 2, 0, CONTEXT(4)));
    EXPECT(&a, 4, 0);
    OK(memcmp(got, "12o", 3));
}

static void a_killed_server_fails_one_send_and_its_successor_gets_the_next(void) {
    const char *port = port_of(&b);
    close_side(&b);
    IS(ANSWER(fi_inject(a.ep, NULL, 0, B)), -FI_EHOSTUNREACH);
    pid_t server = fork();
    if (!server) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        a.ep = NULL;
        for (open_side(&b, LOOPBACK, port);;) turn();
    }
    // However long the server takes to start.
    while (ANSWER(fi_inject(a.ep, NULL, 0, B)) == -FI_EHOSTUNREACH) {}
    OK(fi_recv(a.ep, NULL, 0, NULL, B, CONTEXT(2)));
    OK(kill(server, SIGKILL));
    IS(waitpid(server, NULL, 0), server);
    EXPECT(&a, 2, FI_ECONNRESET);
    open_side(&b, LOOPBACK, port);
    IS(fi_inject(a.ep, NULL, 0, B), -FI_ECONNRESET);
    carry(&a, B, &b, 'a');
}

static void removing_an_entry_loses_none_of_its_peers_messages(void) {
    char got = 0;
    carry(&b, A, &a, 'b');
    POST(fi_tinject(a.ep, "1", 1, B, 0));
    OK(fi_av_remove(b.av, &(fi_addr_t){A}, 1, 0));
    QUIET(&b);
    POST(fi_tinject(a.ep, "2", 1, B, 0));
    close_side(&a);
    QUIET(&b);
    OK(fi_trecv(b.ep, &got, 1, NULL, ANY, 0, 0, CONTEXT(2)));
    IS((EXPECT(&b, 2, 0), got), '1');
    struct fi_msg_tagged message = {&(struct iovec){&got, 1}, NULL, 1, ANY, 0, 0, CONTEXT(3)};
    OK(fi_trecvmsg(b.ep, &message, FI_PEEK | FI_CLAIM | FI_COMPLETION));
    EXPECT(&b, 3, 0);
    QUIET(&b);
    OK(fi_trecvmsg(b.ep, &message, FI_CLAIM | FI_COMPLETION));
    IS((EXPECT(&b, 3, 0), got), '2');
}

static size_t heap_in_use(void) {
    QUIET(&b);
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

// In turn, a client's entry is removed before it closes, after it closes, or never made.
static void clients_that_have_gone_leave_nothing_behind(void) {
    // A peer that is kept takes more than this. Bounded lists of recent peers take less.
    enum { WARM_UP = 15, CLIENTS = 90, MOST_BYTES_EACH = 600 };
    const char *node = a.info->addr_format == FI_SOCKADDR_IN ? LOOPBACK : NULL;
    size_t before = 0;
    for (int client = 0; client < WARM_UP + CLIENTS; client++) {
        if (client == WARM_UP) before = heap_in_use();
        open_side(&c, node, NULL);
        carry(&c, introduce(&c, &b), &b, 'c');
        fi_addr_t addr = client % 3 < 2 ? introduce(&b, &c) : ANY;
        if (addr != ANY) carry(&b, addr, &c, 'b');
        if (client % 3 == 0) OK(fi_av_remove(b.av, &addr, 1, 0));
        close_side(&c);
        for (int poll = 0; poll < 1000; poll++) turn();
        if (client % 3 == 1) OK(fi_av_remove(b.av, &addr, 1, 0));
    }
    ssize_t each = ((ssize_t)heap_in_use() - (ssize_t)before) / CLIENTS;
    IS(each > MOST_BYTES_EACH ? each : 0, 0);
}

static void only_callers_with_the_listeners_key_get_in(void) {
    char other_file[PATH_MAX];
    snprintf(other_file, sizeof other_file, "%s/another-users-key", getenv("HOME"));
    const char *choices[][2] = {{"WEFTLINE_KEY_FILE", other_file}, {"WEFTLINE_ADMIT", "everyone"}, {"FI_WEFTLINE_KEY", "a secret"}};
    carry(&a, B, &b, 'a');
    for (int i = 0; i < 3; i++) {
        reopen_with(&a, LOOPBACK, choices[i][0], choices[i][1]);
        fi_addr_t server = introduce(&a, &b);
        IS(ANSWER(fi_inject(a.ep, NULL, 0, server)), -FI_ECONNREFUSED);
        reopen_with(&c, LOOPBACK, choices[i][0], choices[i][1]);
        carry(&a, introduce(&a, &c), &c, 'a');
    }
}

static void run_cases(void) {
    RUN(a_full_peer_fails_each_kind_of_call_until_it_has_room);
    RUN(a_sender_without_descriptors_gets_errors_until_it_has_some);
    // The limit is the same on every transport, and takes a gigabyte to reach.
    if (!strcmp(getenv("WEFTLINE_TRANSPORTS"), "shm")) RUN(sends_are_taken_up_to_the_advertised_limit_and_then_fail);
    RUN_ON(LOOPBACK, a_server_that_closes_and_opens_again_is_the_same_entry);
    RUN_ON(LOOPBACK, a_killed_server_fails_one_send_and_its_successor_gets_the_next);
    RUN_ON(LOOPBACK, only_callers_with_the_listeners_key_get_in);
    for (int sockets = 0; sockets < 2; sockets++) {
        RUN_ON(sockets ? LOOPBACK : NULL, removing_an_entry_loses_none_of_its_peers_messages);
        RUN_ON(sockets ? LOOPBACK : NULL, clients_that_have_gone_leave_nothing_behind);
    }
}
