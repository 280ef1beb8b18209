// Which blocks of the pool hold a sequence's KV.
//
// Below planned_count an entry of a table is KVF_NO_BLOCK or has the right KV. Those of full tables
// are all there from far_count on, and those of sliding tables from shape_first_kept.
#ifndef KVFERRY_ENGINE_SCHEDULER_PLACEMENT_H
#define KVFERRY_ENGINE_SCHEDULER_PLACEMENT_H

#include "engine/scheduler/sequence.h"

// ---- placement.c ----

// Whether its tables may lack blocks, so that a load must be given its own by sequence_place_load.
bool sequence_has_gaps(const struct sequence *sequence);

// How many free blocks sequence_share_prefix and sequence_stock would take, if it has none.
uint32_t sequence_blocks_wanted(struct sequence *sequence, const struct block_pool *pool);

// Takes what there is of the blocks that it starts with: for all its tokens in full tables, and
// enough for any load in sliding ones. A long sequence treats all as the latter.
void sequence_stock(struct sequence *sequence, struct block_pool *pool);

// Takes blocks for the tokens from `first_token` up to `end_token`, while more than `spare_count`
// are free. Returns up to where they fit.
uint32_t sequence_grow(struct sequence *sequence, struct block_pool *pool, uint32_t first_token,
                       uint32_t end_token, uint32_t spare_count);

// Moves its stock to where a load that ends at `end_token` writes, and sets far_count to where the
// load of a long sequence begins. Fails for lack of blocks. Undo it unless the load succeeds.
bool sequence_place_load(struct sequence *sequence, struct block_pool *pool, uint32_t end_token,
                         uint32_t spare_count);
void sequence_undo_load(struct sequence *sequence, struct block_pool *pool);

// Gives back the blocks behind its windows that no step and no save can touch.
void sequence_slide(struct sequence *sequence, struct block_pool *pool);

// Whether it will give back more when its steps and saves are over.
bool sequence_lags(const struct sequence *sequence);

// Gives back the blocks of its full tables up to that token, where far_count then is.
void sequence_spill(struct sequence *sequence, struct block_pool *pool, uint32_t end_token);

// How many blocks it has, and how many of those of its full tables lie before a token.
uint32_t sequence_count_blocks(const struct sequence *sequence);
uint32_t sequence_count_spillable(const struct sequence *sequence, uint32_t end_token);

void sequence_release(struct sequence *sequence, struct block_pool *pool);

// Puts a block, or KVF_NO_BLOCK, in a table, and gives back the one that was there.
void sequence_set_block(struct sequence *sequence, struct block_pool *pool, uint32_t table,
                        uint32_t index, int32_t block);

// ---- sharing.c ----

// How many blocks from its start it could skip, since every table finds what it needs of them.
// That stops short of the last token, and is no less than those that it has planned.
uint32_t sequence_find_prefix(struct sequence *sequence, const struct block_pool *pool);

// How many of the blocks for such a prefix someone is using.
uint32_t sequence_count_used(struct sequence *sequence, const struct block_pool *pool,
                             uint32_t prefix_blocks);

// Whether it has blocks that could be shared, and the pool holds them all.
bool sequence_is_in_pool(struct sequence *sequence, const struct block_pool *pool);

// Whether it is worth looking again for a prefix. With only sliding tables that goes through the
// whole prompt, which every step cannot afford.
bool sequence_may_be_overtaken(struct sequence *sequence, const struct block_pool *pool);

// Moves on over the blocks that the pool holds already.
void sequence_share_prefix(struct sequence *sequence, struct block_pool *pool);

// Whether the next block of each has the same KV, and one could share it.
bool sequences_go_on_alike(struct sequence *sequence, struct sequence *other);

// Publishes the full blocks of known tokens, planned ones too: steps run in order, and within a
// step all KV of a layer is written before any is read.
void sequence_publish(struct sequence *sequence, struct block_pool *pool);

#endif
