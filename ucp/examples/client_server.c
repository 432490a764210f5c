// A server and its client, on UCP alone. The client sends a request as a byte stream, and the server answers with a
// tagged message, an active message and a key to its memory, in which the client then counts.
//
//   cc -o client_server client_server.c -lucp -lucs
//   weftline exec -- ./client_server server 127.0.0.1 7700 &
//   weftline exec -- ./client_server client 127.0.0.1 7700
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

enum { ANSWER_TAG = 7, KEY_HANDLER = 1, LENGTH = 3000000 };

static ucp_context_h context;
static ucp_worker_h worker;
static const ucp_request_param_t plain;
static ucs_status_t peer_status;

static void require(ucs_status_t status, const char *what) {
    if (status != UCS_OK) {
        fprintf(stderr, "cannot %s: %s\n", what, ucs_status_string(status));
        exit(1);
    }
}

// Makes progress, or sleeps until there is some to make.
static void advance(void) {
    if (!ucp_worker_progress(worker)) require(ucp_worker_wait(worker), "wait");
}

static ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static void on_failure(void *unused, ucp_ep_h endpoint, ucs_status_t status) { peer_status = status; }

static ucp_ep_h open_endpoint(ucp_ep_params_t params) {
    ucp_ep_h endpoint;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_failure;
    require(ucp_ep_create(worker, &params, &endpoint), "make an endpoint");
    return endpoint;
}

static void read_stream(ucp_ep_h endpoint, void *room, size_t length) {
    ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    require(finish(ucp_stream_recv_nbx(endpoint, room, length, &length, &whole)), "read the stream");
}

static void on_caller(ucp_conn_request_h request, void *slot) { *(ucp_conn_request_h *)slot = request; }

static int serve(ucs_sock_addr_t address, unsigned char *bytes) {
    ucp_conn_request_h request = NULL;
    ucp_listener_h listener;
    ucp_listener_params_t listening = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = address,
        .conn_handler = {on_caller, &request},
    };
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    require(ucp_listener_create(worker, &listening, &listener), "listen");
    require(ucp_listener_query(listener, &bound), "ask for the port");
    printf("listening on port %d\n", ntohs(((struct sockaddr_in *)&bound.sockaddr)->sin_port));
    fflush(stdout);
    while (!request) advance();
    ucp_ep_h client =
        open_endpoint((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});

    read_stream(client, bytes, LENGTH);
    for (size_t at = 0; at < LENGTH; at++) bytes[at] = ~bytes[at];
    require(finish(ucp_tag_send_nbx(client, bytes, LENGTH, ANSWER_TAG, &plain)), "answer");

    static uint64_t counter;
    uint64_t place = (uintptr_t)&counter;
    ucp_mem_h memory;
    void *key;
    size_t key_length;
    ucp_mem_map_params_t mapping = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = &counter,
        .length = sizeof counter,
    };
    require(ucp_mem_map(context, &mapping, &memory), "register the counter");
    require(ucp_rkey_pack(context, memory, &key, &key_length), "pack its key");
    require(finish(ucp_am_send_nbx(client, KEY_HANDLER, &place, sizeof place, key, key_length, &plain)), "send the key");
    ucp_rkey_buffer_release(key);

    while (peer_status == UCS_OK) advance();
    printf("the client has left, and the counter is %lu\n", (unsigned long)counter);
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    finish(ucp_ep_close_nbx(client, &force));
    ucp_mem_unmap(context, memory);
    ucp_listener_destroy(listener);
    return 0;
}

struct counter {
    ucp_ep_h server;
    uint64_t place;
    ucp_rkey_h key;
};

static ucs_status_t on_key(void *argument, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param) {
    struct counter *counter = argument;
    memcpy(&counter->place, header, sizeof counter->place);
    require(ucp_ep_rkey_unpack(counter->server, data, &counter->key), "unpack the key");
    return UCS_OK;
}

static int call(ucs_sock_addr_t address, unsigned char *bytes) {
    struct counter counter = {0};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = KEY_HANDLER,
        .cb = on_key,
        .arg = &counter,
    };
    require(ucp_worker_set_am_recv_handler(worker, &handler), "set a handler");
    counter.server = open_endpoint((ucp_ep_params_t){
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = address,
    });

    for (size_t at = 0; at < LENGTH; at++) bytes[at] = at % 251;
    require(finish(ucp_stream_send_nbx(counter.server, bytes, LENGTH, &plain)), "send the request");
    require(finish(ucp_tag_recv_nbx(worker, bytes, LENGTH, ANSWER_TAG, -1, &plain)), "receive the answer");
    size_t wrong = 0;
    for (size_t at = 0; at < LENGTH; at++) wrong += bytes[at] != (unsigned char)~(at % 251);
    printf("the answer has %zu wrong bytes\n", wrong);

    while (!counter.key && peer_status == UCS_OK) advance();
    require(peer_status, "get the key");
    for (uint64_t addend = 1; addend <= 100; addend++) {
        uint64_t sum;
        require(finish(ucp_get_nbx(counter.server, &sum, sizeof sum, counter.place, counter.key, &plain)), "get");
        sum += addend;
        require(finish(ucp_put_nbx(counter.server, &sum, sizeof sum, counter.place, counter.key, &plain)), "put");
        require(finish(ucp_ep_flush_nbx(counter.server, &plain)), "flush");
    }
    ucp_rkey_destroy(counter.key);
    finish(ucp_ep_close_nbx(counter.server, &plain));
    return wrong != 0;
}

int main(int argc, char **argv) {
    struct sockaddr_in socket = {.sin_family = AF_INET};
    if (argc != 4 || inet_pton(AF_INET, argv[2], &socket.sin_addr) != 1) {
        fprintf(stderr, "usage: %s server|client IPV4_ADDRESS PORT\n", argv[0]);
        return 2;
    }
    socket.sin_port = htons(atoi(argv[3]));
    ucp_params_t wanted = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
    };
    require(ucp_init(&wanted, NULL, &context), "start UCP");
    require(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker), "make a worker");
    unsigned char *bytes = malloc(LENGTH);
    ucs_sock_addr_t address = {(struct sockaddr *)&socket, sizeof socket};
    int status = (strcmp(argv[1], "server") ? call : serve)(address, bytes);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    free(bytes);
    return status;
}
