"""What a worker knows of the weights and adapters that its process has loaded since the start."""

from __future__ import annotations

from collections import defaultdict

from kvferry._log import logger
from kvferry.vllm._messages import Job


class WeightLog:
    def __init__(self) -> None:
        self.have_changed = False  # since the worker last asked
        self.name: str | None = None  # that the user has given the present weights
        self._loaded: dict[int, tuple[str, bytes | None]] = {}  # the path and digest of each id
        self._replaced: set[tuple[int, str]] = set()
        # vLLM's prefix cache goes by path, so it may hold the KV of any of a path's digests.
        self._digests: dict[str, set[bytes | None]] = defaultdict(set)
        self._warned_of: set[str] = set()

    def note_change(self, name: str | None = None) -> None:
        self.have_changed = True
        self.name = name

    def note_adapter(self, source: tuple[int, str], digest: bytes | None) -> None:
        number, path = source
        earlier_path, earlier_digest = self._loaded.get(number, (path, digest))
        if earlier_digest != digest:  # requests that still run went on with the other adapter
            self._replaced.add((number, earlier_path))
        self._loaded[number] = (path, digest)
        self._digests[path].add(digest)

    def allows(self, job: Job) -> bool:
        """Whether vLLM's KV for the job's adapter is that of the files that its keys name."""
        if job.traits.adapter_source is None:
            return True
        number, path = job.traits.adapter_source
        if not job.is_load and number in self._loaded:  # which is what has computed its KV
            self._digests[path].add(self._loaded[number][1])
        if self._digests[path] <= {job.traits.adapter} and (number, path) not in self._replaced:
            return True
        if path not in self._warned_of:
            self._warned_of.add(path)
            logger.warning(
                "not caching for LoRA %d at %r, which has stood for other content: give each "
                "version a path of its own",
                number,
                path,
            )
        return False
