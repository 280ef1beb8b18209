#include "connectors/client/match.h"

#include "base/util.h"

uint32_t matcher_reach(const struct matcher *matcher, uint32_t end_token)
{
    uint32_t tokens =
        (uint32_t)round_down(MIN(end_token, matcher->most_tokens), matcher->token_multiple);
    // A snapshot of state is good for the token at which it was taken, and for no other.
    bool misses_state =
        matcher->space->groups_with[KVF_ATTENTION_STATE] != 0 && tokens != end_token;
    bool ends_before = tokens <= round_down(end_token - 1, matcher->space->shape.chunk_tokens);
    return misses_state || ends_before ? 0 : tokens;
}

// The groups that a prefix of `tokens` needs from a chunk.
static uint16_t needed_groups(const struct matcher *matcher, uint32_t chunk, uint32_t tokens)
{
    const kvf_namespace *space = matcher->space;
    uint32_t chunk_end = (chunk + 1) * space->shape.chunk_tokens;
    uint16_t needed = space->groups_with[KVF_ATTENTION_FULL];
    needed |= chunk_end >= tokens ? space->groups_with[KVF_ATTENTION_STATE] : 0;
    for (uint32_t i = 0; i < space->shape.group_count; i++) {
        const struct group *group = &space->groups[i];
        // The caller will load all of the block in which the window begins.
        if (group->attention == KVF_ATTENTION_SLIDING &&
            chunk_end > round_down(window_start(group, tokens), matcher->token_multiple)) {
            needed |= (uint16_t)(1U << i);
        }
    }
    return needed;
}

void matcher_offer(struct matcher *matcher, uint32_t end_token, struct chunk_state state)
{
    uint32_t tokens = matcher_reach(matcher, end_token);
    if (tokens <= matcher->best.tokens) {
        return;
    }
    uint32_t chunk_tokens = matcher->space->shape.chunk_tokens;
    uint32_t last = (end_token - 1) / chunk_tokens;
    uint32_t ram_tokens = 0;
    uint32_t peer_tokens = 0;
    uint32_t ram_prefix_tokens = tokens;
    uint64_t disk_bytes = 0;
    for (uint32_t chunk = last + 1; chunk-- > 0;) {
        struct chunk_state held = chunk == last ? state : matcher->chain[chunk];
        uint16_t needed = needed_groups(matcher, chunk, tokens);
        if ((held.covered & needed) != needed) {
            return;
        }
        uint32_t count = MIN(chunk_tokens, tokens - chunk * chunk_tokens);
        if ((held.in_ram & needed) == needed) {
            ram_tokens += count;
        } else {
            ram_prefix_tokens = chunk * chunk_tokens;
            disk_bytes += held.disk_bytes;
        }
        peer_tokens += (held.at_peers & needed) != 0 ? count : 0;
    }
    matcher->best.tokens = tokens;
    matcher->best.stored_tokens = end_token;
    matcher->best.ram_tokens = ram_tokens;
    matcher->best.peer_tokens = peer_tokens;
    matcher->best.ram_prefix_tokens = ram_prefix_tokens;
    matcher->disk_bytes = disk_bytes;
}

// The size of what peers hold is not known here, so it is taken as raw.
uint32_t matcher_fetch_ms(const struct matcher *matcher, const struct lookup_reply *rates)
{
    const uint64_t bytes[] = {matcher->disk_bytes,
                              namespace_kv_bytes(matcher->space, matcher->best.peer_tokens)};
    const uint64_t per_second[] = {rates->disk_bytes_per_second, rates->peer_bytes_per_second};
    uint64_t total_ms = 0;
    for (size_t i = 0; i < COUNT_OF(bytes); i++) {
        if (bytes[i] > 0 && per_second[i] == 0) {
            return 0;
        }
        total_ms += bytes[i] > 0 ? divide_up(bytes[i] * 1000, per_second[i]) : 0;
    }
    return (uint32_t)MIN(total_ms, UINT32_MAX);
}
