// What both sides of a hand-off keep: its chunks, its share of a budget, and its client.
#ifndef KVFERRY_KVSTORE_HANDOFF_MANIFEST_H
#define KVFERRY_KVSTORE_HANDOFF_MANIFEST_H

#include "kvstore/core/store.h"

enum share_state {
    SHARE_NONE,
    SHARE_WAITING,
    SHARE_GRANTED,
};

// Starts as {0}.
struct manifest {
    struct handoff_request request;
    kvf_digest *keys;
    uint32_t ready_count; // of chunks, from the first on, that have all that the decode needs

    enum share_state share;
    TAILQ_ENTRY(manifest) waiting_link;

    struct session *client; // NULL once it hears no more
    struct frame frame;     // of the client's request
};

// Takes a handoff_request and its keys from a message. NULL if they are malformed.
const struct handoff_request *manifest_take_request(struct message *message);

// False for lack of memory.
bool manifest_open(struct manifest *manifest, const struct handoff_request *request,
                   struct session *client, struct frame frame);

// Gives up its hold and its share, and leaves it as it started.
void manifest_close(struct store *store, struct manifest *manifest, struct budget *budget);

// Whether it would get its share, after all that wait for theirs.
bool budget_has_room(const struct budget *budget, const struct handoff_request *request);

void manifest_queue(struct manifest *manifest, struct budget *budget);

// If it still waits.
void manifest_leave_queue(struct manifest *manifest, struct budget *budget);

// Grants its share, if it is the first to wait and there is room. One that is larger than the
// whole budget goes alone.
bool manifest_admit(struct manifest *manifest, struct budget *budget);
kvf_status manifest_hold(struct store *store, struct manifest *manifest);

// Moves `ready_count` on.
void manifest_advance(const struct store *store, struct manifest *manifest);

// Appends a shard_run for each group that a decode needs and that chunk has whole.
void manifest_list_runs(const struct store *store, const struct manifest *manifest, uint32_t index,
                        struct buffer *runs);

void manifest_tell(const struct store *store, const struct manifest *manifest,
                   struct handoff_news news);

// Tells the client of a failure, with kvf_last_error as its text.
void manifest_refuse(const struct manifest *manifest, kvf_status status);

#endif
