"""The torch platform, on which the other tests stand, generates what transformers does."""

import contextlib

import checkpoints
import pytest
import torch
import torch_platform
import transformers
import vllm
from vllm.lora.request import LoRARequest

NEW_TOKENS = 20
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
PROMPTS = [checkpoints.make_prompt(tokens, seed=tokens) for tokens in (3, 70, 97, 150)]


@contextlib.contextmanager
def start(path, **changes):
    llm = vllm.LLM(path, **torch_platform.ENGINE_ARGS | changes)
    try:
        yield llm
    finally:
        torch_platform.shut_down(llm)


def generate(llm, prompts=PROMPTS, **options):
    """The new tokens for each prompt, and how many prompt tokens came from the cache."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False)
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


def test_prompt_logprobs_equal_transformers(tmp_path):
    path = checkpoints.save(tmp_path)
    ids = PROMPTS[1]
    logprobs = checkpoints.load(path)(torch.tensor([ids])).logits[0].log_softmax(-1)
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    with start(path, max_num_batched_tokens=64) as llm:
        [result] = llm.generate([ids], sampling, use_tqdm=False)
    for position, token in enumerate(ids[1:]):
        expected = logprobs[position, token].item()
        ours = result.prompt_logprobs[position + 1][token].logprob
        assert ours == pytest.approx(expected, abs=1e-4)


def test_an_adapter_gives_the_tokens_of_peft(tmp_path):
    base = checkpoints.save(tmp_path / "base")
    adapter = checkpoints.save_adapter(tmp_path / "adapter", base)
    with start(base, enable_lora=True) as llm:
        plain, _ = generate(llm)
        adapted, _ = generate(llm, lora_request=LoRARequest("adapter", 1, adapter))
    assert plain == checkpoints.generate_reference(base, PROMPTS, NEW_TOKENS)
    assert adapted == checkpoints.generate_reference(adapter, PROMPTS, NEW_TOKENS)
    assert adapted != plain


def test_embedded_prompts_give_the_tokens_of_their_ids(tmp_path):
    path = checkpoints.save(tmp_path)
    table = checkpoints.load(path).get_input_embeddings().weight.detach()
    prompts = [PROMPTS[0], *({"prompt_embeds": table[ids]} for ids in PROMPTS[1:])]
    with start(path, enable_prompt_embeds=True, max_num_batched_tokens=64) as llm:
        tokens, _ = generate(llm, prompts)
    assert tokens == checkpoints.generate_reference(path, PROMPTS, NEW_TOKENS)


def test_images_give_the_tokens_of_transformers(tmp_path):
    path = checkpoints.save_image_model(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(path)
    processor = transformers.AutoProcessor.from_pretrained(path)
    ids = [*PROMPTS[0], checkpoints.IMAGE_TOKEN, *PROMPTS[1]]
    prompts, expected = [], []
    for image in map(checkpoints.make_image, (1, 2)):
        prompts.append({"prompt_token_ids": ids, "multi_modal_data": {"image": image}})
        inputs = processor(image, processor.decode(ids), return_tensors="pt")
        expected.append(model.generate(**inputs, **GREEDY)[0, -NEW_TOKENS:].tolist())
    with start(path, skip_tokenizer_init=False) as llm:
        assert generate(llm, prompts)[0] == expected
    assert expected[0] != expected[1]


class Fp8Cache(transformers.DynamicCache):
    KEY_SCALE, VALUE_SCALE = 0.03, 0.05

    def update(self, key, value, *arguments, **options):
        rounded = [
            (states / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for states, scale in ((key, self.KEY_SCALE), (value, self.VALUE_SCALE))
        ]
        return super().update(*rounded, *arguments, **options)


def test_an_fp8_cache_rounds_with_the_scales_of_its_layer(tmp_path):
    # Few values, since one that the two programs round apart can change every later token.
    path = checkpoints.save(tmp_path, "one-kv-head")
    ids = torch.tensor(PROMPTS[:1])
    expected = checkpoints.load(path).generate(ids, cache=Fp8Cache(), **GREEDY)
    with start(path, kv_cache_dtype="fp8") as llm:
        for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
            layer._k_scale.fill_(Fp8Cache.KEY_SCALE)
            layer._v_scale.fill_(Fp8Cache.VALUE_SCALE)
        tokens, _ = generate(llm, PROMPTS[:1])
    assert tokens == expected[:, -NEW_TOKENS:].tolist()
    assert tokens != checkpoints.generate_reference(path, PROMPTS[:1], NEW_TOKENS)
