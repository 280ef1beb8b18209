"""A real store, and small helpers that the tests share."""

import contextlib
import mmap
import os
import signal
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch

import kvferry

DEADLINE_S = 60
LAYERS, HEADS, WIDTH = 3, 4, 16


def eventually(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Store:
    """A `kvferry store` process, by default with a disk tier."""

    def __init__(self, folder, ram="64MiB", disk_size="32MiB", flags=(), prefix=()):
        self.socket = folder / "store.sock"
        self.disk = folder / "disk"
        self.process = None
        self._prefix = prefix
        self._flags = ["--socket", self.socket, "--ram", ram, *flags]
        self._flags += ["--disk", self.disk, "--disk-size", disk_size] if disk_size else []

    def start(self):
        self.process = subprocess.Popen(
            [*self._prefix, kvferry.command_path(), "store", *self._flags]
        )
        eventually(self._answers)

    def _answers(self):
        assert self.process.poll() is None, "the store exited"
        try:
            kvferry.Client(self.socket, lookup_only=True, require_store=True).close()
        except kvferry.Error:
            return False
        return True

    def stop(self):
        self.process.terminate()
        try:
            assert self.process.wait(DEADLINE_S) == 0
        finally:
            self.process.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def frozen(self):
        return frozen(self.process)

    def stat(self):
        with kvferry.Client(self.socket, lookup_only=True, require_store=True) as client:
            return client.stat()

    def damage(self, content):
        """Flips a bit of `content` where it lies on the stopped store's disk."""
        with open(self.disk / "data", "r+b") as file:
            data = file.read()
            assert data.count(content) == 1
            file.seek(data.index(content))
            file.write(bytes([content[0] ^ 1]))

    def damage_in_ram(self, chunk, head=0, layer=0, group=0):
        """Flips a bit of a cell. `chunk` counts the pool's shards of that head and group."""
        links = Path(f"/proc/{self.process.pid}/fd").iterdir()
        path = next(link for link in links if "kvferry-pool" in os.path.realpath(link))
        place = struct.pack("<HH", group, head)
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as pool:
            shards = [
                at
                for at in range(0, len(pool), 4096)
                if pool[at : at + 4] == b"KVFS" and pool[at + 38 : at + 42] == place
            ]
            (offset,) = struct.unpack_from("<I", pool, shards[chunk] + 48 + layer * 24 + 8)
            pool[shards[chunk] + offset + 3] ^= 0x40


def run(*words, status=0, **environment):
    """Runs the `kvferry` command, which must end with that status."""
    done = subprocess.run(
        [kvferry.command_path(), *map(str, words)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )
    assert done.returncode == status, done.stderr
    return done


def run_python(code, *arguments, **environment):
    """Runs code in a new interpreter that can import these helpers. It must end well."""
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(kvferry.__file__).parents[1])])
    inherited = os.environ.get("PYTHONPATH")
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": f"{path}:{inherited}" if inherited else path} | environment,
        capture_output=True,
        text=True,
        timeout=5 * DEADLINE_S,
    )
    assert done.returncode == 0, done.stderr
    return done


def make_namespace(**changes):
    settings = {
        "fingerprint": bytes(range(32)),
        "config": {"model_type": "test"},
        "dtype": torch.bfloat16,
        "layers": [kvferry.LayerSpec(HEADS, 2 * WIDTH * 2)] * LAYERS,
        "chunk_tokens": 32,
    }
    return kvferry.Namespace(**settings | changes)


def plain_layers(blocks=8, block_tokens=16, device="cpu"):
    """Random K and V for `make_namespace`."""
    shape = (blocks, block_tokens, HEADS, WIDTH)
    return [[torch.randn(shape, device=device).bfloat16() for _ in "kv"] for _ in range(LAYERS)]


def same_bits(left, right):
    as_bytes = [tensor.cpu().contiguous().view(torch.uint8) for tensor in (left, right)]
    return left.dtype == right.dtype and torch.equal(*as_bytes)
