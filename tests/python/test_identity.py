import numpy
import pytest
import torch

import kvferry
from support import make_namespace, plain_layers, run_python, same_bits


def test_keys_are_equal_across_processes_and_hash_seeds():
    code = """
        import kvferry
        space = kvferry.Namespace(
            fingerprint=bytes(range(32)),
            config={key: len(key) for key in {"hidden_size", "rope_theta", "head_dim", "alibi"}},
            dtype="float16",
            layers=[kvferry.LayerSpec(2, 64)],
        )
        prompt = kvferry.Prompt(space, range(600), tenant="t", salt="s", adapter=b"a")
        prompt.add_extra(10, 4, b"image")
        print(*(prompt.key(end).hex() for end in (0, 256, 512, 600)))
    """
    outputs = {run_python(code, PYTHONHASHSEED=seed).stdout for seed in ("1", "2", "random")}
    assert len(outputs) == 1
    assert len(set(outputs.pop().split())) == 4


def test_every_container_of_ids_gives_the_same_key(device):
    ids = list(range(0, 2 * 131072, 2))
    containers = [
        ids,
        tuple(ids),
        range(0, 2 * 131072, 2),
        numpy.array(ids, dtype=numpy.uint32),
        numpy.array(ids, dtype=">i8"),
        numpy.arange(2 * 131072, dtype=numpy.uint32)[::2],
        torch.arange(2 * 131072, device=device)[::2],
    ]
    space = make_namespace()
    in_pieces = kvferry.Prompt(space, ids[:77])
    in_pieces.append(ids[77:])
    assert len(in_pieces) == len(ids)
    keys = {kvferry.Prompt(space, each).key(len(ids)) for each in containers}
    assert keys == {in_pieces.key(len(ids))}


def test_each_part_of_the_identity_changes_the_key():
    def key(space=None, extra=None, **options):
        prompt = kvferry.Prompt(space or make_namespace(), range(32), **options)
        if extra:
            prompt.add_extra(*extra)
        return prompt.key(32)

    def with_layer(**settings):
        return make_namespace(layers=[kvferry.LayerSpec(4, 64, **settings)])

    keys = [
        key(),
        key(salt="a"),
        key(tenant="a"),
        key(adapter=b"a\0a"),
        key(adapter=b"a\0b"),
        key(extra=(3, 2, b"a\0a")),
        key(extra=(3, 2, b"a\0b")),
        key(extra=(2, 3, b"a\0b")),
        key(make_namespace(fingerprint=bytes([1]) * 32)),
        key(make_namespace(dtype=torch.float16)),
        key(make_namespace(dtype=torch.float8_e4m3fn)),
        key(make_namespace(config={"model_type": "test", "rope_theta": 5})),
        key(make_namespace(chunk_tokens=64)),
        key(with_layer()),
        key(with_layer(key_scale=2)),
        key(with_layer(value_scale=2)),
        key(with_layer(attention=kvferry.Attention.SLIDING, window_tokens=8)),
    ]
    assert len(set(keys)) == len(keys)
    assert key(make_namespace(name="another", dtype="bfloat16")) == keys[0]


@pytest.mark.parametrize(
    "tokens",
    [
        [-1],
        [2**32],
        [1.5],
        "text",
        numpy.array([-1]),
        numpy.array([2**32]),
        torch.ones(3),
        torch.ones((1, 3), dtype=torch.long),
    ],
    ids=repr,
)
def test_wrong_ids_are_refused_and_nothing_is_appended(tokens):
    prompt = kvferry.Prompt(make_namespace(), [7])
    with pytest.raises(kvferry.InvalidError, match="tokens must be a flat run of integers"):
        prompt.append(tokens)
    assert len(prompt) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fingerprint": b"short"}, "fingerprint must be 32 bytes"),
        ({"fingerprint": "llama"}, "fingerprint must be bytes"),
        ({"dtype": torch.int64}, "int64"),
        ({"config": "{"}, "JSON"),
        ({"config": {"key": object()}}, "JSON"),
        ({"chunk_tokens": 257}, "chunk_tokens"),
        ({"chunk_tokens": 2**32 + 16}, "chunk_tokens"),
        ({"layers": []}, "layer"),
    ],
)
def test_a_wrong_namespace_names_the_cause(changes, cause):
    with pytest.raises(kvferry.InvalidError, match=cause):
        make_namespace(**changes)


def test_foreign_keys_are_loaded_from_mid_sequence(client):
    space = make_namespace()
    keys = [bytes([number]) * 32 for number in range(4)]
    source, target = plain_layers(4, 32), plain_layers(4, 32)
    whole, middle = kvferry.Prompt(space), kvferry.Prompt(space)
    whole.append_keys(b"".join(keys[:3]))
    middle.append_keys(b"".join(keys[1:]))
    kvferry.Pages(client, space, source).store(whole, [0, 1, 2]).wait()

    assert client.lookup(middle).tokens == 64
    kvferry.Pages(client, space, target).load(middle, [3, 0], end_token=64).wait()
    for stored, loaded in zip(source, target, strict=True):
        assert same_bits(torch.stack(stored)[:, [1, 2]], torch.stack(loaded)[:, [3, 0]])
    with pytest.raises(kvferry.InvalidError, match="32 bytes each"):
        whole.append_keys(b"short")


def test_a_salt_is_never_cut_short():
    with pytest.raises(kvferry.InvalidError, match="salt must not contain a NUL"):
        kvferry.Prompt(make_namespace(), salt="team\0a")


def test_a_fingerprint_follows_the_content_and_not_the_path(tmp_path):
    for name, content in [("a", b"one"), ("b", b"one"), ("c", b"two")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(content)
    a, b, c = (kvferry.fingerprint(tmp_path / name) for name in "abc")
    assert a == b != c
    with pytest.raises(kvferry.Error, match="absent"):
        kvferry.fingerprint(tmp_path / "absent")


def test_ranks_beyond_the_heads_hold_replicas():
    assert [list(kvferry.rank_heads(2, 4, rank)) for rank in range(4)] == [[0], [0], [1], [1]]
    with pytest.raises(kvferry.InvalidError, match="rank"):
        kvferry.rank_heads(8, 2, 2)
