// Turns a run of a step's cells into a batch for the kernels, and takes their checksums back.
// Each mover's thread has one, and uses it without the lock.
#ifndef KVFERRY_CONNECTORS_TRANSFER_BATCHER_H
#define KVFERRY_CONNECTORS_TRANSFER_BATCHER_H

#include "connectors/transfer/op.h"

struct batcher {
    struct buffer cells;
    struct buffer places; // of those cells in the step
    struct buffer slots;
    struct buffer spans;
    struct buffer results;
    struct buffer corrupt; // pieces, as in a step
    uint16_t *scratch;     // for the CPU's kernels
    uint32_t slots_chunk;  // the chunk for which `first_slots` holds
    uint64_t listed_tables;
    uint32_t first_slots[MAX_TABLES];
};

// Where a batch of at most `most_bytes`, but at least one place, that begins at `first` ends.
struct cell_place batch_end(const struct step *step, struct cell_place first, uint64_t most_bytes);

// A cell whose directory entry is damaged is left out, and its piece listed as corrupt.
kvf_status batcher_build(struct batcher *batcher, const struct step *step, struct cell_place first,
                         struct cell_place end, struct mapping *mapping, struct kv_batch *batch);

// After the kernels: a store notes the sizes or the checksums, and a load compares those.
kvf_status batcher_finish(struct batcher *batcher, const struct step *step);

// Adds a piece to a list of corrupt ones, once.
void note_corrupt(struct buffer *corrupt, uint64_t piece);
void batcher_free(struct batcher *batcher);

#endif
