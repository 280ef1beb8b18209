"""The C++ ops with which vLLM's standalone CPU runner prepares inputs and samples.

`states[i]` is the row that request i of the batch has in the runner's per-request tables, and
`starts[i]:starts[i + 1]` are its tokens in the batch. The runner never has draft tokens.
"""

import torch

OPS = []


def _op(function):
    OPS.append(function)
    return function


def _locate_tokens(states, starts, computed):
    """The state row and the position of each token in the batch."""
    requests = torch.repeat_interleave(starts.diff().long())
    rows = states[requests]
    return rows, computed[rows] + torch.arange(len(rows)) - starts[requests]


@_op
def init_cpu_memory_env(nodes):
    """Tests leave NUMA placement to the operating system."""


@_op
def prepare_prefill_inputs_cpu(input_ids, _next, states, starts, token_ids, prefill_lens, computed):
    rows, positions = _locate_tokens(states, starts, computed)
    prefilling = positions < prefill_lens[rows]
    input_ids[: len(rows)][prefilling] = token_ids[rows[prefilling], positions[prefilling]]


@_op
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, seq_lens):
    positions[: starts[-1]] = _locate_tokens(states, starts, computed)[1]
    seq_lens.zero_()
    seq_lens[: len(states)] = computed[states] + starts.diff()


@_op
def combine_sampled_and_draft_tokens_cpu(
    input_ids, states, last_sampled, starts, seq_lens, prefill_lens, *_drafts
):
    last_tokens = starts[1:].long() - 1
    decoding = seq_lens > prefill_lens[states]
    input_ids[last_tokens[decoding]] = last_sampled[states[decoding], 0].int()
    return last_tokens


@_op
def gather_block_table_cpu(table, output, states, block_counts, _padded_rows):
    stale = torch.arange(table.shape[1]) >= block_counts[states, None]
    output[: len(states)] = table[states].masked_fill(stale, 0)


@_op
def compute_slot_mapping_cpu(table, slots, states, starts, positions, block_size, enabled, no_slot):
    slots.fill_(no_slot)
    if enabled:
        rows = states.repeat_interleave(starts.diff())
        positions = positions[: len(rows)]
        blocks = table[rows, positions // block_size].long()
        slots[: len(rows)] = blocks * block_size + positions % block_size


@_op
def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, apply_temperature, *_modes):
    sampled = logits.argmax(-1)
    for request in temperatures[states].nonzero().flatten().tolist():
        row = states[request]
        scaled = logits[request].float() / (temperatures[row] if apply_temperature else 1)
        generator = torch.Generator().manual_seed(hash((int(seeds[row]), int(positions[request]))))
        sampled[request] = torch.multinomial(scaled.softmax(-1), 1, generator=generator)
    return sampled


@_op
def post_update_cpu(
    states, computed, last_sampled, bins, sampled, counts, rejected, starts, token_ids, total_lens
):
    live = states >= 0
    advance = -rejected if starts is None else starts.diff() - rejected
    computed[states[live]] += advance[live]

    emitting = live & (counts > 0)
    rows, tokens = states[emitting], sampled[emitting, 0]
    last_sampled[rows, 0] = tokens
    token_ids[rows, total_lens[rows]] = tokens.int()
    total_lens[rows] += 1
    if bins is not None:
        bins[rows, tokens] += 1


@_op
def get_prompt_logprobs_token_ids_cpu(_token_count, starts, states, computed, token_ids):
    rows, positions = _locate_tokens(states, starts, computed)
    return token_ids[rows, (positions + 1).clamp(max=token_ids.shape[1] - 1)].long()
