"""Prints the GB/s at which Mooncake's transfer engine or NIXL reads 1 GiB from another process.

The pieces are those of `kvferry bench transport`: 2 MiB each, in an order that cannot be merged.
transport_baselines.sh runs this in a network namespace, and chooses the lane.
"""

import argparse
import functools
import mmap
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

SIZE_BYTES = 1 << 30
PIECE_BYTES = 2 << 20
RUNS = 3


def pieces_at(address: int) -> list[int]:
    return list(range(address, address + SIZE_BYTES, PIECE_BYTES))[::-1]


def require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise SystemExit(f"could not {action}")


class Mooncake:
    def __init__(self, address: int) -> None:
        from mooncake.engine import TransferEngine

        self._address = address
        self._engine = TransferEngine()
        require(self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0, "start")
        require(self._engine.register_memory(address, SIZE_BYTES) == 0, "register the memory")
        self.contact = f"127.0.0.1:{self._engine.get_rpc_port()}"

    def prepare(self, contact: Any, address: int) -> Callable[[], None]:
        lengths = [PIECE_BYTES] * (SIZE_BYTES // PIECE_BYTES)
        batch = contact, pieces_at(self._address), pieces_at(address), lengths
        return lambda: require(self._engine.batch_transfer_sync_read(*batch) == 0, "read")


class Nixl:
    def __init__(self, address: int) -> None:
        from nixl_cu12._api import nixl_agent

        self._address = address
        self._agent = nixl_agent(multiprocessing.current_process().name)
        self._agent.register_memory([(address, SIZE_BYTES, 0, "")], "DRAM")
        self.contact = self._agent.get_agent_metadata()

    def prepare(self, contact: Any, address: int) -> Callable[[], None]:
        agent = self._agent
        local, remote = (
            agent.get_xfer_descs([(at, PIECE_BYTES, 0) for at in pieces_at(start)], "DRAM")
            for start in (self._address, address)
        )
        transfer = agent.initialize_xfer("READ", local, remote, agent.add_remote_agent(contact))

        def read() -> None:
            state = agent.transfer(transfer)
            while state == "PROC":
                state = agent.check_xfer_state(transfer)
            require(state == "DONE", "read")

        return read


RIVALS: dict[str, type[Mooncake | Nixl]] = {"mooncake": Mooncake, "nixl": Nixl}


@functools.cache
def allocate() -> Any:
    """On huge pages, like a pool. It is kept, for a library may use it as it shuts down."""
    memory = mmap.mmap(-1, SIZE_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.int64)


def be_read(name: str, pipe: Connection) -> None:
    words = allocate()
    words[:] = np.arange(len(words))
    rival = RIVALS[name](words.ctypes.data)
    pipe.send((rival.contact, words.ctypes.data))
    pipe.recv()


def measure(name: str, pipe: Connection) -> float:
    words = allocate()
    read = RIVALS[name](words.ctypes.data).prepare(*pipe.recv())
    read()
    require(np.array_equal(words, np.arange(len(words))), "read the right bytes")
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - start)
    return SIZE_BYTES / statistics.median(seconds) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rival", choices=RIVALS)
    name = parser.parse_args().rival
    ours, theirs = multiprocessing.Pipe()
    peer = multiprocessing.Process(target=be_read, args=(name, theirs), daemon=True)
    peer.start()
    theirs.close()
    print(measure(name, ours), flush=True)
    ours.send(None)
    peer.join()
    os._exit(0)  # NIXL 1.5.2 crashes in its exit handlers


if __name__ == "__main__":
    main()
