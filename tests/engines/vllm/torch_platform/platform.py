"""Tells vLLM which runner, attention backends and kernels to use."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from . import runner_ops

PAGED = AttentionBackendEnum.register("TORCH_PAGED", "torch_platform.attention.PagedBackend")


class TorchPlatform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        for op in runner_ops.OPS:
            setattr(torch.ops._C, op.__name__, op)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # CpuPlatform's version demands Triton, and turns off features that its kernels lack.
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.kernel_config.enable_jit_warmup = False
        # Each layer then runs its forward_native.
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return PAGED.get_path()
