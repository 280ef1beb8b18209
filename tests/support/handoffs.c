#include "tests/support/handoffs.h"

kvf_handoff_params handoff_of(const struct text *text)
{
    static uint64_t count;
    return KVF_INIT(kvf_handoff_params, .id = mix_bits(++count), .prompt = text->prompt,
                    .timeout_ms = 2 * PATIENCE_MS);
}

kvf_handoff *give_on(size_t node, kvf_handoff_params params)
{
    enter_node(node);
    kvf_handoff *give = NULL;
    assert_ok(kvf_give(world.client, &params, &give));
    return give;
}

kvf_handoff *take_on(size_t node, size_t giving_node, kvf_handoff_params params)
{
    enter_node(node);
    params.node = nodes[giving_node].address;
    kvf_handoff *take = NULL;
    assert_ok(kvf_take(world.client, &params, &take));
    return take;
}

struct pair start_pair(const struct text *text, size_t giving_node, size_t taking_node)
{
    kvf_handoff_params params = handoff_of(text);
    params.flags = KVF_HANDOFF_EARLY;
    struct pair pair = {.take = take_on(taking_node, giving_node, params)};
    pair.give = give_on(giving_node, params);
    assert_ok(kvf_handoff_wait(pair.give));
    return pair;
}

void end_pair(struct pair pair)
{
    kvf_handoff_finish(pair.give);
    kvf_handoff_free(pair.give);
    kvf_handoff_free(pair.take);
}

kvf_handoff_state state_of(kvf_handoff *handoff)
{
    kvf_handoff_state state = {.size = sizeof state};
    kvf_handoff_poll(handoff, &state);
    return state;
}

void await_taken(kvf_handoff *take, uint32_t token_count)
{
    EVENTUALLY(state_of(take).tokens == token_count)
        ;
}

void store_range(struct rank *rank, const struct text *text, uint32_t first_token,
                 uint32_t end_token)
{
    kvf_transfer_params params = transfer_of(rank, text);
    params.first_token = first_token;
    params.end_token = end_token;
    assert_ok(run_store(rank, params));
}
