// Two workers in one process, and the calls that every case needs.
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition)                                                   \
    do {                                                                   \
        if (!(condition)) {                                                \
            printf("%s:%d: not %s\n", __FILE__, __LINE__, #condition);     \
            exit(1);                                                       \
        }                                                                  \
    } while (0)
#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(condition) \
    while (!(condition)) progress()
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CASE(function) {#function, function}

enum { OWN_BYTES = 40, FRESH = 0x5a };
static const uint64_t ALL = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |
                            UCP_FEATURE_STREAM | UCP_FEATURE_AM;
static const ucp_request_param_t plain;
static const size_t sizes[] = {0, 1, 200, 4096, 9000, 70000, 3000001};

static struct side {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    ucs_status_t failure;
} a, b;

static void progress(void) {
    if (a.worker) ucp_worker_progress(a.worker);
    if (b.worker) ucp_worker_progress(b.worker);
}

static ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static void mark_fresh(void *request) { memset(request, FRESH, OWN_BYTES); }

static void open_side(struct side *side, uint64_t features, ucs_thread_mode_t mode) {
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT,
        .features = features,
        .request_size = OWN_BYTES,
        .request_init = mark_fresh,
    };
    ucp_worker_params_t wanted = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_CLIENT_ID,
        .thread_mode = mode,
        .client_id = 77,
    };
    OK(ucp_init(&params, NULL, &side->context));
    OK(ucp_worker_create(side->context, &wanted, &side->worker));
}

static void note_failure(void *side, ucp_ep_h endpoint, ucs_status_t status) { ((struct side *)side)->failure = status; }

static void open_handled(struct side *side, ucp_ep_params_t params) {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){note_failure, side};
    side->failure = UCS_OK;
    OK(ucp_ep_create(side->worker, &params, &side->endpoint));
}

static void join(struct side *from, struct side *to) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    size_t length;
    OK(ucp_worker_get_address(to->worker, (ucp_address_t **)&params.address, &length));
    OK(ucp_ep_create(from->worker, &params, &from->endpoint));
    ucp_worker_release_address(to->worker, (ucp_address_t *)params.address);
}

static void open_pair(uint64_t features, ucs_thread_mode_t mode) {
    open_side(&a, features, mode);
    open_side(&b, features, mode);
    join(&a, &b);
    join(&b, &a);
}

static unsigned char *pattern(size_t length, unsigned seed) {
    unsigned char *bytes = malloc(length + 1);
    for (size_t at = 0; at < length; at++) bytes[at] = (at + seed) * 2654435761u >> 13;
    return bytes;
}

static int has_pattern(const void *bytes, size_t length, unsigned seed) {
    unsigned char *expected = pattern(length, seed);
    int is_same = !length || !memcmp(bytes, expected, length);
    free(expected);
    return is_same;
}

static ucp_request_param_t with_flags(uint32_t flags) {
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

static ucp_request_param_t with_datatype(ucp_datatype_t datatype) {
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
}

// Memory of b's that a has a key to. Without an address it is allocated.
struct window {
    ucp_mem_h memory;
    ucp_rkey_h key;
    unsigned char *start;
    uint64_t place;
};

static struct window open_window(void *address, size_t length, unsigned flags) {
    struct window window;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address,
        .length = length,
        .flags = address ? flags : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    void *packed;
    OK(ucp_mem_map(b.context, &params, &window.memory));
    OK(ucp_mem_query(window.memory, &attr));
    OK(ucp_rkey_pack(b.context, window.memory, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.endpoint, packed, &window.key));
    ucp_rkey_buffer_release(packed);
    window.start = attr.address;
    window.place = (uintptr_t)attr.address;
    return window;
}

struct test_case {
    const char *name;
    void (*run)(void);
};

// Runs each case in a process of its own. The alarm only ends a hang.
static int run_cases(const struct test_case *cases, size_t count, const char *only) {
    int failed = 0;
    setvbuf(stdout, NULL, _IONBF, 0);
    for (const struct test_case *each = cases; each < cases + count; each++) {
        if (only && !strstr(each->name, only)) continue;
        int status;
        pid_t child = fork();
        if (!child) {
            alarm(240);
            each->run();
            _exit(0);
        }
        waitpid(child, &status, 0);
        printf("%s %s\n", status ? "FAIL" : "ok  ", each->name);
        failed |= status != 0;
    }
    return failed;
}
