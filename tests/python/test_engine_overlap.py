"""The engine computing beside its loads: the answers are those of a cold engine."""

import contextlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import (
    Server,
    assert_same,
    failures,
    make_prompt,
    running_store,
    save_model,
    settle,
    sources,
)
from support import eventually

LAYERS = 8
SHAPE = {"num_hidden_layers": LAYERS, "num_key_value_heads": 4, "head_dim": 128}
TOKEN_BYTES = 32 << 10
CACHED = 1024
POOL = CACHED + 64
PREFIX, OTHER = make_prompt(CACHED), make_prompt(POOL - 1, seed=9)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It has much KV for its size, so that loads take a while."""
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, **SHAPE)
    return folder


def serve(checkpoint, device, store, *flags):
    flags = ["--device", device, "--no-tokenizer", "--share-gpus", *flags]
    return Server(checkpoint, "--kv-blocks", POOL // 16, "--store", store.socket, *flags)


def empty_the_device(server):
    settle(server)
    server.complete(OTHER, max_tokens=1)
    settle(server)


def overlapping_steps(server):
    return server.metric("engine_overlapping_steps_total")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("new_tokens", [1, 40])
def test_a_step_that_awaits_its_layers_answers_alike(new_tokens, ranks, checkpoint, folder, device):
    prompt = PREFIX + OTHER[:new_tokens]
    with running_store(folder) as store, serve(checkpoint, device, store, "--tp", ranks) as server:
        cold = server.complete(prompt, cache_salt="cold")
        server.complete(PREFIX, max_tokens=1)

        def overlaps():
            empty_the_device(server)
            before = overlapping_steps(server)
            answer = server.complete(prompt)
            assert sources(answer)[1] >= CACHED
            assert_same(answer, cold, device)
            return overlapping_steps(server) > before

        eventually(overlaps)


def test_coded_layers_give_the_answer_of_resident_ones(checkpoint, folder, device):
    prompt = PREFIX + OTHER[:1]
    with (
        running_store(folder, flags=["--compression", "on"]) as store,
        serve(checkpoint, device, store, "--dtype", "bfloat16") as server,
    ):
        server.complete([*PREFIX, 1], max_tokens=1)
        resident = server.complete(prompt)
        empty_the_device(server)
        loaded = server.complete(prompt)
        assert store.stat()["compression_saved_bytes"] > 0
    assert (sources(resident), sources(loaded)) == ((CACHED, 0, 0), (0, CACHED, 0))
    assert_same(loaded, resident, device)


@pytest.mark.parametrize("ranks", [1, 2])
def test_damage_beneath_a_step_voids_it_on_all_ranks(ranks, checkpoint, folder, device):
    def is_caught_in_a_step():
        with (
            running_store(folder) as store,
            serve(checkpoint, device, store, "--tp", ranks) as server,
        ):
            cold = server.complete([*PREFIX, 1])
            empty_the_device(server)
            store.damage_in_ram(chunk=1, head=3, layer=LAYERS - 1)
            answer = server.complete([*PREFIX, 1])
            assert_same(answer, cold, device)
            assert sources(answer)[1] < CACHED
            assert failures(server, "load") == 1
            assert_same(server.complete([*PREFIX, 1]), cold, device)  # from the device's blocks
            return overlapping_steps(server) > 0

    eventually(is_caught_in_a_step)


def test_a_store_that_freezes_at_any_moment_of_a_hit_costs_only_time(checkpoint, folder):
    with (
        running_store(folder, ram="48MiB") as store,
        serve(checkpoint, "cpu", store, "--store-timeout-ms", 500) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        cold = server.complete([*PREFIX, 1])
        for polls in range(3):
            settle(server)
            server.complete(PREFIX[:16] + OTHER[:300], max_tokens=1)
            answer = pool.submit(server.complete, [*PREFIX, 1])
            for _ in range(polls):
                store.stat()
            with store.frozen():
                assert_same(answer.result(), cold, "cpu")


@contextlib.contextmanager
def serve_on_disk(checkpoint, device, folder, *flags, read_limit=0):
    limit = ["--disk-read-limit", str(int(read_limit))] if read_limit else []
    with (
        running_store(folder, disk_size="256MiB", flags=limit) as store,
        serve(checkpoint, device, store, *flags) as server,
    ):
        yield server, store


def store_on_disk(checkpoint, device, folder, *flags):
    """Returns the cold answer, and the seconds that it took."""
    with serve_on_disk(checkpoint, device, folder, *flags) as (server, _):
        start = time.monotonic()
        return server.complete([*PREFIX, 1], max_tokens=4), time.monotonic() - start


def hit_after_measuring(server, **fields):
    """The first chunk comes from disk, which is timed, and stays in RAM. A prefill is timed too."""
    server.complete([*PREFIX[:256], 2], max_tokens=1)
    empty_the_device(server)
    return server.complete([*PREFIX, 1], max_tokens=4, **fields)


def passed_over(server):
    return server.metric("engine_passed_over_tokens_total")


def test_a_disk_far_slower_than_computing_is_passed_over(checkpoint, folder, device):
    cold, _ = store_on_disk(checkpoint, device, folder)
    with serve_on_disk(checkpoint, device, folder, read_limit=8 << 20) as (server, _):
        answer = hit_after_measuring(server)
        assert passed_over(server) >= 256
    assert_same(answer, cold, device)
    assert sum(sources(answer)) <= CACHED - 256


def test_it_is_loaded_from_all_the_same_if_asked(checkpoint, folder):
    store_on_disk(checkpoint, "cpu", folder)
    with serve_on_disk(checkpoint, "cpu", folder, "--always-load", read_limit=2e7) as (server, _):
        assert sources(hit_after_measuring(server)) == (0, 256, CACHED - 256)


def test_a_prefill_for_another_node_loads_from_it_too(checkpoint, folder):
    store_on_disk(checkpoint, "cpu", folder)
    flags = ["--handoff-timeout-ms", 1000]  # a store outlives its leases
    with serve_on_disk(checkpoint, "cpu", folder, *flags, read_limit=8 << 20) as (server, _):
        answer = hit_after_measuring(server, kv_transfer_params={"do_remote_decode": True})
    assert sources(answer) == (0, 256, CACHED - 256)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ram_gives_the_front_and_a_disk_the_back_while_the_middle_is_computed(ranks, folder):
    model, flags = folder / "model", ["--tp", ranks, "--threads", 2]
    save_model(model, **SHAPE, hidden_size=256, intermediate_size=8192, initializer_range=0.02)

    def meets_in_the_middle():
        shutil.rmtree(folder / "disk", ignore_errors=True)
        cold, seconds = store_on_disk(model, "cpu", folder, *flags)
        as_fast = CACHED * TOKEN_BYTES / seconds
        with serve_on_disk(model, "cpu", folder, *flags, read_limit=as_fast) as (server, _):
            answer = hit_after_measuring(server)
            computed = passed_over(server)
        assert_same(answer, cold, "cpu")
        return 0 < computed < 768 and sources(answer) == (0, 256, 768 - computed)

    eventually(meets_in_the_middle)


def test_a_queued_request_has_its_kv_brought_into_ram(checkpoint, folder):
    cold, _ = store_on_disk(checkpoint, "cpu", folder)
    with serve_on_disk(checkpoint, "cpu", folder, "--always-load") as (server, store):
        both = server.complete([OTHER[:600], [*PREFIX, 1]], max_tokens=4)
        assert store.stat()["prefetched_bytes"] > 0
    assert_same({"choices": both["choices"][1:]}, cold, "cpu")
