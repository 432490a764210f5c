// The least that any libfabric provider could do for the small messages of mpi_pair.c, so that what is left is the
// cost of Open MPI's own layers. Preloaded, it takes over the tagged calls of the provider that Open MPI opens.
// It is no transport: two ranks share one ring each way, with no flow control and no check, and a message is only
// compared with the oldest and the newest receive. Longer messages, and their receives, are left to the provider.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLOTS = 8192, SMALL = 32 };

struct slot { _Alignas(64) _Atomic uint64_t number; uint64_t tag, data, len; char bytes[SMALL]; };
struct receive { void *room, *context; uint64_t tag, ignore; };

static struct slot *in, *out;
static struct receive receives[SLOTS];
static uint64_t sent, taken, oldest, posted, delegated;
static struct fi_ops_fabric fabric_calls, their_fabric;
static struct fi_ops_domain domain_calls, their_domain;
static struct fi_ops_tagged tagged_calls, their_tagged;
static struct fi_ops_cq queue_calls, their_queue;

static ssize_t inject(struct fid_ep *ep, const void *bytes, size_t len, uint64_t data, fi_addr_t to, uint64_t tag) {
    struct slot *slot = &out[sent++ % SLOTS];
    __builtin_prefetch(&out[(sent + 16) % SLOTS], 1);
    slot->tag = tag, slot->data = data, slot->len = len;
    len == 8 ? memcpy(slot->bytes, bytes, 8) : memcpy(slot->bytes, bytes, len);
    atomic_store_explicit(&slot->number, sent, memory_order_release);
    return 0;
}

static ssize_t send(struct fid_ep *ep, const void *bytes, size_t len, void *desc, uint64_t data, fi_addr_t to,
                    uint64_t tag, void *context) {
    delegated++;
    return their_tagged.senddata(ep, bytes, len, desc, data, to, tag, context);
}

static ssize_t receive(struct fid_ep *ep, void *room, size_t len, void *desc, fi_addr_t from, uint64_t tag,
                       uint64_t ignore, void *context) {
    if (len > SMALL) return delegated++, their_tagged.recv(ep, room, len, desc, from, tag, ignore, context);
    receives[posted++ % SLOTS] = (struct receive){room, context, tag, ignore};
    return 0;
}

static ssize_t read_queue(struct fid_cq *queue, void *entries, size_t room) {
    ssize_t count = delegated ? their_queue.read(queue, entries, room) : 0;
    if (count > 0) return delegated -= count, count;
    for (count = 0; count < room && oldest < posted; count++, taken++) {
        struct slot *slot = &in[taken % SLOTS];
        if (atomic_load_explicit(&slot->number, memory_order_acquire) != taken + 1) break;
        struct receive *match = &receives[oldest % SLOTS];
        if ((match->tag ^ slot->tag) & ~match->ignore) match = &receives[--posted % SLOTS];
        else oldest++;
        if (oldest == posted) __builtin_prefetch(&out[sent % SLOTS], 1);
        slot->len == 8 ? memcpy(match->room, slot->bytes, 8) : memcpy(match->room, slot->bytes, slot->len);
        ((struct fi_cq_tagged_entry *)entries)[count] =
            (struct fi_cq_tagged_entry){match->context, FI_RECV, slot->len, NULL, slot->data, slot->tag};
    }
    return count ? count : -FI_EAGAIN;
}

// Puts a copy of an object's table in its place, and keeps the original's calls.
#define TAKE_OVER(table, ours, theirs) (memcpy(&theirs, table, (table)->size), ours = theirs, table = &ours)

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    if (their_domain.endpoint(domain, info, ep, context)) abort();
    TAKE_OVER((*ep)->tagged, tagged_calls, their_tagged);
    tagged_calls.injectdata = inject, tagged_calls.senddata = send, tagged_calls.recv = receive;
    return 0;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **queue, void *context) {
    if (their_domain.cq_open(domain, attr, queue, context)) abort();
    TAKE_OVER((*queue)->ops, queue_calls, their_queue);
    queue_calls.read = read_queue;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    if (their_fabric.domain(fabric, info, domain, context)) abort();
    TAKE_OVER((*domain)->ops, domain_calls, their_domain);
    domain_calls.endpoint = open_endpoint, domain_calls.cq_open = open_queue;
    return 0;
}

// FLOOR_RINGS names a file that does not exist yet, and the provider must advertise an inject size of SMALL.
int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    int rank = atoi(getenv("PMIX_RANK")), file = open(getenv("FLOOR_RINGS"), O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, 2 * SLOTS * sizeof *in)) abort();
    struct slot *rings = mmap(NULL, 2 * SLOTS * sizeof *in, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    in = rings + rank * SLOTS, out = rings + !rank * SLOTS;
    if (((typeof(fi_fabric) *)dlsym(RTLD_NEXT, "fi_fabric"))(attr, fabric, context)) abort();
    TAKE_OVER((*fabric)->ops, fabric_calls, their_fabric);
    fabric_calls.domain = open_domain;
    return 0;
}
