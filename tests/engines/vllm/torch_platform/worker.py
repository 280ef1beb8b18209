"""vLLM's CPU worker, given the ops that the CUDA wheel was built without."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from . import mamba, runner_ops
from .prompt_embeds import PromptEmbedsState

for op in runner_ops.OPS + mamba.OPS:
    setattr(torch.ops._C, op.__name__, op)


class TorchWorker(CPUWorker):
    def load_model(self, **options):
        super().load_model(**options)
        if self.model_config.enable_prompt_embeds:
            self.model_runner.model_state = PromptEmbedsState(self.model_runner)
            self.model_runner.uses_inputs_embeds = True
