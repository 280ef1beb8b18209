"""The engine's tokenizer against the tokenizers and transformers packages."""

import json
import random
import re

import pytest
import transformers
from tokenizers import Regex, Tokenizer
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from models import hub_file
from tokenizer_cases import (
    FAMILIES,
    PROSE,
    ask,
    decode,
    encode,
    family_json,
    run_probe,
    splits,
    texts,
)

SAMPLES = [*PROSE, *texts(1, 250)]


def family(name):
    return Tokenizer.from_str(family_json(name))


def saved(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def assert_same_ids(folder, reference, samples=SAMPLES, add_special=True):
    sequences = encode(folder, samples, add_special)
    for text, ids in zip(samples, sequences, strict=True):
        assert ids == reference.encode(text, add_special_tokens=add_special).ids, ascii(text)
    return sequences


def assert_same_text(folder, reference, sequences):
    for keeps_special in (True, False):
        for ids, text in zip(sequences, decode(folder, sequences, keeps_special), strict=True):
            assert text == reference.decode(ids, skip_special_tokens=not keeps_special), ids


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_encodes_and_decodes_as_the_package(name, tmp_path):
    reference = saved(family(name), tmp_path)
    assert_same_text(tmp_path, reference, assert_same_ids(tmp_path, reference))
    assert_same_ids(tmp_path, reference, SAMPLES[:30], add_special=False)


@pytest.mark.parametrize(
    "model",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "FacebookAI/roberta-base"],
)
def test_published_tokenizers(model):
    path = hub_file(model, "tokenizer.json")
    reference, folder = Tokenizer.from_file(str(path)), path.parent
    samples = [*SAMPLES, "<|im_start|>user\n\n1. a  <mask> b<|im_end|><|endoftext|>"]
    sequences = assert_same_ids(folder, reference, samples)
    assert decode(folder, sequences) == reference.decode_batch(sequences, False)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behaviours(behavior, invert, tmp_path):
    reference = family("unsplit")
    for pattern in (" ", Regex(r"[\se]"), Regex(r"\p{L}*")):
        # The space that ByteLevel puts before each piece shows every cut in the ids.
        steps = [pre.Split(pattern, behavior, invert), pre.ByteLevel(True, use_regex=False)]
        reference.pre_tokenizer = pre.Sequence(steps)
        assert_same_ids(tmp_path, saved(reference, tmp_path), SAMPLES[:40])


@pytest.mark.parametrize(
    "pattern",
    [
        r"\s+$|^.",
        r"\S\s",
        r"\d{2,3}?|[\v\x1c\u00a0\x{3000}]" + "|\0",
        r"[]\-{]|a{|(?<=e)\P{Ll}|(?>\p{So}+)",
        r"\p{Lu}|\p{Mc}|\p{Cn}",
        r"\p{Lo}|\p{N}",
    ],
)
def test_patterns_match_as_in_oniguruma(pattern, tmp_path):
    reference = family("unsplit")
    reference.normalizer = norm.Replace(Regex(pattern), "#")
    assert_same_ids(tmp_path, saved(reference, tmp_path))


@pytest.mark.parametrize("name", ["unsplit", "llama3", "qwen", "tekken", "deepseek", "llama2"])
def test_long_runs(name, tmp_path):
    runs = [unit * 4000 for unit in ("e", " ", "A", " \n", "\u0307\u0323", "<both> ")]
    assert_same_ids(tmp_path, saved(family(name), tmp_path), runs)


def test_a_group_may_repeat_past_the_stack_of_the_compiled_pattern(tmp_path):
    reference = family("unsplit")
    reference.pre_tokenizer = splits(r"(?:a|bc?)+d?")
    assert_same_ids(tmp_path, saved(reference, tmp_path), ["ab" * 20_000])


def test_any_byte_level_tokens_decode_as_in_the_package(tmp_path):
    reference = saved(family("gpt2"), tmp_path)
    rng = random.Random(2)
    limits = [256, 256, 256, reference.get_vocab_size() + 50]
    sequences = [[rng.randrange(rng.choice(limits)) for _ in range(30)] for _ in range(500)]
    assert_same_text(tmp_path, reference, sequences)


def test_each_stray_fallback_byte_is_replaced_and_its_neighbours_are_kept(tmp_path):
    reference = saved(family("llama2"), tmp_path)
    rng = random.Random(3)
    edges = bytes.fromhex("417f808f909fa0bfc0c2dfe0e1edeff0f4f5ff")
    runs = [bytes(rng.choices(edges, k=8)) for _ in range(1000)]
    sequences = [[reference.token_to_id(f"<0x{byte:02X}>") for byte in run] for run in runs]
    escaped = [run.decode(errors="surrogateescape") for run in runs]
    expected = [re.sub("[\udc80-\udcff]", "\ufffd", text) for text in escaped]
    assert decode(tmp_path, sequences) == expected


@pytest.mark.parametrize("name", ["llama2", "unk"])
def test_tokens_after_a_prompt_keep_their_space(name, tmp_path):
    ids = saved(family(name), tmp_path).encode("ferry", add_special_tokens=False).ids
    assert decode(tmp_path, [ids]) == ["ferry"]
    assert decode(tmp_path, [ids], continues_text=True) == [" ferry"]


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_size_spellings_and_bytes(name, tmp_path):
    reference = saved(family(name), tmp_path)
    ids = {spelling: n for spelling, n in reference.get_vocab().items() if "\0" not in spelling}
    size = reference.get_vocab_size()
    found = ask(tmp_path, [f"find {spelling.encode().hex()}" for spelling in [*ids, "<absent>"]])
    assert found == [*([str(token)] for token in ids.values()), []]
    text = " é\U000e0041 ferry<think>"
    tokens = [*reference.encode(text, add_special_tokens=False).ids, size]
    sizes, pieces = ask(tmp_path, ["size", f"bytes {' '.join(map(str, tokens))}"])
    assert sizes == [str(size)]
    assert bytes.fromhex("".join(pieces)) == text.encode()


def test_text_that_is_not_utf8_is_refused(tmp_path):
    saved(family("llama3"), tmp_path)
    endings = ["ff", "80", "c3", "e282", "c080", "eda080", "f4908080"]
    answers = ask(tmp_path, [f"encode 1 61c3a9{ending}" for ending in endings])
    assert answers == [["error the text is not UTF-8 at byte 3"]] * len(endings)


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
LISTED = {
    "2001": {"content": "ferry", "special": False, "rstrip": True},
    "2000": {"content": "7:45", "special": True, "lstrip": True},
    "1": {"content": "<s>", "special": True, "rstrip": True, "normalized": False},
}
NAMED = {
    "additional_special_tokens": ["überqueren", "<think>"],
    "image_token": "example",
    "pad_token": {"__type": "AddedToken", "content": "never", "lstrip": True},
    "eos_token": "return",
}


@pytest.mark.parametrize(
    ("name", "model_type", "settings", "token_map"),
    [
        ("llama2", "llama", {**LLAMA, "legacy": True}, None),
        ("llama2", "llama", {**LLAMA, "legacy": False, "add_bos_token": False}, None),
        ("llama2", "llama", {**LLAMA, "add_prefix_space": False, "add_eos_token": True}, None),
        ("llama2", "mistral", {**LLAMA, "legacy": False}, None),
        ("mistral", "mistral", {**LLAMA, "legacy": True, "added_tokens_decoder": LISTED}, None),
        ("deepseek", "llama", {**LLAMA, "legacy": True, "unk_token": None}, None),
        ("llama3", "llama", NAMED, {"eos_token": "late", "mask_token": {"content": "small"}}),
        ("llama3", "llama", {"added_tokens_decoder": LISTED, **NAMED}, {"eos_token": "late"}),
        ("qwen", "qwen3", {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": True}, None),
    ],
)
def test_settings_apply_as_in_transformers(name, model_type, settings, token_map, tmp_path):
    saved(family(name), tmp_path)
    files = {
        "config.json": {"model_type": model_type},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **settings},
        "special_tokens_map.json": token_map,
    }
    for file, content in files.items():
        if content:
            (tmp_path / file).write_text(json.dumps(content))
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    sequences = encode(tmp_path, SAMPLES)
    assert sequences == [reference.encode(text) for text in SAMPLES]
    expected = [reference.decode(ids, skip_special_tokens=True) for ids in sequences]
    assert decode(tmp_path, sequences, keeps_special=False) == expected


def test_merges_may_be_strings_and_characters_escaped(tmp_path):
    description = json.loads(family_json("gpt2"))
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert_same_ids(tmp_path, family("gpt2"))


def split_on(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("path", "value", "status", "cause"),
    [
        ("model.type", "Unigram", "unsupported", "model Unigram"),
        ("model", {"vocab": [["a", 0.0]]}, "unsupported", "model Unigram"),
        ("model.dropout", 0.1, "unsupported", "dropout"),
        ("model.end_of_word_suffix", "</w>", "unsupported", "end_of_word_suffix"),
        ("normalizer", {"type": "NFKC"}, "unsupported", "normalizer NFKC"),
        ("pre_tokenizer", {"type": "Whitespace"}, "unsupported", "pre-tokenizer Whitespace"),
        ("pre_tokenizer", split_on(r"\w+"), "unsupported", r"\w in"),
        ("pre_tokenizer", split_on(r"\p{Han}"), "unsupported", r"\p{Han} in"),
        ("pre_tokenizer", split_on(r"\d{1,3}+"), "unsupported", "{1,3}+ in"),
        ("pre_tokenizer", split_on("[a-z&&b]"), "unsupported", "&& in"),
        ("pre_tokenizer", split_on("(?m:.)"), "unsupported", "(?m in"),
        ("post_processor", {"type": "BertProcessing"}, "unsupported", "BertProcessing"),
        ("decoder", {"type": "WordPiece"}, "unsupported", "decoder WordPiece"),
        ("decoder", None, "unsupported", "without a decoder"),
        ("decoder.decoders.0", {"type": "Fuse"}, "unsupported", "ByteFallback is not supported at"),
        ("decoder.decoders.3.stop", 1, "unsupported", "Strip"),
        ("pre_tokenizer", split_on("(a"), "corrupt", "missing closing parenthesis"),
        ("model", 7, "corrupt", '"model" must be an object'),
        ("model.vocab", {}, "corrupt", '"vocab"'),
        ("model.vocab.<s>", 0, "corrupt", "two tokens have the id 0"),
        ("model.vocab.<s>", 2**40, "corrupt", 'the id of "<s>"'),
        ("model.merges.2", ["a", "<gone>"], "corrupt", 'merge 3: "<gone>" is not in'),
        ("model.vocab.<s>", 1.5, "corrupt", 'the id of "<s>"'),
        ("model.merges", 7, "corrupt", '"merges" must be a list'),
        ("model.merges.2", "a", "corrupt", "merge 3: it is not a pair"),
        ("model.unk_token", "<gone>", "corrupt", "unk_token"),
        ("added_tokens.0.lstrip", "yes", "corrupt", "lstrip must be true or false"),
        ("post_processor.special_tokens.<s>.ids", [10**6], "corrupt", "an id that"),
    ],
)
def test_a_file_is_refused_with_its_cause(path, value, status, cause, tmp_path):
    parent = description = json.loads(family_json("llama2"))
    *outer, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in outer:
        parent = parent[key]
    parent[last] = value
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    result = run_probe(tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith(f"{status}: {tmp_path}/tokenizer.json: ")
    assert cause in result.stderr


def test_missing_and_damaged_files_are_named(tmp_path):
    assert f"cannot open {tmp_path}/tokenizer.json" in run_probe(tmp_path).stderr
    (tmp_path / "tokenizer.json").write_text(family_json("gpt2")[:5000])
    assert "tokenizer.json is not JSON" in run_probe(tmp_path).stderr
    (tmp_path / "tokenizer.json").write_text("[]")
    assert "not a JSON object" in run_probe(tmp_path).stderr
    saved(family("gpt2"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{")
    assert "tokenizer_config.json is not JSON" in run_probe(tmp_path).stderr
    (tmp_path / "tokenizer_config.json").write_text('{"split_special_tokens": true}')
    assert "tokenizer_config.json: split_special_tokens" in run_probe(tmp_path).stderr
