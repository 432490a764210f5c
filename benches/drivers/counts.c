// Counts what a tagged message costs through UCP on a stepped software ConnectX. benches/counts.py runs it.
//
// One thread drives a sender and a receiver. Each message finds its receive posted, uses the same two buffers as the one
// before, and ends before the next starts. For each size in the arguments it prints one line of JSON.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

// Credits and acknowledgements are rare, so the device's counts need many messages. Tracing is slow, so it gets few.
enum { WARM_UP = 1200, COUNTED = 2048, TRACED = 16, MOST_BYTES = 64 << 20, TRAP_FLAG = 0x100 };

struct device_counts {
    uint64_t doorbells, reads, registrations;
};

static uint32_t (*connectx_step)(void);
static void (*connectx_counts)(struct device_counts *);
static ucp_worker_h sender, receiver;
static ucp_ep_h endpoint;
static volatile uint64_t instructions, system_calls, milliseconds;
static volatile int is_tracing;

static void need(int condition, const char *what) {
    if (!condition) fprintf(stderr, "counts: %s failed\n", what), exit(1);
}

// Takes the place of the C library's, so that no timer fires in the middle of a count. Until `milliseconds` is set,
// this is the real clock, by which UCX calibrates its own.
int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!milliseconds) return syscall(SYS_clock_gettime, clock, time);
    *time = (struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000};
    return 0;
}

// The trap flag brings this after each instruction. The kernel clears it within signal handlers, so the model's work at
// a doorbell is not counted.
static void on_trap(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *next = (void *)registers[REG_RIP];
    if (!is_tracing) {
        registers[REG_EFL] &= ~TRAP_FLAG;
        return;
    }
    registers[REG_EFL] |= TRAP_FLAG;
    instructions++;
    system_calls += next[0] == 0x0f && next[1] == 0x05;
    // `rep movsb` would trap after each byte, and counts as one instruction.
    if (next[0] == 0xf3 && next[1] == 0xa4) {
        memmove((void *)registers[REG_RDI], (void *)registers[REG_RSI], registers[REG_RCX]);
        registers[REG_RDI] += registers[REG_RCX];
        registers[REG_RSI] += registers[REG_RCX];
        registers[REG_RCX] = 0;
    }
}

static inline void trace(int on) {
    is_tracing = on;
    if (on) __asm__ volatile("int3" ::: "memory");
}

static int is_done(void **request) {
    need(!UCS_PTR_IS_ERR(*request), "posting");
    if (!*request) return 1;
    ucs_status_t status = ucp_request_check_status(*request);
    if (status == UCS_INPROGRESS) return 0;
    need(status == UCS_OK, "an operation");
    ucp_request_free(*request);
    *request = NULL;
    return 1;
}

// Moves one message, and returns how often the device had to run before it was received. A side is polled only while
// its operation is unfinished.
static int carry(const void *message, void *room, size_t size, int traced) {
    static const ucp_request_param_t PLAIN;
    int steps = 0;
    trace(traced);
    void *receive = ucp_tag_recv_nbx(receiver, room, size, 1, -1, &PLAIN);
    void *send = ucp_tag_send_nbx(endpoint, message, size, 1, &PLAIN);
    for (int is_received = 0, is_sent = is_done(&send); !is_received || !is_sent;) {
        trace(0);
        int is_idle = !connectx_step();
        steps += !is_idle && !is_received;
        milliseconds += is_idle && !traced;
        trace(traced);
        if (!is_received || is_idle) ucp_worker_progress(receiver), is_received = is_done(&receive);
        if (!is_sent || is_idle) ucp_worker_progress(sender), is_sent = is_done(&send);
    }
    trace(0);
    return steps;
}

// The bytes of this process's writable memory that hold `word`, outside the stack, the model and `message`.
static size_t traces_of(uint64_t word, const char *message, size_t size) {
    size_t bytes = 0;
    char line[512], rights[5], *start, *end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) {
        sscanf(line, "%p-%p %4s", &start, &end, rights);
        if (strncmp(rights, "rw", 2) || strstr(line, "[stack]") || strstr(line, "/fabric")) continue;
        for (char *at = start; (at = memmem(at, end - at, &word, sizeof word)); at += sizeof word)
            bytes += at < message || at >= message + size ? sizeof word : 0;
    }
    fclose(maps);
    return bytes;
}

static void count(size_t size) {
    char *message = calloc(1, size), *room = calloc(1, size);
    int most = MOST_BYTES / size, counted = most < COUNTED ? most : COUNTED, steps = 0;
    for (int i = 0; i < WARM_UP && i < most; i++) carry(message, room, size, 0);

    struct device_counts before, after;
    connectx_counts(&before);
    for (int i = 0; i < counted; i++) steps += carry(message, room, size, 0);
    connectx_counts(&after);

    instructions = system_calls = 0;
    for (int i = 0; i < TRACED; i++) carry(message, room, size, 1);

    // Each place that the message has passed through holds it afterwards. The device has written one of those.
    uint64_t word = 0x9e3779b97f4a7c15 * (size + 1);
    for (size_t at = 0; at < size; at += sizeof word) memcpy(message + at, &word, sizeof word);
    carry(message, room, size, 0);
    need(!memcmp(message, room, size), "the comparison");
    double copies = (double)traces_of(word, message, size) / size - 1, each = 1.0 / counted;

    // A read is one step of the device, and two trips.
    printf("{\"size\": %zu, \"instructions\": %f, \"system calls\": %f, \"doorbells\": %f, \"copies\": %f, "
           "\"trips\": %f, \"registrations\": %f}\n",
           size, (double)instructions / TRACED, (double)system_calls / TRACED, (after.doorbells - before.doorbells) * each,
           copies, steps * each + (after.reads > before.reads), (after.registrations - before.registrations) * each);
}

static ucp_worker_h open_worker(void) {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    need(!ucp_init(&features, NULL, &context) && !ucp_worker_create(context, &single, &worker), "opening a worker");
    return worker;
}

static ucp_ep_h open_endpoint(ucp_worker_h from, ucp_worker_h to) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_ep_h opened;
    size_t length;
    need(!ucp_worker_get_address(to, (ucp_address_t **)&params.address, &length), "ucp_worker_get_address");
    need(!ucp_ep_create(from, &params, &opened), "ucp_ep_create");
    return opened;
}

int main(int count_of_arguments, char **arguments) {
    connectx_step = dlsym(RTLD_DEFAULT, "connectx_step");
    connectx_counts = dlsym(RTLD_DEFAULT, "connectx_counts");
    need(connectx_step && connectx_counts, "finding the software ConnectX");
    sender = open_worker();
    receiver = open_worker();
    endpoint = open_endpoint(sender, receiver);
    open_endpoint(receiver, sender);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    milliseconds = (now.tv_sec + 1) * 1000;
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    for (int i = 1; i < count_of_arguments; i++) count(strtoul(arguments[i], NULL, 10)), fflush(stdout);
    _Exit(0);
}
