"""Closing, dropping, forking and exiting, in any order."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.multiprocessing.reductions import StorageWeakRef

import kvferry
from support import DEADLINE_S, eventually, make_namespace, plain_layers, run_python


@pytest.fixture
def space():
    return make_namespace()


@pytest.fixture
def prompt(space):
    return kvferry.Prompt(space, range(64))


def test_a_dropped_transfer_ends_before_its_tensors_are_freed(store, client, space, prompt):
    layers = plain_layers()
    memory = StorageWeakRef(layers[0][0].untyped_storage())
    writer = kvferry.Client(store.socket)
    pages = kvferry.Pages(writer, space, layers)
    with store.frozen():
        cycle = [pages.store(prompt, range(4)), pages, writer]
        cycle.append(cycle)
        del layers, writer, pages, cycle
        gc.collect()
        assert not memory.expired()
    eventually(memory.expired)
    assert client.lookup(prompt).tokens == 64


def test_pages_hold_memory_that_a_tensor_lets_go(client, space):
    layers = plain_layers()
    memory = StorageWeakRef(layers[0][0].untyped_storage())
    with kvferry.Pages(client, space, layers):
        layers[0][0].data = layers[0][0].clone()
        assert not memory.expired()
    assert memory.expired()


def test_closing_a_client_closes_what_depends_on_it(client, space, prompt):
    pages = kvferry.Pages(client, space, plain_layers())
    op = pages.store(prompt, range(4))
    client.close()
    client.close()
    for name, use in [("Op", op.poll), ("Pages", lambda: pages.load(prompt, range(4)))]:
        with pytest.raises(kvferry.InvalidError, match=f"this {name} is closed"):
            use()


def test_a_namespace_and_a_prompt_may_be_closed_early(client, space, prompt):
    pages = kvferry.Pages(client, space, plain_layers())
    space.close()
    op = pages.store(prompt, range(4))
    prompt.close()
    op.wait()
    assert client.lookup(kvferry.Prompt(make_namespace(), range(64))).tokens == 64


def test_a_stalled_transfer_ends_by_deadline_cancel_or_close(store, client, space, prompt):
    pages = kvferry.Pages(client, space, plain_layers())
    with ThreadPoolExecutor(1) as thread, store.frozen():
        late = pages.store(prompt, range(4), timeout_ms=20)
        assert late.wait(check=False) is kvferry.Status.TIMEOUT

        cancelled = pages.load(prompt, range(4))
        assert cancelled.poll() is kvferry.Status.PENDING
        cancelled.cancel()
        assert cancelled.poll() is kvferry.Status.CANCELLED
        eventually(lambda: cancelled.released)

        awaited = pages.load(prompt, range(4), timeout_ms=600_000)
        waiter = thread.submit(awaited.wait, check=False)
        eventually(lambda: awaited._handle._users)
        pages.close()
        assert waiter.result(DEADLINE_S) is kvferry.Status.CANCELLED


def test_an_object_cannot_gain_a_second_owner(prompt):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(prompt)


def test_a_forked_child_leaves_its_parents_objects_alone(folder):
    code = """
        import os, sys
        import kvferry
        from support import make_namespace, plain_layers

        client = kvferry.Client(sys.argv[1], embed=True, ram="16MiB")
        space = make_namespace()
        pages, prompt = kvferry.Pages(client, space, plain_layers()), kvferry.Prompt(space, [1, 2])
        pages.store(prompt, [0]).wait()
        if (child := os.fork()) == 0:
            try:
                client.lookup(prompt)
            except kvferry.InvalidError as error:
                print(error)
            client.close()
            del pages
            own = kvferry.Client(sys.argv[1], require_store=True)
            print("child", own.lookup(kvferry.Prompt(make_namespace(), [1, 2])).tokens)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        print("parent", pages.load(prompt, [1]).wait().name)
    """
    assert run_python(code, folder / "sock").stdout.splitlines() == [
        "this Client was made before fork(): make one in the child",
        "child 2",
        "parent OK",
    ]


def test_exit_flushes_an_embedded_store_and_the_log(folder, prompt):
    code = """
        import logging, sys
        import kvferry
        from support import make_namespace, plain_layers

        logging.basicConfig(level=logging.DEBUG, format="logged %(message)r")
        client = kvferry.Client(
            sys.argv[1], embed=True, ram="16MiB", disk=sys.argv[2], disk_size="16MiB"
        )
        space = make_namespace()
        pages = kvferry.Pages(client, space, plain_layers())
        pages.store(kvferry.Prompt(space, range(64)), range(4)).wait()
        prompts = [kvferry.Prompt(space, range(128), salt=str(salt)) for salt in range(20)]
        in_flight = [pages.store(prompt, range(8)) for prompt in prompts]
    """
    socket, disk = folder / "sock", folder / "disk"
    done = run_python(code, socket, disk, KVFERRY_LOG_LEVEL="debug", PYTHONWARNINGS="ignore")
    lines = done.stderr.splitlines()
    assert lines
    assert [line for line in lines if not line.startswith("logged ")] == []
    with kvferry.Client(socket, embed=True, ram="16MiB", disk=disk, disk_size="16MiB") as client:
        assert client.lookup(prompt).tokens == 64


def test_exit_lets_dropped_stores_finish(folder, space):
    code = """
        import sys
        import kvferry
        from support import make_namespace, plain_layers

        client = kvferry.Client(
            sys.argv[1], embed=True, ram="1MiB", disk=sys.argv[2], disk_size="64MiB"
        )
        space = make_namespace()
        pages = kvferry.Pages(client, space, plain_layers())
        for salt in range(100):  # far more than the RAM holds, so most wait for the disk
            prompt = kvferry.Prompt(space, range(128), salt=str(salt))
            pages.store(prompt, range(8), wait_for_room=True)
    """
    socket, disk = folder / "sock", folder / "disk"
    run_python(code, socket, disk)
    with kvferry.Client(socket, embed=True, ram="1MiB", disk=disk, disk_size="64MiB") as client:
        prompts = [kvferry.Prompt(space, range(128), salt=str(salt)) for salt in range(100)]
        assert [client.lookup(prompt).tokens for prompt in prompts] == [128] * 100
