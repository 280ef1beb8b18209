"""Stores that share KV in a container, with no locked memory and a small /dev/shm."""

import contextlib
import subprocess

import pytest

import kvferry
from support import Store, eventually, make_namespace, plain_layers, same_bits


@contextlib.contextmanager
def container(shm_size):
    """Gives the words that enter it."""
    script = f"mount -t tmpfs -o size={shm_size} none /dev/shm && echo mounted && exec cat"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        if not keeper.stdout.readline():
            pytest.skip("cannot make a mount namespace")
        enter = ["nsenter", f"--target={keeper.pid}", "--user", "--mount", "--preserve-credentials"]
        yield [*enter, "prlimit", "--memlock=0"]


def start_node(stack, folder, prefix, flags):
    folder.mkdir()
    store = Store(folder, disk_size=None, flags=flags, prefix=prefix)
    store.start()
    stack.callback(store.stop)
    return store


# 64 MiB is Docker's default. What libfabric's shm asks for grows with the number of processors.
@pytest.mark.parametrize(
    ("transport", "card", "shm_size"),
    [("ucx", "lo", "4k"), ("libfabric", "lo", "4k"), ("ucx", "shm", "64m")],
)
def test_peers_need_no_locked_memory_and_little_of_dev_shm(transport, card, shm_size, folder):
    flags = ["--listen", "127.0.0.1:0", "--transport", transport, "--net-devices", card]
    flags += ["--peer-timeout-ms", "10000", "--peer-stall-ms", "60000"]
    space = make_namespace()
    prompt = kvferry.Prompt(space, range(128))
    written, read = plain_layers(), plain_layers()
    with container(shm_size) as prefix, contextlib.ExitStack() as stack:
        first = start_node(stack, folder / "a", prefix, flags)
        flags += ["--peers", first.stat()["cluster"]["address"]]
        second = start_node(stack, folder / "b", prefix, flags)
        writer = stack.enter_context(kvferry.Client(first.socket, require_store=True))
        reader = stack.enter_context(kvferry.Client(second.socket, require_store=True))

        kvferry.Pages(writer, space, written).store(prompt, range(8)).wait()
        eventually(lambda: reader.lookup(prompt).tokens == 128)
        kvferry.Pages(reader, space, read).load(prompt, range(8)).wait()
    for ours, theirs in zip(written, read, strict=True):
        assert all(map(same_bits, ours, theirs))
