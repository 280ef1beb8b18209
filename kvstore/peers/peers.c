// The nodes that we ask: who they are, our requests to them, and each one's circuit breaker.
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "kvstore/peers/state.h"

// A node that drops out of etcd may only be cut off, and still serve its own engines.
#define REMEMBERED_NS (3600 * NS_PER_SECOND)

enum {
    FIRST_PAUSE_MS = 100,
    LONGEST_PAUSE_MS = 10 * 1000,
    MAX_PEERS = 1024,
};

// ---- Members ----

static kvf_status check_address(const char *address, size_t length)
{
    const char *colon = memrchr(address, ':', length);
    char port[sizeof "65535"] = "";
    uint64_t number = 0;
    bool fits = colon && colon > address && length < TRANSPORT_ADDRESS_BYTES &&
                address + length - colon <= (ptrdiff_t)sizeof port && !memchr(address, '/', length);
    if (fits) {
        memcpy(port, colon + 1, (size_t)(address + length - colon - 1));
    }
    if (!fits || parse_count(port, &number) != KVF_OK || number == 0 || number > UINT16_MAX) {
        return FAIL(KVF_INVALID, "the peer '%.*s' is not HOST:PORT", (int)length, address);
    }
    return KVF_OK;
}

static kvf_status find_or_add(struct cluster *cluster, const char *address, size_t length,
                              struct peer **found)
{
    TRY(check_address(address, length));
    uint32_t count = 0;
    LIST_FOREACH(*found, &cluster->peers, link) {
        if (strncmp((*found)->address, address, length) == 0 && (*found)->address[length] == '\0') {
            return KVF_OK;
        }
        count += !(*found)->has_left;
    }
    TRY(count < MAX_PEERS ? KVF_OK : FAIL(KVF_INVALID, "there are over %d peers", MAX_PEERS));
    struct peer *peer = *found = calloc(1, sizeof *peer);
    TRY(peer ? KVF_OK : FAIL_NO_MEMORY());
    memcpy(peer->address, address, length);
    TAILQ_INIT(&peer->calls);
    LIST_INSERT_HEAD(&cluster->peers, peer, link);
    return KVF_OK;
}

kvf_status peers_list(struct cluster *cluster, const char *addresses)
{
    static const char separators[] = ", \t\r\n";
    struct peer *peer;
    LIST_FOREACH(peer, &cluster->peers, link) {
        peer->is_listed = false;
    }
    kvf_status result = KVF_OK;
    for (size_t length = 0; *(addresses += strspn(addresses, separators)); addresses += length) {
        length = strcspn(addresses, separators);
        kvf_status status = find_or_add(cluster, addresses, length, &peer);
        if (status == KVF_OK) {
            peer->is_listed = true;
        }
        result = status == KVF_OK ? result : status;
    }
    return result;
}

static struct peer *peer_of_node(const struct cluster *cluster, uint64_t node_id)
{
    struct peer *peer = LIST_FIRST(&cluster->peers);
    while (peer && !(peer->is_up && peer->node_id == node_id)) {
        peer = LIST_NEXT(peer, link);
    }
    return peer;
}

void peers_notice(struct cluster *cluster, const struct guest *guest)
{
    struct peer *peer = NULL;
    if (peer_of_node(cluster, guest->node_id) ||
        find_or_add(cluster, guest->address, strlen(guest->address), &peer) != KVF_OK) {
        return;
    }
    // One that stalled sits out its pause, unless it has been restarted.
    if (!peer->has_stalled || peer->node_id != guest->node_id) {
        peer->retry_ns = 0;
        peer->pause_ms = 0;
    }
}

static bool is_wanted(const struct cluster *cluster, const struct peer *peer)
{
    const struct guest *guest = LIST_FIRST(&cluster->guests);
    while (guest && strcmp(guest->address, peer->address) != 0) {
        guest = LIST_NEXT(guest, link);
    }
    return peer->is_listed || guest;
}

static void peer_free(struct peer *peer)
{
    LIST_REMOVE(peer, link);
    buffer_free(&peer->output);
    buffer_free(&peer->hints);
    free(peer);
}

struct peer *peer_on_link(const struct cluster *cluster, link_id link)
{
    struct peer *peer = LIST_FIRST(&cluster->peers);
    while (peer && peer->link_id != link) {
        peer = LIST_NEXT(peer, link);
    }
    return peer;
}

struct peer *peer_to_ask(const struct cluster *cluster, uint64_t node_id)
{
    struct peer *peer = peer_of_node(cluster, node_id);
    return peer && peer->late_count == 0 ? peer : NULL;
}

// Part of the protocol: all nodes must rank alike. It is the end of SplitMix64.
static uint64_t weight_of(uint64_t node_id, uint16_t anchor)
{
    uint64_t bits = node_id + anchor * 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

struct peer *peer_for_anchor(const struct cluster *cluster, uint16_t anchor, bool among_spares)
{
    struct peer *best = NULL;
    uint64_t best_weight = among_spares ? 0 : weight_of(cluster->node_id, anchor);
    struct peer *peer;
    LIST_FOREACH(peer, &cluster->peers, link) {
        uint64_t weight = weight_of(peer->node_id, anchor);
        bool is_spare = peer->status.is_spare && peer->late_count == 0;
        if (peer->is_up && (is_spare || !among_spares) && weight > best_weight) {
            best = peer;
            best_weight = weight;
        }
    }
    return best;
}

// ---- Calls ----

struct call *peer_call(struct store *store, struct peer *peer, enum message_type type,
                       const struct buffer *body, struct call settings)
{
    struct call *call = body->failed ? NULL : malloc(sizeof *call);
    if (!call) {
        return NULL;
    }
    *call = settings;
    call->peer = peer;
    call->id = ++store->cluster->last_call_id;
    peer->heard_ns = TAILQ_EMPTY(&peer->calls) ? clock_now_ns() : peer->heard_ns;
    TAILQ_INSERT_TAIL(&peer->calls, call, link);
    wire_put(&peer->output, type, call->id, body->data, body->size);
    store->counters.peer_requests++;
    return call;
}

void peers_give_up(struct cluster *cluster, const void *owner, bool are_late)
{
    struct peer *peer;
    struct call *call;
    LIST_FOREACH(peer, &cluster->peers, link) {
        TAILQ_FOREACH(call, &peer->calls, link) {
            if (call->on_reply && call->owner == owner) {
                call->on_reply = NULL;
                call->is_late = are_late;
                peer->late_count += are_late;
            }
        }
    }
}

static void end_call(struct store *store, struct call *call, struct message *reply)
{
    TAILQ_REMOVE(&call->peer->calls, call, link);
    call->peer->late_count -= call->is_late;
    if (call->on_reply) {
        call->on_reply(store, call, reply);
    }
    free(call);
}

bool peer_handle(struct store *store, struct peer *peer, struct message *message)
{
    if (message->frame.type == MESSAGE_STATUS) {
        const struct peer_status *status = MESSAGE_TAKE(message, struct peer_status, 1);
        peer->status = status ? *status : peer->status;
        return status != NULL;
    }
    struct call *call = TAILQ_FIRST(&peer->calls);
    while (call && call->id != message->frame.id) {
        call = TAILQ_NEXT(call, link);
    }
    if (call) {
        peer->heard_ns = clock_now_ns();
        peer->pause_ms = peer->has_stalled ? peer->pause_ms : 0;
        end_call(store, call, message);
    }
    return call != NULL;
}

// ---- Links ----

void peer_came_up(struct store *store, struct peer *peer, const struct transport_event *event)
{
    struct cluster *cluster = store->cluster;
    peer->is_alias = event->node_id == cluster->node_id || peer_of_node(cluster, event->node_id);
    peer->has_stalled &= peer->node_id == event->node_id;
    peer->node_id = event->node_id;
    if (peer->is_alias) {
        transport_drop(cluster->transport, peer->link_id);
        peer->link_id = 0;
        return;
    }
    peer->is_up = true;
    snprintf(peer->advertised, sizeof peer->advertised, "%s", event->address);
    snprintf(peer->remark, sizeof peer->remark, "%s", event->text);
    LOG_INFO("peer %s is up, over %s", peer->address, peer->remark);
    purges_share(store, peer);
    cluster->next_rehomed = 1;
}

static void end_link(struct store *store, struct peer *peer)
{
    if (peer->is_up) {
        store->cluster->next_rehomed = 1;
        peer->remembered_ns = clock_now_ns() + REMEMBERED_NS;
    }
    store->cluster->has_work = true;
    peer->is_up = false;
    peer->link_id = 0;
    peer->read_count = 0;
    peer->rules_sent = 0;
    peer->status = (struct peer_status){0};
    for (struct call *call = TAILQ_FIRST(&peer->calls), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        end_call(store, call, NULL);
    }
    buffer_free(&peer->output);
    buffer_free(&peer->hints);
}

void peer_went_down(struct store *store, struct peer *peer, const char *why)
{
    if (strncmp(peer->remark, why, sizeof peer->remark - 1) != 0) {
        LOG_WARNING("peer %s is down, and will be tried again: %s", peer->address, why);
        snprintf(peer->remark, sizeof peer->remark, "%s", why);
    }
    store->counters.peer_drops += peer->is_up;
    peer->is_alias = false;
    peer->pause_ms = MIN(MAX(2 * peer->pause_ms, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    peer->retry_ns = deadline_after_ms(peer->pause_ms);
    end_link(store, peer);
}

void peer_drop(struct store *store, struct peer *peer, const char *why)
{
    transport_drop(store->cluster->transport, peer->link_id);
    peer_went_down(store, peer, why);
}

static uint64_t try_to_connect(struct cluster *cluster, struct peer *peer, uint64_t now_ns)
{
    if (peer->is_alias &&
        (peer->node_id == cluster->node_id || peer_of_node(cluster, peer->node_id))) {
        return NO_DEADLINE;
    }
    if (now_ns >= peer->retry_ns) {
        peer->link_id = transport_connect(cluster->transport, peer->address);
        peer->retry_ns = deadline_after_ms(FIRST_PAUSE_MS);
    }
    return peer->link_id != 0 ? NO_DEADLINE : peer->retry_ns;
}

// Answers and reads are watched apart: one may stall while the other goes on.
static uint64_t serve_link(struct store *store, struct peer *peer, uint64_t now_ns)
{
    struct cluster *cluster = store->cluster;
    uint64_t calls_ns =
        TAILQ_EMPTY(&peer->calls) ? NO_DEADLINE : peer->heard_ns + cluster->stall_ns;
    uint64_t reads_ns = peer->read_count == 0 ? NO_DEADLINE : peer->read_ns + cluster->stall_ns;
    uint64_t rules_ns = purges_pass_on(store, peer, now_ns);
    hints_flush(peer);
    if (now_ns >= reads_ns) {
        peer->has_stalled = true;
        peer->pause_ms = MAX(peer->pause_ms, (uint32_t)(patience_ns(cluster) / NS_PER_MS));
        peer_drop(store, peer, "its data has stalled");
    } else if (now_ns >= calls_ns) {
        peer_drop(store, peer, "it has stopped answering");
    } else if (peer->output.failed) {
        peer_drop(store, peer, "we are out of memory");
    } else {
        send_frames(cluster->transport, peer->link_id, &peer->output);
    }
    return MIN(MIN(calls_ns, reads_ns), rules_ns);
}

uint64_t peers_advance(struct store *store, uint64_t now_ns)
{
    struct cluster *cluster = store->cluster;
    uint64_t next_ns = NO_DEADLINE;
    for (struct peer *peer = LIST_FIRST(&cluster->peers), *next; peer; peer = next) {
        next = LIST_NEXT(peer, link);
        uint64_t peer_ns = NO_DEADLINE;
        peer->has_left = peer->link_id == 0 && !is_wanted(cluster, peer);
        if (peer->is_up) {
            peer_ns = serve_link(store, peer, now_ns);
        } else if (peer->has_left && now_ns < peer->remembered_ns) {
            peer_ns = peer->remembered_ns;
        } else if (peer->has_left) {
            peer_free(peer);
        } else if (peer->link_id == 0) {
            peer_ns = try_to_connect(cluster, peer, now_ns);
        }
        next_ns = MIN(next_ns, peer_ns);
    }
    return next_ns;
}

void peers_close(struct store *store)
{
    struct peer *peer;
    LIST_FOREACH(peer, &store->cluster->peers, link) {
        end_link(store, peer);
    }
    for (struct peer *next = LIST_FIRST(&store->cluster->peers); (peer = next);) {
        next = LIST_NEXT(peer, link);
        peer_free(peer);
    }
}
