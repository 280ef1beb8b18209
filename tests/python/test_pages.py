"""Transfers between layouts: random KV in shuffled blocks, and poison everywhere else."""

import pytest
import torch

import kvferry
from support import HEADS, LAYERS, WIDTH, make_namespace, plain_layers, same_bits

TOKENS = 100
BLOCKS = 20
POISON = -7.0

# Orders of allocation: Layer, K or V (2), Block, token (N), Head, and the dense width (D).
ORDERS = ["L2BNHD", "LB2NHD", "L2BHND", "LBHN2D", "BL2NHD", "BHL2ND"]


class Pool:
    def __init__(self, order, block_tokens, device, heads=HEADS, padding=0):
        sizes = dict(zip("L2BNHD", (LAYERS, 2, BLOCKS, block_tokens, heads, WIDTH), strict=True))
        sizes["D"] += padding
        shape = [sizes[axis] for axis in order]
        self.memory = torch.full(shape, POISON, dtype=torch.bfloat16, device=device)
        self.view = self.memory.permute([order.index(axis) for axis in "L2BNHD"])[..., :WIDTH]
        self.layers = [list(layer) for layer in self.view]
        self.table = torch.randperm(BLOCKS)[: -(-TOKENS // block_tokens)]
        tokens = torch.arange(TOKENS)
        self._blocks, self._slots = self.table[tokens // block_tokens], tokens % block_tokens

    def fill(self, kv, tokens=slice(None), layers=slice(None)):
        where = (layers, slice(None), self._blocks[tokens], self._slots[tokens])
        self.view[where] = kv[layers, :, tokens].to(self.memory.device)
        return self

    def assert_holds_only(self, kv, tokens=slice(None), layers=slice(None)):
        found = self.memory.clone()
        self.memory.fill_(POISON)
        assert same_bits(found, self.fill(kv, tokens, layers).memory)


@pytest.fixture
def kv():
    torch.manual_seed(0)
    return torch.randn(LAYERS, 2, TOKENS, HEADS, WIDTH).bfloat16()


@pytest.fixture
def space():
    return make_namespace()


@pytest.fixture
def prompt(space):
    return kvferry.Prompt(space, range(TOKENS))


@pytest.fixture
def stored(client, space, prompt, kv, device):
    pool = Pool(ORDERS[0], 16, device).fill(kv)
    kvferry.Pages(client, space, pool.layers).store(prompt, pool.table).wait()


@pytest.mark.parametrize(("writer", "reader"), list(zip(ORDERS, reversed(ORDERS), strict=True)))
def test_one_layout_reads_what_another_wrote(client, space, prompt, kv, device, writer, reader):
    source = Pool(writer, 16, device).fill(kv)
    assert client.lookup(prompt).status is kvferry.Status.MISS
    kvferry.Pages(client, space, source.layers).store(prompt, source.table).wait()
    in_ram = kvferry.Match(
        tokens=TOKENS,
        stored_tokens=TOKENS,
        ram_tokens=TOKENS,
        ram_prefix_tokens=TOKENS,
        status=kvferry.Status.OK,
    )
    assert client.lookup(prompt) == in_ram

    target = Pool(reader, 7, device, padding=3)
    op = kvferry.Pages(client, space, target.layers).load(prompt, target.table.tolist())
    assert op.wait() is op.poll() is kvferry.Status.OK
    assert op.done_token == TOKENS
    target.assert_holds_only(kv)


@pytest.mark.usefixtures("stored")
def test_a_load_writes_only_its_tokens_and_layers(client, space, prompt, kv, device):
    match = client.lookup(prompt, spare_tokens=11, token_multiple=8)
    assert (match.tokens, match.stored_tokens) == (88, 96)
    target = Pool("L2BHND", 8, device)
    kvferry.Pages(client, space, target.layers).load(
        prompt,
        target.table,
        first_token=37,
        end_token=match.tokens,
        stored_tokens=match.stored_tokens,
        first_layer=1,
        layer_count=1,
    ).wait()
    target.assert_holds_only(kv, slice(37, 88), slice(1, 2))


@pytest.mark.usefixtures("stored")
def test_a_rank_reads_its_own_heads_and_layers(client, space, prompt, kv, device):
    heads = kvferry.rank_heads(HEADS, 2, 1)
    target = Pool("LB2NHD", 16, device, heads=len(heads))
    layers = [kvferry.LayerPages(parts, first_head=heads.start) for parts in target.layers[1:]]
    kvferry.Pages(client, space, layers, first_layer=1).load(prompt, target.table).wait()
    target.assert_holds_only(kv[:, :, :, heads.start : heads.stop], layers=slice(1, None))


def test_a_state_layer_has_a_table_of_its_own(client, device):
    specs = [kvferry.LayerSpec(1, 32), kvferry.LayerSpec(1, 400, attention=kvferry.Attention.STATE)]
    space = make_namespace(layers=specs, opaque_layout="test")
    latent = torch.randn(2, 32, 1, 16, device=device).bfloat16()
    state = torch.randn(3, 1, 1, 100, device=device)
    pages = kvferry.Pages(client, space, [[latent], kvferry.LayerPages([state], table=1)])
    prompt = kvferry.Prompt(space, range(32))
    pages.store(prompt, [0], [2]).wait()
    pages.load(prompt, [1], [0]).wait()
    assert same_bits(latent[1], latent[0])
    assert same_bits(state[0], state[2])
    assert not same_bits(state[1], state[2])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_transfers_follow_the_current_stream(client, space, prompt, kv):
    source, target = Pool(ORDERS[0], 16, "cuda").fill(kv), Pool(ORDERS[0], 16, "cuda")
    content = source.memory.clone()
    source.memory.zero_()
    writer, reader = (kvferry.Pages(client, space, pool.layers) for pool in (source, target))
    client.wait_ready()
    torch.cuda.synchronize()
    delay_cycles = 200_000_000
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(delay_cycles)
        source.memory.copy_(content)
        writer.store(prompt, source.table).wait()
        torch.cuda._sleep(delay_cycles)
        target.memory.fill_(POISON)
        reader.load(prompt, target.table).wait()
    torch.cuda.synchronize()
    target.assert_holds_only(kv)


def test_a_failed_load_raises_or_reports(client, space, prompt):
    op = kvferry.Pages(client, space, plain_layers()).load(prompt, range(8))
    assert op.wait(check=False) is kvferry.Status.MISS
    with pytest.raises(kvferry.Error, match="load failed: the store does not hold") as caught:
        op.wait()
    assert caught.value.status is kvferry.Status.MISS
    assert op.done_token == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda part: part[0], r"layer 0, part 0 must be shaped \(blocks"),
        (lambda part: part[:0], r"must be shaped \(blocks"),
        (lambda part: part.transpose(1, 3), "must be dense"),
        (lambda part: part[:1].expand(8, -1, -1, -1), "layer 0: part 0: .* overlap"),
        (lambda part: part[:4], "parts of layer 0 differ"),
        (lambda part: part[..., :8], "bytes"),
        (lambda part: part.half(), "holds float16, but the namespace's dtype is bfloat16"),
        (lambda part: part.to("meta"), "one device"),
        (lambda part: part.tolist(), "must be a torch tensor"),
    ],
)
def test_a_wrong_layout_names_the_cause(client, space, change, cause):
    layers = plain_layers()
    layers[0][0] = change(layers[0][0])
    with pytest.raises(kvferry.InvalidError, match=cause):
        kvferry.Pages(client, space, layers)


@pytest.mark.parametrize(
    ("tables", "options", "cause"),
    [
        ([], {}, "table"),
        ([[0, 1]], {}, "table"),
        ([[0, 1, 2, 3, 4, 5, 8]], {}, "block"),
        ([[2**32] * 7], {}, "block table"),
        ([range(7)], {"first_token": 64, "end_token": 32}, "range"),
        ([range(7)], {"end_token": TOKENS + 1}, "prompt"),
        ([range(7)], {"timeout_ms": -1}, "timeout_ms"),
    ],
)
def test_a_wrong_transfer_names_the_cause(client, space, prompt, tables, options, cause):
    with pytest.raises(kvferry.InvalidError, match=cause):
        kvferry.Pages(client, space, plain_layers()).store(prompt, *tables, **options)
