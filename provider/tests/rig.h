// Endpoints in one process, each with a domain of its own, and what the cases share.
#pragma GCC diagnostic ignored "-Wunused-function"
#include <netinet/in.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define API FI_VERSION(1, 17)
#define ANY FI_ADDR_UNSPEC
#define CONTEXT(number) ((void *)(uintptr_t)(number))

#define IS(got, wanted)                                                                          \
    do {                                                                                         \
        long long got_ = (long long)(got), wanted_ = (long long)(wanted);                        \
        if (got_ == wanted_) break;                                                              \
        printf("line %d: %s is %lld, and not %lld\n", __LINE__, #got, got_, wanted_), _exit(1);  \
    } while (0)
#define OK(call) IS(call, 0)
// Repeats a call that says to try again, and gives its answer.
#define ANSWER(call)                                     \
    ({                                                   \
        ssize_t answer_;                                 \
        while ((answer_ = (call)) == -FI_EAGAIN) turn(); \
        answer_;                                         \
    })
#define POST(call) IS(ANSWER(call), 0)
#define RUN_ON(node, case) run(#case, node, case)
#define RUN(case) run(#case, NULL, case)

struct side {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_cntr *sent, *accessed;
    struct fid_ep *ep;
    char name[64];
};

// After open_both, a and b each know a as 0 and b as 1. Some cases open c too.
static struct side a, b, c;
enum { A, B };

static struct fi_info *wishes(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV;
    hints->tx_attr->op_flags = hints->rx_attr->op_flags = FI_COMPLETION;
    hints->tx_attr->inject_size = 64;
    return hints;
}

// Without a node, its name is one of 64 bytes.
static void open_side(struct side *side, const char *node, const char *port) {
    struct fi_info *hints = wishes();
    size_t len = sizeof side->name;
    OK(fi_getinfo(API, node, port, node ? FI_SOURCE : 0, hints, &side->info));
    fi_freeinfo(hints);
    OK(fi_fabric(side->info->fabric_attr, &side->fabric, NULL));
    OK(fi_domain(side->fabric, side->info, &side->domain, NULL));
    OK(fi_av_open(side->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &side->av, NULL));
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    OK(fi_cq_open(side->domain, &queue, &side->cq, NULL));
    OK(fi_cntr_open(side->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &side->sent, NULL));
    OK(fi_cntr_open(side->domain, &(struct fi_cntr_attr){0}, &side->accessed, NULL));
    OK(fi_endpoint(side->domain, side->info, &side->ep, NULL));
    IS(fi_enable(side->ep), -FI_ENOAV);
    OK(fi_ep_bind(side->ep, &side->av->fid, 0));
    OK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION));
    OK(fi_ep_bind(side->ep, &side->sent->fid, FI_SEND));
    OK(fi_ep_bind(side->ep, &side->accessed->fid, FI_READ | FI_WRITE));
    IS(fi_send(side->ep, NULL, 0, NULL, 0, NULL), -FI_EOPBADSTATE);
    OK(fi_enable(side->ep));
    OK(fi_getname(&side->ep->fid, side->name, &len));
    IS(len, node ? sizeof(struct sockaddr_in) : 64);
}

static void open_both(const char *node) {
    open_side(&a, node, NULL), open_side(&b, node, NULL);
    for (int i = 0; i < 4; i++) IS(fi_av_insert(i < 2 ? a.av : b.av, i % 2 ? b.name : a.name, 1, NULL, 0, NULL), 1);
}

static void close_side(struct side *side) {
    if (!side->ep) return;
    IS(fi_close(&side->cq->fid), -FI_EBUSY);
    IS(fi_close(&side->domain->fid), -FI_EBUSY);
    struct fid *all[] = {&side->ep->fid,       &side->cq->fid,     &side->av->fid,    &side->sent->fid,
                         &side->accessed->fid, &side->domain->fid, &side->fabric->fid};
    for (int i = 0; i < 7; i++) OK(fi_close(all[i]));
    fi_freeinfo(side->info);
    side->ep = NULL;
}

static void turn(void) {
    if (a.ep) fi_cq_read(a.cq, NULL, 0);
    if (b.ep) fi_cq_read(b.cq, NULL, 0);
    if (c.ep) fi_cq_read(c.cq, NULL, 0);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// The side's next entry, whether or not it is an error.
static struct fi_cq_err_entry next(struct side *side) {
    struct fi_cq_err_entry entry = {0};
    ssize_t read;
    while ((read = fi_cq_read(side->cq, &entry, 1)) == -FI_EAGAIN) turn();
    IS(read == -FI_EAVAIL ? fi_cq_readerr(side->cq, &entry, 0) : read, 1);
    return entry;
}

#define EXPECT(side, context, error)               \
    ({                                             \
        struct fi_cq_err_entry entry_ = next(side); \
        IS(entry_.op_context, CONTEXT(context));   \
        IS(entry_.err, error);                     \
        entry_;                                    \
    })

#define QUIET(side)                                                                   \
    do {                                                                              \
        for (double end = now() + 0.05; now() < end;) turn();                         \
        IS(fi_cq_read((side)->cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);   \
    } while (0)

static int says(struct side *side, struct fi_cq_err_entry entry, const char *words) {
    char text[512];
    return strstr(fi_cq_strerror(side->cq, entry.prov_errno, entry.err_data, text, sizeof text), words) != NULL;
}

static char *pattern(size_t len, unsigned seed) {
    char *bytes = malloc(len + 1);
    for (size_t i = 0; i < len; i++) bytes[i] = rand_r(&seed);
    return bytes;
}

static const char *only_case;

// A case that never ends is ended by the alarm.
static void run(const char *name, const char *node, void (*body)(void)) {
    if (only_case && !strstr(name, only_case)) return;
    puts(name);
    alarm(100);
    open_both(node);
    body();
    close_side(&a), close_side(&b), close_side(&c);
}

static void run_cases(void);

// An argument chooses the cases whose names have it.
int main(int argc, char **argv) {
    setbuf(stdout, NULL);
    only_case = argv[1];
    run_cases();
}
