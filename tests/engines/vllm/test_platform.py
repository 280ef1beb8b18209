"""The torch platform, on which the other tests stand, generates what transformers does."""

import contextlib

import checkpoints
import pytest
import torch_platform

torch_platform.activate()

import vllm  # noqa: E402

NEW_TOKENS = 20
PROMPTS = [checkpoints.make_prompt(tokens, seed=tokens) for tokens in (3, 70, 97, 150)]


@contextlib.contextmanager
def start(path, **changes):
    llm = vllm.LLM(path, **torch_platform.ENGINE_ARGS | changes)
    try:
        yield llm
    finally:
        torch_platform.shut_down(llm)


def generate(llm, **options):
    """The new tokens for each of PROMPTS, and how many prompt tokens came from the cache."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False)
    prompts = [{"prompt_token_ids": ids} for ids in PROMPTS]
    results = llm.generate(prompts, sampling, use_tqdm=False, **options)
    tokens = [list(result.outputs[0].token_ids) for result in results]
    return tokens, sum(result.num_cached_tokens for result in results)


@pytest.mark.parametrize("kind", checkpoints.KINDS)
def test_tokens_equal_transformers_with_chunked_prefill_and_prefix_hits(tmp_path, kind):
    path = checkpoints.save(tmp_path, kind)
    expected = checkpoints.generate_reference(path, PROMPTS, NEW_TOKENS)
    with start(path, max_num_batched_tokens=64) as llm:
        assert generate(llm) == (expected, 0)
        tokens, cached = generate(llm)
    assert tokens == expected
    assert cached > 0
