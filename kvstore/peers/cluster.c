// Opens and closes a cluster, and deals out the transport's events.
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "kvstore/peers/state.h"

enum {
    LEASE_SECONDS = 10,
    MOST_EVENTS_IN_A_ROUND = 256, // so that busy peers do not keep the clients waiting
};

static void log_for_etcd(kvf_log_level level, const char *line)
{
    log_line(level, "%s", line);
}

static kvf_status join_etcd(struct cluster *cluster, const struct cluster_config *config,
                            int wakeup_fd)
{
    TRY(module_load("etcd", (const void **)&cluster->etcd));
    struct etcd_params params = {
        .urls = config->etcd_urls,
        .prefix = config->etcd_prefix,
        .ca_file = config->etcd_ca_file,
        .cert_file = config->etcd_cert_file,
        .key_file = config->etcd_key_file,
        .own_address = transport_address(cluster->transport),
        .lease_seconds = LEASE_SECONDS,
        .wakeup_fd = wakeup_fd,
        .log = log_for_etcd,
    };
    kvf_status status = cluster->etcd->join(&params, &cluster->membership);
    return status == KVF_OK ? KVF_OK : FAIL(status, "--etcd: %s", cluster->etcd->last_error());
}

kvf_status cluster_open(struct store *store, const struct store_config *whole, int wakeup_fd)
{
    const struct cluster_config *config = &whole->cluster;
    if (!config->listen_address) {
        return KVF_OK;
    }
    struct cluster *cluster = store->cluster = calloc(1, sizeof *cluster);
    TRY(cluster ? KVF_OK : FAIL_NO_MEMORY());
    cluster->timeout_ns = config->timeout_ms * NS_PER_MS;
    cluster->stall_ns = config->stall_ms * NS_PER_MS;
    cluster->next_rehomed = 1;
    TRY(hint_table_open(&cluster->directory));
    TRY(config->peers ? peers_list(cluster, config->peers) : KVF_OK);
    struct transport_params params = {
        .backend = config->transport,
        .listen_address = config->listen_address,
        .own_address = config->own_address,
        .key_file = config->key_file,
        .devices = config->devices,
        .refuses_tcp = config->refuses_tcp,
        .lowest_version = PEER_PROTOCOL_VERSION,
        .highest_version = PEER_PROTOCOL_VERSION,
        .memory = store->pool.memory,
        .memory_bytes = store->pool.size_bytes,
        .wakeup_fd = wakeup_fd,
    };
    TRY(transport_open(&params, &cluster->transport));
    cluster->node_id = transport_node_id(cluster->transport);
    LOG_INFO("peers reach this node at %s", transport_address(cluster->transport));
    return config->etcd_urls ? join_etcd(cluster, config, wakeup_fd) : KVF_OK;
}

// The clients have gone, so what is left waits only for peers.
void cluster_close(struct store *store)
{
    struct cluster *cluster = store->cluster;
    if (!cluster) {
        return;
    }
    if (cluster->membership) {
        cluster->etcd->leave(cluster->membership);
    }
    if (cluster->transport) {
        transport_close(cluster->transport);
    }
    while (!LIST_EMPTY(&cluster->guests)) {
        guest_end(store, LIST_FIRST(&cluster->guests));
    }
    parts_close(store);
    peers_close(store);
    hint_table_close(&cluster->directory);
    free(cluster);
    store->cluster = NULL;
}

// Returns whether every frame was sound.
static bool handle_frames(struct store *store, struct peer *peer, struct guest *guest,
                          const struct transport_event *event)
{
    struct buffer input = {.data = (void *)event->message, .size = event->message_bytes};
    struct message message;
    for (size_t position = 0; position < input.size;) {
        if (wire_next(&input, &position, &message) != KVF_OK ||
            !(peer ? peer_handle(store, peer, &message) : guest_handle(store, guest, &message))) {
            return false;
        }
    }
    return true;
}

static void expel(struct store *store, struct peer *peer, struct guest *guest)
{
    store->counters.protocol_errors++;
    if (peer) {
        peer_drop(store, peer, "it sent a malformed message");
        return;
    }
    LOG_WARNING("closing the link from %s: it sent a malformed message", guest->address);
    transport_drop(store->cluster->transport, guest->link_id);
    guest_end(store, guest);
}

// A link that we have dropped is nobody's any more.
static void handle_event(struct store *store, const struct transport_event *event)
{
    struct peer *peer = peer_on_link(store->cluster, event->link);
    struct guest *guest = peer ? NULL : guest_on_link(store->cluster, event->link);
    if (event->kind == TRANSPORT_READ_ENDED) {
        part_read_ended(store, event);
    } else if (event->kind == TRANSPORT_LINK_UP && event->is_incoming) {
        guest_begin(store, event);
    } else if (event->kind == TRANSPORT_LINK_UP && peer) {
        peer_came_up(store, peer, event);
    } else if (event->kind == TRANSPORT_LINK_DOWN && peer) {
        peer_went_down(store, peer, event->text);
    } else if (event->kind == TRANSPORT_LINK_DOWN && guest) {
        guest_end(store, guest);
    } else if (event->kind == TRANSPORT_MESSAGE && (peer || guest) &&
               !handle_frames(store, peer, guest, event)) {
        expel(store, peer, guest);
    }
}

void cluster_receive(struct store *store, uint64_t now_ns)
{
    struct cluster *cluster = store->cluster;
    if (!cluster) {
        return;
    }
    char *members = cluster->membership ? cluster->etcd->take_members(cluster->membership) : NULL;
    if (members && peers_list(cluster, members) != KVF_OK) {
        LOG_WARNING("passing over a member in etcd: %s", kvf_last_error());
    }
    free(members);
    struct transport_event event;
    int count = 0;
    for (; count < MOST_EVENTS_IN_A_ROUND && transport_next_event(cluster->transport, &event);
         count++) {
        handle_event(store, &event);
    }
    searches_finish(store, now_ns);
    cluster->has_work = count == MOST_EVENTS_IN_A_ROUND;
    parts_advance(store);
    purges_finish(store, now_ns);
}

uint64_t cluster_send(struct store *store, uint64_t now_ns)
{
    struct cluster *cluster = store->cluster;
    if (!cluster) {
        return NO_DEADLINE;
    }
    cluster->has_work |= hints_rehome(store);
    offers_advance(store, now_ns);
    uint64_t peers_ns = peers_advance(store, now_ns);
    uint64_t guests_ns = guests_advance(store, now_ns);
    uint64_t searches_ns = searches_deadline(cluster);
    uint64_t purges_ns = purges_deadline(cluster);
    return cluster->has_work ? now_ns : MIN(MIN(peers_ns, guests_ns), MIN(searches_ns, purges_ns));
}

void cluster_forget_session(struct store *store, const struct session *session)
{
    lookups_forget(store, session);
    pulls_forget(store, session);
    purges_forget(store, session);
}

const char *cluster_address(const struct store *store)
{
    return transport_address(store->cluster->transport);
}

void cluster_suspect(struct store *store, const kvf_digest *key)
{
    struct peer *peer;
    LIST_FOREACH(peer, &store->cluster->peers, link) {
        if (peer->is_up) {
            wire_put(&peer->output, MESSAGE_SUSPECT, 0, key, sizeof *key);
        }
    }
}

void send_frames(struct transport *transport, link_id link, struct buffer *frames)
{
    size_t start = 0;
    struct message message;
    for (size_t end = 0, next = 0; start < frames->size; end = next) {
        bool has_more = wire_next(frames, &next, &message) == KVF_OK;
        if (end > start && (!has_more || next - start > TRANSPORT_MAX_MESSAGE_BYTES)) {
            transport_send(transport, link, (const char *)frames->data + start, end - start);
            start = end;
        }
        if (!has_more && start < frames->size) { // a peer has asked for more than a frame holds
            transport_drop(transport, link);
            break;
        }
    }
    buffer_clear(frames);
}
