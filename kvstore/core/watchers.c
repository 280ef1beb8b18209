#include "kvstore/core/watchers.h"

#include "kvstore/core/store.h"

void watchers_note(struct watchers *watchers, const struct chunk *chunk, uint16_t was_covered,
                   uint16_t was_in_ram)
{
    bool is_lost = (was_covered & ~chunk->covered) != 0;
    bool is_in_ram = chunk->covered_in_ram == chunk->covered;
    bool has_moved = is_in_ram != (was_in_ram == was_covered);
    if (LIST_EMPTY(&watchers->sessions) || !(is_lost || has_moved)) {
        return;
    }
    kvf_tier tier = is_in_ram ? KVF_TIER_RAM : KVF_TIER_DISK;
    struct chunk_change change = {chunk->key, is_lost ? KVF_TIER_NONE : tier};
    BUFFER_PUSH(&watchers->changes, change);
}

void watchers_send(struct watchers *watchers)
{
    struct buffer *changes = &watchers->changes;
    if (changes->size == 0 && !changes->failed) {
        return;
    }
    bool are_whole = !changes->failed && BUFFER_COUNT(*changes, struct chunk_change) <= MAX_CHANGES;
    struct session *session;
    LIST_FOREACH(session, &watchers->sessions, watcher_link) {
        session_reply(session, MESSAGE_WATCH, 0, changes->data, are_whole ? changes->size : 0);
    }
    buffer_free(changes);
}

void watchers_forget(struct session *session)
{
    if (session->watches) {
        session->watches = false;
        LIST_REMOVE(session, watcher_link);
    }
}

bool handle_watch(struct store *store, struct session *session, struct message *message)
{
    (void)message;
    if (!session->watches) {
        session->watches = true;
        LIST_INSERT_HEAD(&store->watchers.sessions, session, watcher_link);
    }
    return true;
}
