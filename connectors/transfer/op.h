// A transfer in flight. It goes in *steps* of a few chunks, each with a ticket of its own in the
// store, so that the disk, the socket and the bus all work at once and little is pinned.
//
//   a load:   PLANNED ->                       ASKED -> MOVING ->                         DONE
//   a store:  PLANNED -> MEASURING -> SIZED -> ASKED -> MOVING -> SEALED -> PUBLISHING -> DONE
//
// A store that compresses measures first, so that it asks for just the room that it needs. Any
// other step passes through MEASURING and SIZED at once.
//
// All of it is under the client's lock, but for what a comment hands to the movers.
#ifndef KVFERRY_CONNECTORS_TRANSFER_OP_H
#define KVFERRY_CONNECTORS_TRANSFER_OP_H

#include "connectors/client/client.h"
#include "connectors/transfer/plan.h"
#include "kernels/kv/shard.h"

enum step_state {
    STEP_PLANNED,
    STEP_MEASURING,
    STEP_SIZED,
    STEP_ASKED,
    STEP_MOVING,
    STEP_SEALED,
    STEP_PUBLISHING,
    STEP_DONE
};

// Some layers of one shard in the pool.
struct piece {
    uint64_t offset;
    uint64_t shard_bytes;
    struct shard_identity identity;
    struct planned_run run;
    uint16_t first_layer;
    uint16_t layer_count;
    uint32_t first_cell; // in the step's directory
    uint32_t abreast;    // how many pieces, from this one, move together a layer at a time
};

// A place among a step's cells: one layer of a piece, and of those abreast of it.
struct cell_place {
    uint32_t piece;
    uint32_t layer; // counted from the piece's first
};

struct step {
    TAILQ_ENTRY(step) link; // in the client's awaited steps, or in a mover's queue
    kvf_op *op;
    enum step_state state;
    uint64_t id;
    const struct planned_run *runs;
    uint32_t run_count;
    uint64_t moved_bytes;
    uint64_t pinned_bytes;
    uint64_t begun_ns;

    struct buffer pieces;    // fixed while the movers have it, so they read it freely
    struct buffer directory; // a store's shard_cells; each is filled by the mover that has it
    struct cell_place next;  // the first that no mover has taken
    bool is_queued;
    uint32_t batches_in_flight;
    kvf_status status;     // of the moving
    struct buffer corrupt; // the pieces that failed their checksum, as uint64_t
};

struct kvf_op {
    TAILQ_ENTRY(kvf_op) link;
    TAILQ_ENTRY(kvf_op) asking_link;
    TAILQ_ENTRY(kvf_op) fence_link;
    kvf_client *client;
    struct mover *mover;
    struct plan plan;
    void *fence;
    uint32_t flags;
    uint64_t deadline_ns;
    uint64_t generation;

    struct buffer steps;
    uint32_t keyed_count;  // steps whose keys the plan has
    uint32_t asked_count;  // steps that have left PLANNED
    uint32_t done_count;   // steps from the first on that have succeeded
    uint32_t wanted_count; // steps before the first that failed
    uint32_t active_count; // steps that are under way
    kvf_status failure;    // of step `wanted_count`
    uint32_t failed_chunk; // the first that it did not deliver
    char why[160];
    kvf_status status; // KVF_PENDING until the end
    bool is_asking;    // it is in its window's list
    bool is_fenced;    // its steps must not move yet
    bool is_released;
    bool compresses;
    bool has_bands; // more than one
};

static inline struct step *op_step(const kvf_op *op, uint32_t index)
{
    return (struct step *)op->steps.data + index;
}

static inline uint32_t op_step_count(const kvf_op *op)
{
    return (uint32_t)BUFFER_COUNT(op->steps, struct step);
}

// ---- progress.c; these need the lock ----

// Takes an operation whose steps are cut. op_derive_keys must follow.
void ops_add(kvf_client *client, kvf_op *op);

// Hashes the keys of an added operation, and asks for its first steps meanwhile. Unlike the others
// here it takes the lock itself.
void op_derive_keys(kvf_op *op, kvf_prompt *prompt);

// Asks the store for as many steps as the windows allow. The caller sends the output.
void ops_ask(kvf_client *client);
void ops_take_reply(kvf_client *client, struct message *reply);

// A mover has finished the last batch of a step. `why` explains a failure.
void step_moved(struct step *step, const char *why);
void op_end(kvf_op *op, kvf_status status);

// Returns the next deadline.
uint64_t ops_end_overdue(kvf_client *client, uint64_t now_ns);

// Ends the operations on `pages`, or all if that is NULL, and waits until they are released.
void ops_drain(kvf_client *client, const kvf_pages *pages, kvf_status status);

// ---- cut.c ----

// Cuts the plan into steps that suit a pool of this size.
kvf_status steps_cut(kvf_op *op, uint64_t pool_bytes);

// ---- step.c ----

// Lists a store's pieces, with every cell raw and no place in the pool yet.
kvf_status step_list_shards(struct step *step);
void step_write_request(const struct step *step, struct buffer *output);

// Fills in the pieces.
kvf_status step_read_grant(struct step *step, struct message *grant, const struct mapping *mapping);

// Writes the header and directory of each shard of a store, once all its cells are in the pool.
void step_seal(const struct step *step, uint8_t *pool);
void step_free(struct step *step);

#endif
