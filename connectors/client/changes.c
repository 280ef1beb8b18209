// The changes that a watching client has heard of, until the caller takes them.
#include "base/params.h"
#include "base/status.h"
#include "connectors/client/client.h"

void changes_lose(kvf_client *client)
{
    buffer_free(&client->changes);
    client->taken_changes = 0;
    client->has_lost_changes = true;
}

void changes_take_notice(kvf_client *client, const struct message *notice)
{
    buffer_drop_front(&client->changes, client->taken_changes * sizeof(struct chunk_change));
    client->taken_changes = 0;
    buffer_append(&client->changes, notice->rest, notice->rest_bytes);
    if (notice->rest_bytes == 0 || notice->rest_bytes % sizeof(struct chunk_change) != 0 ||
        client->changes.failed ||
        BUFFER_COUNT(client->changes, struct chunk_change) > MAX_CHANGES) {
        changes_lose(client);
    }
}

static kvf_status take_change(kvf_client *client, kvf_change *change)
{
    if (client->has_lost_changes) {
        client->has_lost_changes = false;
        return FAIL(KVF_MISS, "changes went unheard: any chunk may be gone");
    }
    if (client->taken_changes == BUFFER_COUNT(client->changes, struct chunk_change)) {
        return KVF_PENDING;
    }
    const struct chunk_change *heard = client->changes.data;
    heard += client->taken_changes++;
    kvf_change own = {.key = heard->key, .tier = (kvf_tier)heard->tier};
    params_write(change, &own, sizeof own);
    return KVF_OK;
}

kvf_status kvf_client_next_change(kvf_client *client, kvf_change *change)
{
    TRY(params_clear(change, "change"));
    if (!client || !(client->flags & KVF_CLIENT_WATCH)) {
        return FAIL(KVF_INVALID, "only a client opened with KVF_CLIENT_WATCH hears of changes");
    }
    pthread_mutex_lock(&client->lock);
    kvf_status status = take_change(client, change);
    pthread_mutex_unlock(&client->lock);
    return status;
}
