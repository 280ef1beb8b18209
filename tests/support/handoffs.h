// Hand-offs between the nodes of a test.
#ifndef KVFERRY_TESTS_SUPPORT_HANDOFFS_H
#define KVFERRY_TESTS_SUPPORT_HANDOFFS_H

#include "base/util.h"
#include "tests/support/nodes.h"

// With a new id, and as much patience as a test has.
kvf_handoff_params handoff_of(const struct text *text);

// They enter their node, and do not wait. The caller frees what they return.
kvf_handoff *give_on(size_t node, kvf_handoff_params params);
kvf_handoff *take_on(size_t node, size_t giving_node, kvf_handoff_params params);

struct pair {
    kvf_handoff *give;
    kvf_handoff *take;
};

// The take comes early. It returns once the give has its lease.
struct pair start_pair(const struct text *text, size_t giving_node, size_t taking_node);
void end_pair(struct pair pair);

kvf_handoff_state state_of(kvf_handoff *handoff);

// Until the take has just this many tokens.
void await_taken(kvf_handoff *take, uint32_t token_count);

// From pages that have been filled.
void store_range(struct rank *rank, const struct text *text, uint32_t first_token,
                 uint32_t end_token);

#endif
