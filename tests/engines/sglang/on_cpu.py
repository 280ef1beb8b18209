"""Lets SGLang's CUDA wheel run on a CPU. Import it before sglang.

It supplies what the wheel leaves to CUDA: events, pinning, a short convolution, and the copies
between the device pool and the host pool. It also mends how the plain attention backend reads a
window's pool. The scheduler, radix tree, controller, pools and models are SGLang's own.
"""

import os
import sys
import types

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    SGLANG_NCCL_SO_PATH=os.devnull,  # without NCCL, ranks use gloo
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",  # OpenMP's threads do not survive a fork
    PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",  # SGLang looks for ninja
)
os.environ.pop("KVFERRY_SOCKET", None)

import torch


class AbsentKernels(types.ModuleType):
    """Names that SGLang imports at once, and calls only on processors with AMX."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*arguments, **keywords):
            raise NotImplementedError(f"sgl_kernel.{name} is not installed")

        return absent


class FinishedEvent:
    """Every copy here is over when it returns."""

    def __init__(self, enable_timing=False):
        if enable_timing:
            raise NotImplementedError

    def query(self):
        return True

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass


def unpinned(make):
    return lambda *arguments, pin_memory=False, **keywords: make(*arguments, **keywords)


def ignore_pinning():
    """Not for a process that runs transformers, whose loader needs torch's own functions."""
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def transfer_kv_all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layer_count = len(src_ptrs) // len(dst_ptrs)
    for number, source in enumerate(src_ptrs):
        host, layer = dst_ptrs[number // layer_count], number % layer_count
        host[dst_indices // page_size, layer, dst_indices % page_size] = source[src_indices]


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size
):
    for host, target in zip(src_ptrs, dst_ptrs, strict=True):
        target[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


def causal_conv1d_fn(
    x, weight, bias, *, query_start_loc, cache_indices, has_initial_state, conv_states, activation
):
    """`x` is (channels, tokens of all requests), and a state is a request's last inputs."""
    assert activation is None
    outputs = []
    for number, tokens in enumerate(x.tensor_split(query_start_loc[1:-1].long(), dim=1)):
        state = conv_states[cache_indices[number]]
        inputs = torch.cat([state * has_initial_state[number], tokens], dim=1)
        outputs.append(torch.conv1d(inputs, weight[:, None], bias, groups=len(weight)))
        state.copy_(inputs[:, -state.shape[1] :])
    return torch.cat(outputs, dim=1)


def causal_conv1d_update(x, states, weight, bias, *, activation, conv_state_indices):
    return causal_conv1d_fn(
        x.T,
        weight,
        bias,
        query_start_loc=torch.arange(len(x) + 1),
        cache_indices=conv_state_indices,
        has_initial_state=[True] * len(x),
        conv_states=states,
        activation=activation,
    ).T


def reading_window_slots(attend):
    """SGLang 1.0.1 writes a window's KV to that pool's slots, but reads the full pool's numbers."""

    def attend_there(self, query, output, keys, values, slots, *others, **keywords):
        if self.use_sliding_window_kv_pool and keywords["sliding_window_size"] is not None:
            window_slots = self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.long().ravel())
            slots = window_slots.view(slots.shape)
        return attend(self, query, output, keys, values, slots, *others, **keywords)

    return attend_there


for name in ("sgl_kernel", "sgl_kernel.mamba"):
    sys.modules[name] = AbsentKernels(name)
for name in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
    setattr(torch.ops.sgl_kernel, name, getattr(sys.modules["sgl_kernel"], name))
torch.cpu.Event = FinishedEvent

from sglang.srt.layers.attention.torch_native_backend import (  # noqa: E402
    IdSpaceKind,
    TorchNativeAttnBackend,
)
from sglang.srt.mem_cache.pool_host import base, common, mamba, mha, mla  # noqa: E402
from sglang.srt.models import lfm2  # noqa: E402

lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = causal_conv1d_fn, causal_conv1d_update

for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
    setattr(
        TorchNativeAttnBackend, name, reading_window_slots(getattr(TorchNativeAttnBackend, name))
    )

base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # or the tiny pools would need 10 GiB to be free
common._cuda_host_register = lambda *arguments: None
for module in (mamba, mha, mla):
    module.transfer_kv_direct = transfer_kv_direct
    module.transfer_kv_all_layer_direct_lf_pf = transfer_kv_all_layer_direct_lf_pf
    module.transfer_kv_per_layer_direct_pf_lf = transfer_kv_per_layer_direct_pf_lf
