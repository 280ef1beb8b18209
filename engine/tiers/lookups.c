// The lookup thread: it finds what the store has of a sequence, and starts the load that suits.
#include "base/clock.h"
#include "base/status.h"
#include "engine/tiers/state.h"

// Where to begin loading what is not in RAM, which begins at `first_far`. That is taken to be one
// stretch, since RAM keeps the front of a prompt, and the back if an earlier load began there.
static uint32_t first_to_load(const struct transfer *transfer, uint32_t first_far)
{
    const kvf_match *match = &transfer->match;
    uint32_t far_count = match->tokens - match->ram_tokens;
    uint32_t far_end = match->ram_prefix_tokens + far_count;
    if (transfer->loads_all || far_end <= first_far) {
        return first_far;
    }
    // The store vouches for windows only at the match's end, so with those it is all or nothing:
    // to pass over the far tokens is to compute the ones in RAM too.
    const struct cache_shape *shape = transfer->sequence->shape;
    bool is_whole = shape_has_windows(shape);
    uint32_t multiple = is_whole ? match->tokens : shape->chunk_tokens;
    struct far_tokens far = {
        .first_token = is_whole ? transfer->move.first_token : first_far,
        .end_token = MIN((uint32_t)round_up(far_end, multiple), match->tokens),
        .multiple = multiple,
        .fetch_ns = match->fetch_ms * NS_PER_MS / far_count * (far_end - first_far),
        .device_is_idle = transfer->device_was_idle,
    };
    uint32_t split = costs_first_to_load(&transfer->costs, far);
    return MAX(split, first_far);
}

// A tier that is passed over would never be measured again.
static void keep_measuring(const struct tiers *tiers, const struct transfer *transfer)
{
    kvf_prefetch_params last_chunk =
        KVF_INIT(kvf_prefetch_params, .first_token = transfer->match.tokens - 1,
                 .end_token = transfer->match.stored_tokens);
    kvf_prefetch(tiers->own.client, transfer->entry->prompt, &last_chunk);
}

void lookups_choose_load(struct transfer *transfer)
{
    const kvf_match *match = &transfer->match;
    struct move *move = &transfer->move;
    move->end_token = match->tokens;
    move->stored_tokens = match->stored_tokens;
    uint32_t first_far = MAX(move->first_token, match->ram_prefix_tokens);
    uint32_t split = first_to_load(transfer, first_far);
    if (split == first_far) {
        move->is_by_layer = first_far == match->tokens && !transfer->take.is_taken &&
                            !transfer->entry->lost_a_load && !transfer->sequence->is_long;
        transfer->kind = move->is_by_layer ? LOAD_BY_LAYER : LOAD_WHOLE;
    } else if (first_far > move->first_token && !sequence_has_gaps(transfer->sequence)) {
        move->end_token = move->stored_tokens = first_far;
        transfer->kind = LOAD_RAM_FRONT;
    } else {
        transfer->passed_over_tokens = split - move->first_token;
        move->first_token = split;
        transfer->kind = LOAD_BACK;
    }
}

static kvf_status look_up_and_load(struct tiers *tiers, struct transfer *transfer)
{
    const struct sequence *sequence = transfer->sequence;
    kvf_lookup_params params = KVF_INIT(kvf_lookup_params, .spare_tokens = 1,
                                        .flags = transfer->take.is_local ? KVF_LOOKUP_LOCAL : 0);
    TRY(tiers_update_prompt(tiers, sequence, transfer->entry));
    if (sequence->is_long) {
        long_hold(tiers, transfer);
    }
    TRY(kvf_lookup(tiers->own.client, transfer->entry->prompt, &params, &transfer->match));
    // To add part of a block to a device hit, computing is quicker than moving its whole chunk.
    uint32_t first = transfer->move.first_token;
    uint32_t least_gain = first == 0 || transfer->take.is_taken ? 1 : sequence->shape->block_tokens;
    if (transfer->match.tokens < first + least_gain) {
        return KVF_OK;
    }
    lookups_choose_load(transfer);
    if (transfer->move.first_token == transfer->move.end_token) {
        keep_measuring(tiers, transfer);
        return KVF_OK;
    }
    transfer->loading_since_ns = clock_now_ns();
    transfer->awaits_blocks = sequence_has_gaps(sequence);
    return transfer->awaits_blocks ? KVF_OK : tiers_start_move(tiers, transfer);
}

void *lookups_run(void *argument)
{
    struct tiers *tiers = argument;
    pthread_mutex_lock(&tiers->lock);
    while (!tiers->is_closing) {
        struct transfer *transfer = STAILQ_FIRST(&tiers->asking);
        if (!transfer) {
            pthread_cond_wait(&tiers->changed, &tiers->lock);
            continue;
        }
        pthread_mutex_unlock(&tiers->lock);
        transfer->lookup_status = look_up_and_load(tiers, transfer);
        pthread_mutex_lock(&tiers->lock);
        STAILQ_REMOVE_HEAD(&tiers->asking, link);
        STAILQ_INSERT_TAIL(&tiers->answered, transfer, link);
        pthread_cond_broadcast(&tiers->changed);
    }
    pthread_mutex_unlock(&tiers->lock);
    return NULL;
}
