"""What a worker knows of the weights and adapters that its process has loaded since the start."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvferry.vllm._messages import Traits


@dataclass
class WeightLog:
    have_changed: bool = False  # since the worker last asked
    name: str | None = None  # that the user has given the present weights
    _adapters: dict[int | str, set[bytes | None]] = field(default_factory=dict)

    def note_change(self, name: str | None = None) -> None:
        self.have_changed = True
        self.name = name

    def note_adapter(self, source: tuple[int, str], digest: bytes | None) -> None:
        for key in source:
            self._adapters.setdefault(key, set()).add(digest)

    def agrees_with(self, traits: Traits) -> bool:
        """Whether the adapter's id and path have never stood for other content here.

        If they have, the model or vLLM's own prefix cache may still hold that.
        """
        keys = traits.adapter_source or ()
        return all(self._adapters.get(key, set()) <= {traits.adapter} for key in keys)
