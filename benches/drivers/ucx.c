// The race's driver for UCX: UCP's tag calls on a single-threaded worker, with full masks, which it can hash.
#include <ucp/api/ucp.h>

#include "stack.h"

static ucp_worker_h worker;
static ucp_ep_h endpoints[MAX_RANKS];
static void *requests[MAX_POSTED];
static int posted;
static const ucp_request_param_t ALONE, IN_A_WINDOW = {.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND};

void stack_open(void) {
    static char names[MAX_RANKS][NAME_SIZE];
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    need(!ucp_init(&features, NULL, &context), "ucp_init");
    need(!ucp_worker_create(context, &single, &worker), "ucp_worker_create");
    need(!ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
    exchange_names(address, length, names);
    for (int r = 0; r < ranks; r++) {
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)names[r]};
        if (!r != !rank) need(!ucp_ep_create(worker, &to, &endpoints[r]), "ucp_ep_create");
    }
}

void stack_progress(void) {
    if (!ucp_worker_progress(worker)) idle();
}

static void keep(ucs_status_ptr_t request) {
    need(!UCS_PTR_IS_ERR(request), "posting");
    if (request) requests[posted++] = request;
}

void wait_all(void) {
    for (int i = 0; i < posted; i++) {
        ucs_status_t status;
        while ((status = ucp_request_check_status(requests[i])) == UCS_INPROGRESS) stack_progress();
        need(status == UCS_OK, "an operation");
        ucp_request_free(requests[i]);
    }
    posted = 0;
}

void post_send(int to, int tag, void *buffer, size_t size) {
    keep(ucp_tag_send_nbx(endpoints[to], buffer, size, tag, &IN_A_WINDOW));
}

void post_recv(int from, int tag, void *buffer, size_t size) {
    keep(ucp_tag_recv_nbx(worker, buffer, size, tag, -1, &ALONE));
}

void send_now(int to, int tag, void *buffer, size_t size) {
    keep(ucp_tag_send_nbx(endpoints[to], buffer, size, tag, &ALONE)), wait_all();
}

void recv_now(int from, int tag, void *buffer, size_t size) { post_recv(from, tag, buffer, size), wait_all(); }
