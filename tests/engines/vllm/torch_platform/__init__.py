"""A vLLM platform for tests: the CUDA wheel runs on the CPU, with its kernels in plain torch.

Only arithmetic and input preparation are replaced. The scheduler, the executors, the KV cache's
allocation and the calls to a KV connector are vLLM's own, with its standalone CPU model runner.

    torch_platform.activate()  # before vllm is imported
    llm = vllm.LLM(checkpoints.save(folder, "llama"), **torch_platform.ENGINE_ARGS | changes)
    ...
    torch_platform.shut_down(llm)

The engine runs in the calling process, one at a time. VLLM_ENABLE_V1_MULTIPROCESSING=1 gives the
engine core a process of its own, and distributed_executor_backend="mp" gives each worker one.
Imports take most of a process's start, and much longer without bytecode. For an environment that
must stay unchanged, set PYTHONPYCACHEPREFIX to a folder and unset PYTHONDONTWRITEBYTECODE.

The attention backends are TORCH_PAGED and TORCH_PAGED_MLA. They take any block size and any
VLLM_KV_CACHE_LAYOUT, in float32 or bfloat16, and read no slot that a request does not attend to.

    async scheduling    async_scheduling=True
    several workers     tensor_parallel_size=2 (also above the KV heads), pipeline_parallel_size=2
    several engines     data_parallel_size=2, in AsyncLLM with VLLM_ENABLE_V1_MULTIPROCESSING=1
    sliding windows     checkpoints "sliding" (every layer) and "hybrid" (every other layer)
    MLA                 checkpoint "mla"
    Mamba2 hybrid       checkpoint "mamba"; vLLM raises the block size until a state fits a page
    LoRA                enable_lora=True, with checkpoints.save_adapter
    fp8 cache           kv_cache_dtype="fp8", not with MLA
    prompt embeddings   enable_prompt_embeds=True, not with Mamba or images
    images              skip_tokenizer_init=False, with checkpoints.save_image_model

Speculative decoding, context parallelism, logit bias and min_tokens do not run. Compare
tokens in float32: the tiny checkpoints turn bfloat16's rounding into other tokens.
"""

import os
import sys
from pathlib import Path

ENGINE_ARGS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 1024,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 1024,
    # A stated size spares the profiling run.
    "kv_cache_memory_bytes": 64 << 20,
    "async_scheduling": False,
}

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Set to anything, it lets data-parallel ranks share a NUMA node.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
_DEFAULTS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}


def activate():
    """Make vLLM choose this platform, in this process and in its children."""
    os.environ.update(_ENVIRONMENT)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)

    package = Path(__file__).resolve().parent
    folders = [str(package.parent), str(package / "entry_point")]
    sys.path.extend(folder for folder in folders if folder not in sys.path)
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*inherited, *folders]))


def shut_down(llm):
    """Stop an engine, with its connector and its processes, so that another can start."""
    llm.llm_engine.engine_core.shutdown()


def platform_class():
    """The entry point that vLLM calls."""
    return "torch_platform.platform.TorchPlatform"
