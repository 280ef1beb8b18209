// Bulk data over UCX. An RDMA card reads with ucp_get. Elsewhere UCX would emulate that through
// bounce buffers, so the peer sends each slice as a tagged message, straight into its place.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include "base/status.h"
#include "transport/backend.h"

enum {
    // A sender hears that a slice has arrived a little after the reader has asked for the next.
    MAX_REQUESTS = 4 * MAX_SLICES,
    QUIET_ROUNDS = 16,
};

struct rail {
    struct rail_params params;
    ucp_context_h context;
    ucp_mem_h memory;
    void *key;
    size_t key_bytes;
};

struct channel {
    const struct rail *rail;
    ucp_worker_h worker;
    ucp_address_t *address;
    ucp_ep_h endpoint;
    ucp_rkey_h peer_key;
    uint64_t peer_memory_address;
    ucs_status_t failure;
    struct request {
        void *handle;
        struct slice *slice; // NULL for one that we serve
    } requests[MAX_REQUESTS];
    size_t request_count;
};

static const struct backend_host *_Atomic host;

static kvf_status check(ucs_status_t status, const char *action)
{
    if (status == UCS_OK) {
        return KVF_OK;
    }
    host->set_error("UCX cannot %s: %s", action, ucs_status_string(status));
    return KVF_IO_ERROR;
}

// Set while a channel closes: UCX then complains of what we cut short on purpose.
static _Thread_local bool is_closing;

// UCX would write to standard output.
__attribute__((format(printf, 6, 0))) static ucs_log_func_rc_t
forward_log(const char *file, unsigned line, const char *function, ucs_log_level_t level,
            const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    (void)file;
    (void)line;
    (void)function;
    (void)component;
    char text[512];
    vsnprintf(text, sizeof text, format, arguments);
    bool matters = level == UCS_LOG_LEVEL_FATAL || (level <= UCS_LOG_LEVEL_WARN && !is_closing);
    host->log(matters ? KVF_LOG_WARNING : KVF_LOG_DEBUG, "UCX: %s", text);
    return UCS_LOG_FUNC_RC_STOP;
}

static void take_over_log(void)
{
    ucs_log_push_handler(forward_log);
}

enum firmness {
    FIXED,
    DEFAULT, // yields to the same variable in the environment
};

static const struct setting {
    enum card_kind kind;
    enum firmness firmness;
    const char *prefix; // of its transport
    const char *name;
    const char *value;
} settings[] = {
    {CARD_TCP, FIXED, "", "TLS", "tcp"},
    {CARD_TCP, DEFAULT, "", "RCACHE_ENABLE", "n"}, // it needs memory hooks
    {CARD_TCP, FIXED, "TCP_", "CONN_NB", "y"},
    {CARD_TCP, DEFAULT, "TCP_", "TX_SEG_SIZE", "256k"},
    {CARD_TCP, DEFAULT, "TCP_", "RX_SEG_SIZE", "256k"},

    // A link may end while TCP connects. UCX then aborts if it was asking for the peer's endpoint,
    // as a rendezvous does, or has fetched an event for a socket that it has closed since.
    {CARD_TCP, FIXED, "", "RESOLVE_REMOTE_EP_ID", "off"},
    {CARD_TCP, FIXED, "", "RNDV_THRESH", "inf"},
    {CARD_TCP, FIXED, "TCP_", "MAX_POLL", "1"},

    // The reader copies. Were the sender to, it could wake from a freeze and write late.
    {CARD_SHARED_MEMORY, FIXED, "", "TLS", "posix,cma"},
    {CARD_SHARED_MEMORY, FIXED, "", "RNDV_SCHEME", "get_zcopy"},
    {CARD_SHARED_MEMORY, DEFAULT, "", "RCACHE_ENABLE", "n"},
    {CARD_SHARED_MEMORY, DEFAULT, "", "RNDV_THRESH", "16k"},
    {CARD_SHARED_MEMORY, DEFAULT, "", "MM_SEG_SIZE", "1k"}, // a container's /dev/shm is small
    {CARD_SHARED_MEMORY, FIXED, "", "MM_ERROR_HANDLING", "y"},
    {CARD_SHARED_MEMORY, FIXED, "CMA_", "MEMORY_INVALIDATE", "y"},

    {CARD_RDMA, DEFAULT, "", "TLS", "ib"},
};

static kvf_status configure(ucp_config_t *config, const struct card *card)
{
    // Before 1.17 a transport's setting goes by its name alone.
    unsigned major = 0;
    unsigned minor = 0;
    unsigned release = 0;
    ucp_get_version(&major, &minor, &release);
    bool takes_prefix = major > 1 || minor >= 17;
    for (const struct setting *at = settings; at < settings + COUNT_OF(settings); at++) {
        char variable[64];
        snprintf(variable, sizeof variable, "UCX_%s%s", at->prefix, at->name);
        if (at->kind == card->kind && (at->firmness == FIXED || !getenv(variable))) {
            const char *name = takes_prefix ? variable + strlen("UCX_") : at->name;
            TRY(check(ucp_config_modify(config, name, at->value), "take a setting"));
        }
    }
    const char *device = card->kind == CARD_SHARED_MEMORY ? "all" : card->name;
    return check(ucp_config_modify(config, "NET_DEVICES", device), "take the device");
}

// Also where nothing needs it: since 1.16, UCX crashes if it has no cache of registrations and must
// cancel a transfer whose memory it has registered by itself.
static kvf_status register_memory(struct rail *rail)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = rail->params.memory,
        .length = rail->params.memory_bytes,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE |
                UCP_MEM_MAP_PROT_REMOTE_READ,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    TRY(check(ucp_mem_map(rail->context, &params, &rail->memory),
              "register the pool (is `ulimit -l` as large?)"));
    if (!rail->params.acts_as_rdma) {
        return KVF_OK;
    }
    return check(ucp_rkey_pack(rail->context, rail->memory, &rail->key, &rail->key_bytes),
                 "make a memory key");
}

static kvf_status open_rail(const struct rail_params *params, struct rail **result)
{
    static pthread_once_t log_once = PTHREAD_ONCE_INIT;
    host = params->host;
    pthread_once(&log_once, take_over_log);
    struct rail *rail = *result = calloc(1, sizeof *rail);
    if (!rail) {
        return check(UCS_ERR_NO_MEMORY, "start");
    }
    rail->params = *params;
    ucp_config_t *config = NULL;
    TRY(check(ucp_config_read(NULL, NULL, &config), "read its settings"));
    ucp_params_t wishes = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_WAKEUP | (params->acts_as_rdma ? UCP_FEATURE_RMA : UCP_FEATURE_TAG),
    };
    kvf_status status = configure(config, &params->card);
    if (status == KVF_OK) {
        status = check(ucp_init(&wishes, config, &rail->context), "start");
    }
    ucp_config_release(config);
    return status == KVF_OK ? register_memory(rail) : status;
}

static void close_rail(struct rail *rail)
{
    if (rail->key) {
        ucp_rkey_buffer_release(rail->key);
    }
    if (rail->memory) {
        ucp_mem_unmap(rail->context, rail->memory);
    }
    if (rail->context) {
        ucp_cleanup(rail->context);
    }
    free(rail);
}

static kvf_status open_channel(struct rail *rail, struct channel **result,
                               struct channel_facts *facts)
{
    struct channel *channel = *result = calloc(1, sizeof *channel);
    if (!channel) {
        return check(UCS_ERR_NO_MEMORY, "make a worker");
    }
    channel->rail = rail;
    *facts = (struct channel_facts){
        .contact = {.key = rail->key,
                    .key_bytes = rail->key_bytes,
                    .memory_address = (uintptr_t)rail->params.memory},
        .pace = PACE_WAKES,
        .is_one_sided = rail->params.acts_as_rdma,
        .max_slice_bytes = 4 * MIB,
        .window_bytes = 32 * MIB,
    };
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    TRY(check(ucp_worker_create(rail->context, &params, &channel->worker), "make a worker"));
    TRY(check(ucp_worker_get_efd(channel->worker, &facts->wait_fd), "wait for events"));
    TRY(check(
        ucp_worker_get_address(channel->worker, &channel->address, &facts->contact.address_bytes),
        "name a worker"));
    facts->contact.address = channel->address;
    return KVF_OK;
}

static void on_failure(void *argument, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    struct channel *channel = argument;
    channel->failure = status;
}

static kvf_status join(struct channel *channel, const struct channel_contact *peer)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = peer->address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_failure, channel},
    };
    TRY(check(ucp_ep_create(channel->worker, &params, &channel->endpoint), "reach the peer"));
    channel->peer_memory_address = peer->memory_address;
    return peer->key_bytes == 0
               ? KVF_OK
               : check(ucp_ep_rkey_unpack(channel->endpoint, peer->key, &channel->peer_key),
                       "use the peer's memory key");
}

static kvf_status track(struct channel *channel, ucs_status_ptr_t handle, struct slice *slice)
{
    if (UCS_PTR_IS_ERR(handle)) {
        return check(UCS_PTR_STATUS(handle), "start a transfer");
    }
    if (handle) {
        channel->requests[channel->request_count++] = (struct request){handle, slice};
    } else if (slice) {
        slice->is_done = true;
    }
    return KVF_OK;
}

static ucp_request_param_t in_pool(const struct channel *channel)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH,
        .memory_type = UCS_MEMORY_TYPE_HOST,
        .memh = channel->rail->memory,
    };
}

static kvf_status read_slice(struct channel *channel, struct slice *slice)
{
    ucp_request_param_t params = in_pool(channel);
    if (!channel->peer_key) {
        params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        return track(channel,
                     ucp_tag_recv_nbx(channel->worker, slice->local, slice->size_bytes,
                                      slice->number, UINT64_MAX, &params),
                     slice);
    }
    return track(channel,
                 ucp_get_nbx(channel->endpoint, slice->local, slice->size_bytes,
                             channel->peer_memory_address + slice->remote_offset, channel->peer_key,
                             &params),
                 slice);
}

static ucs_status_t status_of(const struct channel *channel, const struct request *request)
{
    if (!request->slice || channel->rail->params.acts_as_rdma) {
        return ucp_request_check_status(request->handle);
    }
    ucp_tag_recv_info_t received;
    ucs_status_t status = ucp_tag_recv_request_test(request->handle, &received);
    return status == UCS_OK && received.length != request->slice->size_bytes
               ? UCS_ERR_MESSAGE_TRUNCATED
               : status;
}

static void collect(struct channel *channel)
{
    size_t kept = 0;
    for (size_t i = 0; i < channel->request_count; i++) {
        struct request request = channel->requests[i];
        ucs_status_t status = status_of(channel, &request);
        if (status == UCS_INPROGRESS) {
            channel->requests[kept++] = request;
            continue;
        }
        ucp_request_free(request.handle);
        if (status != UCS_OK) {
            channel->failure = status;
        } else if (request.slice) {
            request.slice->is_done = true;
        }
    }
    channel->request_count = kept;
}

static kvf_status serve_slice(struct channel *channel, const struct slice *slice)
{
    // A fast reader asks for slices sooner than `progress` learns that the last have arrived.
    while (channel->request_count > MAX_REQUESTS / 2 && ucp_worker_progress(channel->worker) > 0) {
        collect(channel);
    }
    if (channel->request_count == MAX_REQUESTS) {
        host->set_error("more than %d slices were asked for at once", MAX_REQUESTS);
        return KVF_INVALID;
    }
    ucp_request_param_t params = in_pool(channel);
    return track(channel,
                 ucp_tag_send_nbx(channel->endpoint, slice->local, slice->size_bytes, slice->number,
                                  &params),
                 NULL);
}

static kvf_status progress(struct channel *channel)
{
    bool has_moved = ucp_worker_progress(channel->worker) > 0;
    collect(channel);
    TRY(check(channel->failure, "go on with the peer"));
    ucs_status_t armed = has_moved ? UCS_ERR_BUSY : ucp_worker_arm(channel->worker);
    return armed == UCS_ERR_BUSY ? KVF_PENDING : check(armed, "wait for events");
}

// A forced close asks nothing of the peer. Whatever it leaves unfinished ends with the worker.
static void abandon_requests(struct channel *channel)
{
    for (size_t i = 0; i < channel->request_count; i++) {
        ucp_request_cancel(channel->worker, channel->requests[i].handle);
    }
    // UCX aborts if a worker is destroyed with copies from shared memory still queued. They must
    // end before the endpoint does: a greeting read after that makes UCX connect anew, and 1.19
    // crashes if it cannot.
    for (int quiet_rounds = 0; quiet_rounds < QUIET_ROUNDS;) {
        quiet_rounds = ucp_worker_progress(channel->worker) > 0 ? 0 : quiet_rounds + 1;
    }
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t closing = ucp_ep_close_nbx(channel->endpoint, &params);
    if (UCS_PTR_IS_PTR(closing)) {
        ucp_request_free(closing);
    }
    for (size_t i = 0; i < channel->request_count; i++) {
        ucp_request_free(channel->requests[i].handle);
    }
}

static void close_channel(struct channel *channel)
{
    is_closing = true;
    if (channel->endpoint) {
        abandon_requests(channel);
    }
    if (channel->peer_key) {
        ucp_rkey_destroy(channel->peer_key);
    }
    if (channel->address) {
        ucp_worker_release_address(channel->worker, channel->address);
    }
    if (channel->worker) {
        ucp_worker_destroy(channel->worker);
    }
    is_closing = false;
    free(channel);
}

MODULE_TABLE(struct backend) = {
    .header = {KVF_VERSION},
    .open_rail = open_rail,
    .close_rail = close_rail,
    .open_channel = open_channel,
    .join = join,
    .read = read_slice,
    .serve = serve_slice,
    .progress = progress,
    .close_channel = close_channel,
};
