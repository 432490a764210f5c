// The race's driver for libfabric: tagged calls on an RDM endpoint of FI_PROVIDER, injecting whatever fits.
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#include "stack.h"

static struct fid_ep *endpoint;
static struct fid_cq *queue;
static fi_addr_t addresses[MAX_RANKS];
static size_t inject_size;
static int unfinished;

#define CALL(call) need(!(call), #call)

void stack_open(void) {
    static char names[MAX_RANKS][NAME_SIZE];
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *vector;
    char name[256];
    size_t length = sizeof name;
    hints->caps = FI_TAGGED;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->tx_attr->op_flags = FI_INJECT_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    CALL(fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), NULL, NULL, 0, hints, &info));
    inject_size = info->tx_attr->inject_size;
    CALL(fi_fabric(info->fabric_attr, &fabric, NULL));
    CALL(fi_domain(fabric, info, &domain, NULL));
    CALL(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &vector, NULL));
    CALL(fi_cq_open(domain, &(struct fi_cq_attr){.size = 2 * MAX_POSTED, .format = FI_CQ_FORMAT_CONTEXT}, &queue, NULL));
    CALL(fi_endpoint(domain, info, &endpoint, NULL));
    CALL(fi_ep_bind(endpoint, &vector->fid, 0));
    CALL(fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    CALL(fi_enable(endpoint));
    CALL(fi_getname(&endpoint->fid, name, &length));
    exchange_names(name, length, names);
    for (int r = 0; r < ranks; r++) {
        // Since version 2, addresses that are strings are given as a list of pointers.
        char *text = names[r];
        int by_pointer = info->addr_format == FI_ADDR_STR && FI_MAJOR_VERSION >= 2;
        if (!r != !rank) CALL(fi_av_insert(vector, by_pointer ? (void *)&text : text, 1, &addresses[r], 0, NULL) != 1);
    }
}

void stack_progress(void) {
    struct fi_cq_entry entries[64];
    ssize_t found = fi_cq_read(queue, entries, 64);
    need(found > 0 || found == -FI_EAGAIN, "an operation");
    if (found > 0) unfinished -= found;
    else idle();
}

#define RETRY(call) for (ssize_t result; (result = call); stack_progress()) need(result == -FI_EAGAIN, #call)

void post_send(int to, int tag, void *buffer, size_t size) {
    if (size <= inject_size) {
        RETRY(fi_tinject(endpoint, buffer, size, addresses[to], tag));
    } else {
        unfinished++;
        RETRY(fi_tsend(endpoint, buffer, size, NULL, addresses[to], tag, NULL));
    }
}

void post_recv(int from, int tag, void *buffer, size_t size) {
    unfinished++;
    RETRY(fi_trecv(endpoint, buffer, size, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
}

void wait_all(void) {
    while (unfinished) stack_progress();
}

void send_now(int to, int tag, void *buffer, size_t size) { post_send(to, tag, buffer, size), wait_all(); }

void recv_now(int from, int tag, void *buffer, size_t size) { post_recv(from, tag, buffer, size), wait_all(); }
