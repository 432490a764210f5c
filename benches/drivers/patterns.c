// One rank of another stack in the race: the tagged tests of `weftline perf` and the tests of race-collectives.rs, step
// for step, over the stack that it is linked with.
// Usage: PROGRAM SOCKET RANKS [RANK]. Rank 0 leads on CPU 0, and all others share CPU 1.
// race.py sends "TEST SIZE COUNT WINDOW TOUCH" on the socket, and each rank answers with its seconds. It then makes
// progress until an empty line says that all have finished, and sleeps until the next trial.
#define _GNU_SOURCE
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "stack.h"

enum { CONTROL, DATA, QUEUE };

int rank, ranks;
static int control, peer, touch;
static long window, word;
static size_t size;
static char *buffers[MAX_POSTED];

void need(int ok, const char *what) {
    if (!ok) fprintf(stderr, "rank %d: %s failed\n", rank, what), _exit(1);
}

// Senders that share a CPU must hand it on.
void idle(void) {
    if (ranks > 2 && rank) sched_yield();
}

void exchange_names(const void *mine, size_t length, char all[][NAME_SIZE]) {
    char name[NAME_SIZE] = {rank};
    need(length < NAME_SIZE, "fitting the name");
    memcpy(name + 1, mine, length);
    need(write(control, name, NAME_SIZE) == NAME_SIZE, "sending the name");
    for (int r = 0; r < ranks; r++) need(read(control, all[r], NAME_SIZE) > 0, "receiving a name");
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void fill(long first, long len) {
    for (long i = 0; touch && i < len; i++) memset(buffers[i], (char)(first + i), size);
}

static void skim(long first, long from, long len) {
    for (long i = 0; touch && i < len; i++) {
        char wrong = 0;
        for (size_t at = 0; at < size; at += 64) wrong |= buffers[from + i][at] ^ (char)(first + i);
        need(!wrong, "checking a message");
    }
}

static void tell(void) { send_now(peer, CONTROL, &word, 8); }
static void hear(void) { recv_now(peer, CONTROL, &word, 8); }
static void finish(void) { rank ? tell() : hear(); }

#define EACH_WINDOW(count) for (long first = 0, len; (len = count - first < window ? count - first : window) > 0; first += len)
#define UP for (long i = 0; i < len; i++)
#define DOWN for (long i = len; i--;)

static void latency(long count) {
    for (long n = 0; n < count; n++) {
        if (rank) recv_now(peer, DATA, buffers[1], size), skim(n, 1, 1);
        fill(n, 1), send_now(peer, DATA, buffers[0], size);
        if (!rank) recv_now(peer, DATA, buffers[1], size), skim(n, 1, 1);
    }
}

static void stream(long count) {
    EACH_WINDOW(count) {
        if (rank) {
            UP post_recv(peer, DATA, buffers[i], size);
            wait_all(), skim(first, 0, len);
        } else {
            fill(first, len);
            UP post_send(peer, DATA, buffers[i], size);
            wait_all();
        }
    }
    finish();
}

static void exchange(long count) {
    EACH_WINDOW(count) {
        fill(first, len);
        UP post_recv(peer, DATA, buffers[window + i], size);
        UP post_send(peer, DATA, buffers[i], size);
        wait_all(), skim(first, window, len);
    }
    finish();
}

static void fan_in(long count) {
    long total = rank ? count : count * (ranks - 1);
    if (rank) hear();
    for (int to = 1; !rank && to < ranks; to++) send_now(to, CONTROL, &word, 8);
    EACH_WINDOW(total) {
        UP rank ? post_send(0, DATA, buffers[i], size) : post_recv(ANY, DATA, buffers[i], size);
        wait_all();
    }
}

static void posted(long count) {
    EACH_WINDOW(count) {
        if (rank) {
            UP post_recv(peer, QUEUE + i, buffers[i], size);
            post_send(peer, CONTROL, &word, 8), wait_all(), skim(first, 0, len);
        } else {
            fill(first, len), hear();
            DOWN post_send(peer, QUEUE + i, buffers[i], size);
            wait_all();
        }
    }
    finish();
}

static void unexpected(long count) {
    EACH_WINDOW(count) {
        if (rank) {
            hear();
            DOWN post_recv(peer, QUEUE + i, buffers[i], size);
            wait_all(), skim(first, 0, len), tell();
        } else {
            fill(first, len);
            UP post_send(peer, QUEUE + i, buffers[i], size);
            post_send(peer, CONTROL, &word, 8), wait_all(), hear();
        }
    }
}

static void barrier(long count) {
    for (long n = 0; n < count; n++) barrier_all();
}

static void allreduce(long count) {
    double *values = (double *)buffers[0], *last = values + size / sizeof *values - 1;
    for (long n = 0; n < count; n++) {
        *last = n + rank;
        sum_all(values, size / sizeof *values);
        need(*last == 2 * n + 1, "checking a sum");
    }
}

static void broadcast_from(int roots, long count) {
    double *last = (double *)(buffers[0] + size) - 1;
    for (long n = 0; n < count; n++) {
        if (rank == n % roots) *last = n;
        broadcast_all(n % roots, buffers[0], size);
        need(*last == n, "checking a broadcast");
    }
    barrier_all();
}

// The two ranks take turns as the root, so each broadcast has arrived before the next begins.
static void broadcast(long count) { broadcast_from(2, count); }
static void broadcast_stream(long count) { broadcast_from(1, count); }

static const struct { const char *name; void (*run)(long); } TESTS[] = {
    {"tag-latency", latency}, {"tag-stream", stream}, {"tag-exchange", exchange},
    {"tag-fan-in", fan_in},   {"tag-posted", posted}, {"tag-unexpected", unexpected},
    {"barrier", barrier},     {"allreduce", allreduce}, {"broadcast", broadcast}, {"broadcast-stream", broadcast_stream},
};

static double round_of(void (*run)(long), long count) {
    if (run != fan_in) rank ? (hear(), tell()) : (tell(), hear());
    double start = now();
    run(count);
    return now() - start;
}

static double trial(const char *line) {
    char name[32];
    long count;
    void (*run)(long) = NULL;
    need(sscanf(line, "%31s %zu %ld %ld %d", name, &size, &count, &window, &touch) == 5, "reading the trial");
    for (size_t t = 0; t < sizeof TESTS / sizeof *TESTS; t++)
        if (!strcmp(name, TESTS[t].name)) run = TESTS[t].run;
    long held = run == exchange ? 2 * window : window < 2 ? 2 : window, warm_up = (count + 9) / 10;
    need(run && held < MAX_POSTED, "fitting the trial");
    for (long i = 0; i < held; i++) need(!!(buffers[i] = malloc(size)), "malloc"), memset(buffers[i], 0xA5, size);
    round_of(run, warm_up < window ? window : warm_up);
    double seconds = round_of(run, count);
    for (long i = 0; i < held; i++) free(buffers[i]);
    return seconds;
}

int main(int argc, char **argv) {
    need(argc >= 3 && (ranks = atoi(argv[2])) <= MAX_RANKS, "reading the command line");
    rank = argc > 3 ? atoi(argv[3]) : 0;
    struct sockaddr_un at = {.sun_family = AF_UNIX};
    strncpy(at.sun_path, argv[1], sizeof at.sun_path - 1);
    need(!connect(control = socket(AF_UNIX, SOCK_SEQPACKET, 0), (void *)&at, sizeof at), "connect");
    stack_open();
    cpu_set_t cpu;
    CPU_ZERO(&cpu);
    CPU_SET(rank > 0, &cpu);
    need(!sched_setaffinity(0, sizeof cpu, &cpu), "pinning");
    peer = !rank;
    for (;;) {
        char line[128] = {0};
        if (read(control, line, sizeof line - 1) <= 0) _exit(0);
        dprintf(control, "%d %.9f", rank, trial(line));
        while (!poll(&(struct pollfd){control, POLLIN, 0}, 1, 0)) stack_progress(), sched_yield();
        if (read(control, line, sizeof line) <= 0) _exit(0);
    }
}
