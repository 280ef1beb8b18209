"""Tells vLLM which runner, worker and attention backends to use."""

import functools
import gc

from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

PAGED = AttentionBackendEnum.register("TORCH_PAGED", "torch_platform.attention.PagedBackend")
LATENT = AttentionBackendEnum.register("TORCH_PAGED_MLA", "torch_platform.mla.LatentBackend")


@functools.cache
def _allow_prompt_embeds(config_class):
    """Take them off vLLM's list of what the runner lacks, since our worker adds them."""
    name = "_get_standalone_cpu_model_runner_unsupported_features"
    lacking = getattr(config_class, name)
    setattr(config_class, name, lambda self: sorted(set(lacking(self)) - {"prompt embeddings"}))


class TorchPlatform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        """There is no library to load: the worker brings the ops."""

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        # vLLM inspects a new architecture in a fresh interpreter only to avoid starting CUDA.
        registry._run_in_subprocess = lambda function: function()
        # Full collections would take most of a tiny engine's start. Its shutdown unfreezes.
        gc.freeze()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # CpuPlatform's version demands Triton, and turns off features that its kernels lack.
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "torch_platform.worker.TorchWorker"
        vllm_config.kernel_config.enable_jit_warmup = False
        # Each layer then runs its forward_native.
        vllm_config.compilation_config.custom_ops = ["none"]
        _allow_prompt_embeds(type(vllm_config))

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return (LATENT if attn_selector_config.use_mla else PAGED).get_path()
