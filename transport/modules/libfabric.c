// Bulk data over libfabric, with fi_read on every lane: its TCP providers receive a read straight
// into place and check its key and bounds, and its shared-memory provider copies once.
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include "base/status.h"
#include "transport/backend.h"

enum {
    MAX_ADDRESS_BYTES = 256
};

struct domain {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_mr *region;
};

struct rail {
    struct rail_params params;
    struct fi_info *info;
    struct domain shared; // where registering pins memory, and so is done once
    uint64_t channel_count;
};

struct channel {
    const struct rail *rail;
    struct domain own; // elsewhere, since a provider's progress and wake-ups span a domain
    const struct domain *domain;
    struct fid_cq *completions;
    struct fid_av *addresses;
    struct fid_ep *endpoint;
    enum pace pace;
    char address[MAX_ADDRESS_BYTES];
    size_t address_bytes;
    uint64_t key;
    fi_addr_t peer;
    uint64_t peer_key;
    uint64_t peer_memory_address;
};

_Static_assert(sizeof(struct fi_context2) <= offsetof(struct slice, local), "FI_CONTEXT2");

static const struct backend_host *_Atomic host;

static kvf_status check(ssize_t result, const char *action)
{
    if (result >= 0) {
        return KVF_OK;
    }
    host->set_error("libfabric cannot %s: %s", action, fi_strerror((int)-result));
    return KVF_IO_ERROR;
}

// A domain is named after its card: "eth0", "mlx5_0", or for EFA "rdmap16s27-rdm".
static bool is_on_card(const struct fi_info *info, const struct card *card)
{
    const char *name = info->domain_attr->name;
    size_t length = card->kind == CARD_RDMA ? strcspn(card->name, ":") : strlen(card->name);
    return strncmp(name, card->name, length) == 0 &&
           (name[length] == '\0' || (card->kind == CARD_RDMA && name[length] == '-'));
}

// The hints name every mode that this file honours.
static struct fi_info *find_on(const char *provider, const struct card *card)
{
    struct fi_info *hints = fi_allocinfo();
    if (!hints) {
        return NULL;
    }
    hints->caps = FI_RMA | FI_READ | FI_REMOTE_READ;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = strdup(provider);
    struct fi_info *found = NULL;
    if (hints->fabric_attr->prov_name) {
        fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), NULL, NULL, 0, hints, &found);
    }
    const struct fi_info *best = NULL;
    for (const struct fi_info *at = found; at; at = at->next) {
        // An interface's IPv6 address is often only link-local.
        if (is_on_card(at, card) && (!best || (best->addr_format == FI_SOCKADDR_IN6 &&
                                               at->addr_format == FI_SOCKADDR_IN))) {
            best = at;
        }
    }
    struct fi_info *info = best ? fi_dupinfo(best) : NULL;
    fi_freeinfo(found);
    fi_freeinfo(hints);
    return info;
}

static kvf_status find_provider(struct rail *rail)
{
    // Release 1.18 renamed "net" to "tcp".
    static const char *const providers[][2] = {
        [CARD_TCP] = {"net", "tcp"},
        [CARD_SHARED_MEMORY] = {"shm"},
        [CARD_RDMA] = {"efa", "verbs;ofi_rxm"},
    };
    const struct card *card = &rail->params.card;
    for (size_t i = 0; i < COUNT_OF(*providers) && providers[card->kind][i] && !rail->info; i++) {
        rail->info = find_on(providers[card->kind][i], card);
    }
    if (!rail->info) {
        host->set_error(
            card->kind == CARD_SHARED_MEMORY
                ? "no provider can read through it: enlarge /dev/shm, or unset FI_PROVIDER"
                : "no provider can read through it: see `fi_info`, and unset FI_PROVIDER");
        return KVF_UNSUPPORTED;
    }
    return KVF_OK;
}

static kvf_status open_domain(const struct rail *rail, struct domain *domain)
{
    struct fi_info *info = rail->info;
    TRY(check(fi_fabric(info->fabric_attr, &domain->fabric, NULL), "open the fabric"));
    TRY(check(fi_domain(domain->fabric, info, &domain->domain, NULL), "open the card"));
    size_t key_bits = 8 * MIN(MAX(info->domain_attr->mr_key_size, 1), sizeof(uint64_t));
    uint64_t key = rail->params.secret >> (64 - key_bits);
    return check(fi_mr_reg(domain->domain, rail->params.memory, rail->params.memory_bytes,
                           FI_READ | FI_REMOTE_READ, 0, key, 0, &domain->region, NULL),
                 "register the pool (is `ulimit -l` as large?)");
}

// Every object of libfabric begins with its `struct fid`.
static void close_object(void *object)
{
    int result = object ? fi_close(object) : 0;
    if (result != 0) {
        host->log(KVF_LOG_WARNING, "libfabric cannot close an object: %s", fi_strerror(-result));
    }
}

static void close_domain(struct domain *domain)
{
    close_object(domain->region);
    close_object(domain->domain);
    close_object(domain->fabric);
}

static kvf_status open_rail(const struct rail_params *params, struct rail **result)
{
    host = params->host;
    struct rail *rail = *result = calloc(1, sizeof *rail);
    if (!rail) {
        return check(-FI_ENOMEM, "start");
    }
    rail->params = *params;
    TRY(find_provider(rail));
    return params->acts_as_rdma ? open_domain(rail, &rail->shared) : KVF_OK;
}

static void close_rail(struct rail *rail)
{
    close_domain(&rail->shared);
    fi_freeinfo(rail->info);
    free(rail);
}

// EFA has no descriptor to wait on, and a lane that only acts as RDMA follows it. The shm provider
// has none either, and its ends spin on one another's locks.
static kvf_status open_completions(struct channel *channel, int *wait_fd)
{
    const struct rail_params *params = &channel->rail->params;
    struct fid_domain *domain = channel->domain->domain;
    struct fi_cq_attr wishes = {
        .size = 2 * MAX_SLICES, .format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
    bool may_wait =
        params->card.kind == CARD_RDMA || (params->card.kind == CARD_TCP && !params->acts_as_rdma);
    if (may_wait && fi_cq_open(domain, &wishes, &channel->completions, NULL) == 0) {
        bool has_fd = fi_control(&channel->completions->fid, FI_GETWAIT, wait_fd) == 0;
        channel->pace = has_fd ? PACE_WAKES : PACE_POLLS;
        return KVF_OK;
    }
    channel->pace = params->card.kind == CARD_SHARED_MEMORY ? PACE_TURNS : PACE_POLLS;
    channel->completions = NULL;
    wishes.wait_obj = FI_WAIT_NONE;
    return check(fi_cq_open(domain, &wishes, &channel->completions, NULL), "make a queue");
}

// The provider would name its file in /dev/shm by the process id, which containers reuse.
static kvf_status name_shared_memory(struct rail *rail, struct channel *channel)
{
    char name[MAX_ADDRESS_BYTES];
    snprintf(name, sizeof name, "kvferry-%d-%" PRIx32 "-%" PRIu64, (int)getpid(),
             (uint32_t)rail->params.secret, rail->channel_count++);
    return check(fi_setname(&channel->endpoint->fid, name, strlen(name) + 1), "name an endpoint");
}

static kvf_status open_endpoint(struct rail *rail, struct channel *channel)
{
    struct fid_domain *domain = channel->domain->domain;
    struct fi_av_attr table = {.type = rail->info->domain_attr->av_type, .count = 1};
    TRY(check(fi_av_open(domain, &table, &channel->addresses, NULL), "make an address table"));
    TRY(check(fi_endpoint(domain, rail->info, &channel->endpoint, NULL), "make an endpoint"));
    if (channel->pace == PACE_TURNS) {
        TRY(name_shared_memory(rail, channel));
    }
    TRY(check(fi_ep_bind(channel->endpoint, &channel->addresses->fid, 0), "bind an endpoint"));
    TRY(check(fi_ep_bind(channel->endpoint, &channel->completions->fid, FI_TRANSMIT | FI_RECV),
              "bind an endpoint"));
    TRY(check(fi_enable(channel->endpoint), "enable an endpoint"));
    channel->address_bytes = sizeof channel->address - 1;
    return check(fi_getname(&channel->endpoint->fid, channel->address, &channel->address_bytes),
                 "name an endpoint");
}

static kvf_status open_channel(struct rail *rail, struct channel **result,
                               struct channel_facts *facts)
{
    struct channel *channel = *result = calloc(1, sizeof *channel);
    if (!channel) {
        return check(-FI_ENOMEM, "make an endpoint");
    }
    channel->rail = rail;
    channel->domain = rail->params.acts_as_rdma ? &rail->shared : &channel->own;
    if (!rail->params.acts_as_rdma) {
        TRY(open_domain(rail, &channel->own));
    }
    int wait_fd = -1;
    TRY(open_completions(channel, &wait_fd));
    TRY(open_endpoint(rail, channel));
    channel->key = fi_mr_key(channel->domain->region);
    bool is_virtual = rail->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    *facts = (struct channel_facts){
        .contact = {channel->address, channel->address_bytes, &channel->key, sizeof channel->key,
                    is_virtual ? (uintptr_t)rail->params.memory : 0},
        .pace = channel->pace,
        .wait_fd = wait_fd,
        .is_one_sided = true,
        .max_slice_bytes = MIN(rail->info->ep_attr->max_msg_size, 4 * MIB),
        // Over shared memory fi_read itself copies, and messages wait meanwhile.
        .window_bytes = channel->pace == PACE_TURNS ? MIB : 32 * MIB,
    };
    return KVF_OK;
}

static kvf_status join(struct channel *channel, const struct channel_contact *peer)
{
    char address[MAX_ADDRESS_BYTES] = "";
    if (peer->address_bytes >= sizeof address ||
        (peer->key_bytes != 0 && peer->key_bytes != sizeof channel->peer_key)) {
        return check(-FI_EINVAL, "use the peer's address");
    }
    memcpy(address, peer->address, peer->address_bytes);
    memcpy(&channel->peer_key, peer->key, peer->key_bytes);
    channel->peer_memory_address = peer->memory_address;
    // Within a process the provider lends one end the other's mapping, which a close takes away.
    char own_prefix[32];
    snprintf(own_prefix, sizeof own_prefix, "kvferry-%d-", (int)getpid());
    if (channel->pace == PACE_TURNS && strstr(address, own_prefix)) {
        host->set_error("libfabric's shared memory needs the two stores in different processes "
                        "that can see each other");
        return KVF_UNSUPPORTED;
    }
    int inserted = fi_av_insert(channel->addresses, address, 1, &channel->peer, 0, NULL);
    return check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted, "use the peer's address");
}

// The peer has mapped our file, and without a name it cannot outlive the two processes.
static void settle(struct channel *channel)
{
    if (channel->pace == PACE_TURNS) {
        const char *name = strstr(channel->address, "kvferry-");
        shm_unlink(name ? name : channel->address);
    }
}

static kvf_status read_slice(struct channel *channel, struct slice *slice)
{
    ssize_t result =
        fi_read(channel->endpoint, slice->local, slice->size_bytes,
                fi_mr_desc(channel->domain->region), channel->peer,
                channel->peer_memory_address + slice->remote_offset, channel->peer_key, slice);
    return result == -FI_EAGAIN ? KVF_BUSY : check(result, "start a read");
}

static kvf_status progress(struct channel *channel)
{
    struct fi_cq_entry entries[MAX_SLICES];
    ssize_t count = fi_cq_read(channel->completions, entries, COUNT_OF(entries));
    if (count == -FI_EAVAIL) {
        struct fi_cq_err_entry failure = {0};
        fi_cq_readerr(channel->completions, &failure, 0);
        return check(failure.err != 0 ? -abs(failure.err) : -FI_EOTHER, "read from the peer");
    }
    if (count != -FI_EAGAIN) {
        for (ssize_t i = 0; i < count; i++) {
            struct slice *slice = entries[i].op_context;
            slice->is_done = true;
        }
        TRY(check(count, "read its queue"));
        return KVF_PENDING;
    }
    struct fid *queue = &channel->completions->fid;
    int result = channel->pace == PACE_WAKES ? fi_trywait(channel->domain->fabric, &queue, 1) : 0;
    return result == -FI_EAGAIN ? KVF_PENDING : check(result, "wait for events");
}

static void close_channel(struct channel *channel)
{
    close_object(channel->endpoint);
    close_object(channel->addresses);
    close_object(channel->completions);
    close_domain(&channel->own);
    free(channel);
}

MODULE_TABLE(struct backend) = {
    .header = {KVF_VERSION},
    .open_rail = open_rail,
    .close_rail = close_rail,
    .open_channel = open_channel,
    .join = join,
    .settle = settle,
    .read = read_slice,
    .progress = progress,
    .close_channel = close_channel,
};
