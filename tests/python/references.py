"""A bare engine, and what transformers computes, to hold its answers against."""

import torch
import transformers

from serving import Server, ids_of, logprobs_of

TOLERANCE = 1e-3


def load(folder, dtype, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)


def reference(model, prompt, answer):
    """The log-probabilities of every token, at each place in the answer."""
    ids = torch.tensor([prompt + answer[:-1]], device=model.device)
    with torch.no_grad():
        logits = model(ids, logits_to_keep=len(answer)).logits[0]
    return logits.float().log_softmax(-1).cpu()


def chosen(logprobs, answer):
    return logprobs[range(len(answer)), answer]


def serve(folder, device, *flags):
    return Server(folder, "--device", device.type, "--no-tokenizer", "--no-store", *flags)


def check_rounding(folder, dtype, device, prompt, answer):
    """The answer errs at most twice as much as transformers does in that dtype."""
    ids = ids_of(answer)
    exact = chosen(reference(load(folder, torch.float32), prompt, ids), ids)
    theirs = chosen(reference(load(folder, dtype, device), prompt, ids), ids)
    assert 0 < (torch.tensor(logprobs_of(answer)) - exact).norm() <= 2 * (theirs - exact).norm()
