"""The C++ ops behind vLLM's Mamba2 layer on the CPU, one token at a time."""

import itertools

import torch
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch


@MambaMixer2.register_oot
class Mixer(MambaMixer2):
    def get_cache_checkpoint_alignment(self):
        # vLLM's CPU scan returns only final states, so a prefill must stop where one is cached.
        return None


def _advance(state, x, dt, a, b, c, d):
    """The next state [..., heads, channels, size] and the output [..., heads, channels].

    x, dt and d broadcast to the output, and a to the state. b and c are [..., groups, size].
    """
    heads_per_group = x.shape[-2] // b.shape[-2]
    b, c = (tensor.repeat_interleave(heads_per_group, -2).unsqueeze(-2) for tensor in (b, c))
    state = state * (dt[..., None] * a).exp() + (dt * x)[..., None] * b
    return state, (state * c).sum(-1) + d * x


def mamba_chunk_scan_fwd_cpu(out, states, x, dt, a, b, c, d, gate, starts):
    assert gate is None
    dt, a, d = dt[..., None], a[:, None, None], d[:, None]
    for request, span in enumerate(itertools.pairwise(starts.tolist())):
        for i in range(*span):
            states[request], out[i] = _advance(states[request], x[i], dt[i], a, b[i], c[i], d)


def selective_state_update_cpu(
    states, x, dt, a, b, c, d, gate, dt_bias, softplus, sources, targets, _null, out, *_drafts
):
    assert gate is None
    assert softplus
    dt = torch.nn.functional.softplus(dt.float() + dt_bias)
    state, out[:] = _advance(states[sources.flatten()], x, dt, a, b, c, d)
    states[(sources if targets is None else targets).flatten()] = state.to(states.dtype)


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, blocks, *_drafts):
    state = states[blocks.flatten()]
    output = causal_conv1d_update_torch(x.unsqueeze(-1), state, weight, bias, activation)
    states[blocks.flatten()] = state
    return output.squeeze(-1)


OPS = [mamba_chunk_scan_fwd_cpu, selective_state_update_cpu, causal_conv1d_update_cpu_vec]
