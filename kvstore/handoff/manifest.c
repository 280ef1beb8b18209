#include "kvstore/handoff/manifest.h"

#include <stdlib.h>
#include <string.h>

const struct handoff_request *manifest_take_request(struct message *message)
{
    const struct handoff_request *request = MESSAGE_TAKE(message, struct handoff_request, 1);
    bool is_sound = request && request->id != 0 && request->key_count > 0 &&
                    request->group_count > 0 && request->group_count <= MAX_GROUPS &&
                    MESSAGE_TAKE(message, kvf_digest, request->key_count);
    return is_sound ? request : NULL;
}

bool manifest_open(struct manifest *manifest, const struct handoff_request *request,
                   struct session *client, struct frame frame)
{
    size_t key_bytes = request->key_count * sizeof(kvf_digest);
    kvf_digest *keys = malloc(key_bytes);
    if (!keys) {
        return false;
    }
    *manifest = (struct manifest){
        .request = *request,
        .keys = memcpy(keys, request + 1, key_bytes),
        .client = client,
        .frame = frame,
    };
    return true;
}

static uint64_t share_bytes(const struct manifest *manifest, const struct budget *budget)
{
    return MIN(manifest->request.size_bytes, budget->size_bytes);
}

void manifest_close(struct store *store, struct manifest *manifest, struct budget *budget)
{
    holds_forget(store, manifest);
    manifest_leave_queue(manifest, budget);
    if (manifest->share == SHARE_GRANTED) {
        budget->granted_bytes -= share_bytes(manifest, budget);
    }
    free(manifest->keys);
    *manifest = (struct manifest){0};
    store->handoffs.has_work = true;
}

bool budget_has_room(const struct budget *budget, const struct handoff_request *request)
{
    uint64_t wanted_bytes = budget->granted_bytes + MIN(request->size_bytes, budget->size_bytes);
    const struct manifest *each;
    TAILQ_FOREACH(each, &budget->waiting, waiting_link) {
        wanted_bytes += share_bytes(each, budget);
    }
    return wanted_bytes <= budget->size_bytes;
}

void manifest_leave_queue(struct manifest *manifest, struct budget *budget)
{
    if (manifest->share == SHARE_WAITING) {
        TAILQ_REMOVE(&budget->waiting, manifest, waiting_link);
        manifest->share = SHARE_NONE;
    }
}

void manifest_queue(struct manifest *manifest, struct budget *budget)
{
    manifest->share = SHARE_WAITING;
    TAILQ_INSERT_TAIL(&budget->waiting, manifest, waiting_link);
}

bool manifest_admit(struct manifest *manifest, struct budget *budget)
{
    if (manifest != TAILQ_FIRST(&budget->waiting) ||
        budget->granted_bytes + share_bytes(manifest, budget) > budget->size_bytes) {
        return false;
    }
    TAILQ_REMOVE(&budget->waiting, manifest, waiting_link);
    manifest->share = SHARE_GRANTED;
    budget->granted_bytes += share_bytes(manifest, budget);
    return true;
}

kvf_status manifest_hold(struct store *store, struct manifest *manifest)
{
    return hold_start(store, manifest, 0, manifest->keys, manifest->request.key_count);
}

static uint32_t needed_groups(const struct manifest *manifest, uint32_t index)
{
    uint32_t groups = 0;
    for (uint32_t group = 0; group < manifest->request.group_count; group++) {
        groups |= (uint32_t)(index >= manifest->request.first_chunks[group]) << group;
    }
    return groups;
}

void manifest_advance(const struct store *store, struct manifest *manifest)
{
    for (; manifest->ready_count < manifest->request.key_count; manifest->ready_count++) {
        const struct chunk *chunk =
            index_find(&store->index, &manifest->keys[manifest->ready_count]);
        if (needed_groups(manifest, manifest->ready_count) & ~(chunk ? chunk->covered : 0U)) {
            return;
        }
    }
}

void manifest_list_runs(const struct store *store, const struct manifest *manifest, uint32_t index,
                        struct buffer *runs)
{
    const struct chunk *chunk = index_find(&store->index, &manifest->keys[index]);
    if (chunk) {
        index_list_runs(chunk, needed_groups(manifest, index), runs);
    }
}

void manifest_tell(const struct store *store, const struct manifest *manifest,
                   struct handoff_news news)
{
    struct {
        struct handoff_news news;
        char node[KVF_NODE_BYTES];
    } body = {.news = news};
    size_t node_bytes = strlen(store->handoffs.node) + 1;
    memcpy(body.node, store->handoffs.node, node_bytes);
    session_reply(manifest->client, manifest->frame.type, manifest->frame.id, &body,
                  sizeof news + node_bytes);
}

void manifest_refuse(const struct manifest *manifest, kvf_status status)
{
    if (manifest->client) {
        session_refuse(manifest->client, manifest->frame.type, manifest->frame.id, status);
    }
}
