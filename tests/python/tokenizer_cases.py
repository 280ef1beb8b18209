"""Small tokenizers in the configuration of each family, awkward texts, and the probe."""

import functools
import json
import random
import subprocess

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

import kvferry

PROSE = [
    "The ferry leaves at 7:45, and it's never late; we'll see. THEY'RE here, I'd say.",
    "def area(r):\n\tif r <= 0.5:\n\t\treturn {'a': [1, 22, 333]}  # small\r\n    x->y /= 10000;\n",
    "Größere Fähren überqueren die Straße. Où êtes-vous allé? ¿Cuándo? Tiếng Việt đẹp",
    "Паром отходит утром. πλοίο φεύγει. העברית מימין العَبّارة تغادر ١٢٣",
    "渡船早上出发，一共１２３人。フェリーが出ます。",  # noqa: RUF001
    "배가 아침에 떠납니다 नौका सुबह जाती है เรือออกตอนเช้า",
    "👍🏽 👩‍👩‍👧 🇳🇴 ❤️ 🎉🎉 <b>bold</b> </i> https://example.org/a/b?c=1",
]
ODDITIES = [
    *" \t\n\r\v\f\0\x1c\x1f\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u202f\u3000\ufeff",
    *["  ", "    ", "\n\n", " \n ", "\r\n", "▁", "▁▁", "Ġ", "_", "<0x41>", "\ufffd", "\U0010ffff"],
    *["'s", "'S", "'\u017f", "'LL", "'", "1", "2024", "½", "²", "Ⅷ", "ⓐ", "ǅ", "ʰ", "aB", "ABc"],
    # What NFC composes, reorders, takes apart and leaves alone.
    *["e\u0301", "\u0323", "\u0307", "\u0344", "\u212b", "\u0958", "\uf900", "\u0b47\u0b3e"],
    *["\u1100\u1161", "\u11a8", "가\u11a7", "\u1df6\u0334", "\U00011935\U00011930"],
    # From Unicode 15, 16 and 17.
    *"\U0001fa77\U00031350\U00011f50\u0cf3\U00010d4a\U0001fae9\ua7cb\U00011de0\U00010940",
]
ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True),
    AddedToken("<s>>", special=True),
    AddedToken("<both>", special=True, lstrip=True, rstrip=True),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("cafe\u0301 noir", normalized=True),
    AddedToken("<think>", normalized=False),
    AddedToken("\n\n\n", normalized=False),
    AddedToken("<渡>", special=True),
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = CONTRACTIONS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN = CONTRACTIONS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ\u30a0-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|" + SPACES,
]


def splits(*patterns):
    steps = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def train(pre_tokenizer, normalizer, decoder, first_tokens, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=1100, max_token_length=12, show_progress=False)
    tokenizer.train_from_iterator([*PROSE * 4, *texts(0, 60, plain=True)], trainer)
    description = json.loads(tokenizer.to_str())
    model = description["model"]
    if options.get("ignore_merges"):  # so that some words are tokens that merging does not reach
        del model["merges"][::5]
    spellings = dict.fromkeys([*first_tokens, *model["vocab"]])
    model["vocab"] = {spelling: index for index, spelling in enumerate(spellings)}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.decoder = decoder
    tokenizer.add_tokens(ADDED)
    return tokenizer


def with_template(tokenizer, single):
    specials = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    template = processors.TemplateProcessing(single=single, special_tokens=specials)
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        template = processors.Sequence([processors.ByteLevel(), template])
    tokenizer.post_processor = template
    return tokenizer


def byte_level(pre_tokenizer, normalizer=None, **options):
    alphabet = sorted(pre.ByteLevel.alphabet())
    return train(pre_tokenizer, normalizer, decoders.ByteLevel(), alphabet, **options)


def byte_fallback(pre_tokenizer, normalizer=None, strip=1, byte_count=256):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * strip)
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(byte_count))]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return with_template(train(pre_tokenizer, normalizer, decoder, first, **options), "<s> $A")


def without_bytes(scheme, **options):
    decoder = decoders.Metaspace(prepend_scheme=scheme)
    return train(pre.Metaspace(prepend_scheme=scheme), None, decoder, ["<unk>"], **options)


MARK_SPACES = norm.Replace(" ", "▁")
FAMILIES = {
    "gpt2": lambda: byte_level(pre.ByteLevel(add_prefix_space=False)),
    "prefix_space": lambda: byte_level(pre.ByteLevel(add_prefix_space=True)),
    "unsplit": lambda: byte_level(splits()),
    "smollm2": lambda: byte_level(pre.Sequence([pre.Digits(True), pre.ByteLevel(False)])),
    "digit_runs": lambda: byte_level(pre.Sequence([pre.Digits(False), pre.ByteLevel(False)])),
    "llama3": lambda: with_template(byte_level(splits(LLAMA3), ignore_merges=True), "<s> $A"),
    "qwen": lambda: byte_level(splits(QWEN), norm.NFC()),
    "tekken": lambda: with_template(byte_level(splits(TEKKEN), ignore_merges=True), "<s> $A </s>"),
    "deepseek": lambda: byte_level(splits(*DEEPSEEK), norm.Sequence([])),
    "llama2": lambda: byte_fallback(None, norm.Sequence([norm.Prepend("▁"), MARK_SPACES])),
    "mistral": lambda: byte_fallback(pre.Metaspace(prepend_scheme="first", split=False)),
    "always": lambda: byte_fallback(pre.Metaspace(prepend_scheme="always", split=True)),
    "never": lambda: byte_fallback(pre.Metaspace(prepend_scheme="never", split=False), strip=0),
    "gemma": lambda: byte_fallback(pre.Split(" ", "merged_with_previous"), MARK_SPACES, strip=0),
    "some_bytes": lambda: byte_fallback(pre.Metaspace(split=False), byte_count=0xE8),
    "unk": lambda: without_bytes("always", unk_token="<unk>"),
    "fused_unk": lambda: without_bytes("first", unk_token="<unk>", fuse_unk=True),
    "no_unk": lambda: without_bytes("never"),
}


@functools.cache
def family_json(name):
    return FAMILIES[name]().to_str()


def texts(seed, count, plain=False):
    """Scraps of prose among oddities and, unless `plain`, added tokens and any character."""
    rng = random.Random(seed)

    def scrap():
        line = rng.choice(PROSE)
        start = rng.randrange(len(line))
        return line[start : start + rng.randint(1, 24)]

    def any_character():
        return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))

    makers = [scrap, scrap, lambda: " ", lambda: rng.choice(ODDITIES) * rng.choice([1, 1, 1, 3])]
    if not plain:
        makers += [makers[-1], any_character, lambda: rng.choice(ADDED).content]
    return ["".join(rng.choice(makers)() for _ in range(rng.randrange(12))) for _ in range(count)]


def run_probe(folder, requests=()):
    command = [kvferry.command_path().with_name("probe_tokenizer"), folder]
    lines = "".join(f"{request}\n" for request in requests)
    return subprocess.run(command, input=lines, capture_output=True, text=True, timeout=120)


def ask(folder, requests):
    """The items of each answer."""
    result = run_probe(folder, requests)
    assert result.returncode == 0, result.stderr
    return [line.split(",")[:-1] for line in result.stdout.splitlines()]


def encode(folder, samples, add_special=True):
    answers = ask(folder, [f"encode {add_special:d} {text.encode().hex()}" for text in samples])
    return [[int(item) for item in answer] for answer in answers]


def decode(folder, sequences, keeps_special=True, continues_text=False):
    """Decodes each push by itself, which fails if one ends within a character."""
    flags = f"{keeps_special:d} {continues_text:d}"
    answers = ask(folder, [f"decode {flags} {' '.join(map(str, ids))}" for ids in sequences])
    return ["".join(bytes.fromhex(item).decode() for item in answer) for answer in answers]
