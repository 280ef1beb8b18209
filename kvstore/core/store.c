#include "kvstore/core/store.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "kvstore/core/report.h"
#include "kvstore/peers/cluster.h"

typedef bool (*handler)(struct store *store, struct session *session, struct message *message);

static kvf_status open_parts(struct store *store, const struct store_config *config, int wakeup_fd)
{
    tickets_open(&store->tickets);
    TRY(disk_tier_claim(&store->disk, config));
    TRY(index_open(&store->index, (config->ram_bytes + config->disk_bytes) / PAGE_BYTES));
    TRY(reuse_open(&store->reuse, config->learns));
    store->quotas = config->quotas;
    store->compresses = config->compresses;
    for (size_t tier = 0; tier < TIERS; tier++) {
        TRY(policy_open(&store->policies[tier], &store->reuse, store->index.chunks.capacity,
                        store->quotas.count + 1));
    }
    TRY(disk_tier_open(store, config, wakeup_fd));
    TRY(pool_open(&store->pool, config->ram_bytes));
    pool_board(&store->pool)->generation = store->purges.generation;
    TRY(cluster_open(store, config, wakeup_fd));
    handoffs_open(store, config);
    return KVF_OK;
}

kvf_status store_open(const struct store_config *config, int wakeup_fd, struct store **opened)
{
    struct store *store = calloc(1, sizeof *store);
    if (!store) {
        return FAIL_NO_MEMORY();
    }
    store->epoch = clock_wall_us();
    store->started_ns = clock_now_ns();
    kvf_status status = open_parts(store, config, wakeup_fd);
    if (status != KVF_OK) {
        store_close(store);
        return status;
    }
    *opened = store;
    return KVF_OK;
}

void store_close(struct store *store)
{
    if (!store) {
        return;
    }
    prefetches_close(store);
    handoffs_close(store);
    cluster_close(store);
    disk_tier_close(&store->disk);
    pool_close(&store->pool);
    for (size_t tier = 0; tier < TIERS; tier++) {
        policy_close(&store->policies[tier]);
    }
    reuse_close(&store->reuse);
    index_close(&store->index);
    catalog_clear(&store->catalog);
    buffer_free(&store->purges.sorted);
    buffer_free(&store->watchers.changes);
    free(store);
}

struct occupancy store_occupancy(const struct store *store)
{
    struct occupancy occupancy = {.capacity_bytes[TIER_RAM] = store->pool.size_bytes};
    for (uint32_t i = 0; i < store->disk.drive_count; i++) {
        const struct drive *drive = &store->disk.drives[i];
        occupancy.capacity_bytes[TIER_DISK] += drive->failed ? 0 : drive->directory.data_bytes;
    }
    const struct space *space;
    LIST_FOREACH(space, &store->catalog, link) {
        occupancy.chunks += space->chunk_count;
        occupancy.used_bytes[TIER_RAM] += space->pages[TIER_RAM] * PAGE_BYTES;
        occupancy.used_bytes[TIER_DISK] += space->pages[TIER_DISK] * PAGE_BYTES;
    }
    return occupancy;
}

static void announce_output(struct session *session)
{
    if (session->on_output) {
        session->on_output(session);
    }
}

void session_reply(struct session *session, enum message_type type, uint64_t id, const void *body,
                   size_t body_bytes)
{
    wire_put(&session->output, type, id, body, body_bytes);
    announce_output(session);
}

void session_refuse(struct session *session, enum message_type type, uint64_t id, kvf_status status)
{
    size_t start = wire_begin(&session->output, type, id, status);
    buffer_append(&session->output, kvf_last_error(), strlen(kvf_last_error()) + 1);
    wire_end(&session->output, start);
    announce_output(session);
}

static bool handle_hello(struct store *store, struct session *session, struct message *message)
{
    const struct hello_request *request = MESSAGE_TAKE(message, struct hello_request, 1);
    if (!request || memcmp(request->magic, PROTOCOL_MAGIC, sizeof request->magic) != 0) {
        return false;
    }
    if (request->lowest_version > PROTOCOL_VERSION || request->highest_version < PROTOCOL_VERSION) {
        set_last_error("the store (kvferry %s) speaks protocol %d, and the client %d to %d",
                       kvf_version(), PROTOCOL_VERSION, request->lowest_version,
                       request->highest_version);
        session_refuse(session, MESSAGE_HELLO, message->frame.id, KVF_UNSUPPORTED);
        return true;
    }
    session->greeted = true;
    session->has_pool = request->wants_pool != 0;
    store->engine_count += session->has_pool;
    session->passed_fd = session->has_pool ? store->pool.fd : -1;
    struct hello_reply reply = {PROTOCOL_VERSION, store->epoch, store->pool.size_bytes,
                                store->pool.slab_bytes, store->compresses};
    session_reply(session, MESSAGE_HELLO, message->frame.id, &reply, sizeof reply);
    return true;
}

static bool handle_stat(struct store *store, struct session *session, struct message *message)
{
    char *json = report_json(store);
    if (json) {
        session_reply(session, MESSAGE_STAT, message->frame.id, json, strlen(json) + 1);
    } else {
        session_refuse(session, MESSAGE_STAT, message->frame.id, FAIL_NO_MEMORY());
    }
    free(json);
    return true;
}

static bool handle_flush(struct store *store, struct session *session, struct message *message)
{
    barrier_start(store, session, message->frame, 0);
    return true;
}

bool store_handle(struct store *store, struct session *session, struct message *message)
{
    static const handler handlers[] = {
        [MESSAGE_HELLO] = handle_hello,
        [MESSAGE_LOOKUP] = handle_lookup,
        [MESSAGE_OUTCOME] = handle_outcome,
        [MESSAGE_RESERVE] = handle_reserve,
        [MESSAGE_PUBLISH] = handle_publish,
        [MESSAGE_FETCH] = handle_fetch,
        [MESSAGE_RELEASE] = handle_release,
        [MESSAGE_HOLD] = handle_hold,
        [MESSAGE_UNHOLD] = handle_unhold,
        [MESSAGE_FLUSH] = handle_flush,
        [MESSAGE_PURGE] = handle_purge,
        [MESSAGE_STAT] = handle_stat,
        [MESSAGE_WATCH] = handle_watch,
        [MESSAGE_HANDOFF_GIVE] = handle_give,
        [MESSAGE_HANDOFF_TAKE] = handle_take,
        [MESSAGE_HANDOFF_FINISH] = handle_finish,
        [MESSAGE_HANDOFF_ABANDON] = handle_abandon,
        [MESSAGE_PREFETCH] = handle_prefetch,
    };
    uint16_t type = message->frame.type;
    bool expected =
        type < COUNT_OF(handlers) && handlers[type] && session->greeted != (type == MESSAGE_HELLO);
    if (!expected || !handlers[type](store, session, message)) {
        set_last_error("its message of type %u is %s", type, expected ? "malformed" : "unexpected");
        return false;
    }
    return true;
}

void store_begin_session(struct store *store, struct session *session)
{
    session->passed_fd = -1;
    session->seen_write_errors = store->disk.write_errors;
    store->session_count++;
}

void store_silence_session(struct store *store, struct session *session)
{
    barriers_forget(store, session);
    holds_forget(store, session);
    watchers_forget(session);
    if (session->kind <= SESSION_GUEST) {
        handoffs_forget(store, session);
    }
    if (store->cluster && session->kind <= SESSION_GUEST) {
        cluster_forget_session(store, session);
    }
    tickets_silence(store, session);
}

void store_end_session(struct store *store, struct session *session)
{
    store_silence_session(store, session);
    tickets_forget(store, session);
    buffer_free(&session->output);
    if (session->kind == SESSION_CLIENT) {
        store->session_count--;
        store->engine_count -= session->has_pool;
    }
}

static void forget_unused_spaces(struct store *store)
{
    for (struct space *space = LIST_FIRST(&store->catalog), *next; space; space = next) {
        next = LIST_NEXT(space, link);
        if (space->chunk_count == 0) {
            disk_forget_space(&store->disk, space);
            catalog_remove(space);
        }
    }
    store->has_unused_spaces = false;
}

uint64_t store_advance(struct store *store)
{
    uint64_t now_ns = clock_now_ns();
    disk_collect(store, now_ns);
    cluster_receive(store, now_ns);
    disk_start_writes(store, now_ns);
    uint64_t handoffs_ns = handoffs_advance(store, now_ns);
    uint64_t tickets_ns = NO_DEADLINE;
    do {
        tickets_ns = tickets_advance(store, now_ns);
    } while (prefetches_advance(store));
    if (store->has_unused_spaces) {
        forget_unused_spaces(store);
    }
    barriers_advance(store);
    uint64_t disk_ns = disk_start_commits(store, now_ns);
    watchers_send(&store->watchers);
    uint64_t cluster_ns = cluster_send(store, now_ns);
    return MIN(MIN(disk_ns, cluster_ns), MIN(handoffs_ns, tickets_ns));
}
