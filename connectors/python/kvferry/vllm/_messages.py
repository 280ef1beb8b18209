"""What the scheduler's half and the workers' halves say to each other. vLLM pickles it."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvferry._errors import Status
from kvferry._identity import LayerSpec, Namespace, Prompt


@dataclass(frozen=True)
class LayerReport:
    name: str
    spec: LayerSpec
    dtype: str
    block_tokens: int  # of the pages as the kernels see them
    opaque_form: str | None  # all that decides the order of its bytes, if we cannot read them


@dataclass(frozen=True)
class RankReport:
    """A worker's handshake. Only the scheduler sees every pipeline stage, and so the model."""

    boot_id: str
    layers: tuple[LayerReport, ...]


@dataclass(frozen=True)
class Identity:
    """The arguments of a namespace, which is that of the weights in use from `since_step`."""

    arguments: dict[str, Any]
    stage_starts: tuple[int, ...]  # the first layer of each pipeline stage
    since_step: int = 0

    def namespace(self) -> Namespace:
        return Namespace(**self.arguments)


@dataclass(frozen=True)
class Traits:
    """What decides a request's KV besides its token ids."""

    salt: str | None = None
    adapter: bytes | None = None
    adapter_source: tuple[int, str] | None = None  # vLLM's id for it, and its path
    extras: tuple[tuple[int, int, bytes], ...] = ()  # first token, token count, content

    def prompt(self, namespace: Namespace, tenant: str | None) -> Prompt:
        prompt = Prompt(namespace, tenant=tenant, salt=self.salt, adapter=self.adapter)
        for extra in self.extras:
            prompt.add_extra(*extra)
        return prompt


class Table(NamedTuple):
    """The part of a group's block table that a transfer needs. Block 0 is vLLM's null block."""

    first_index: int
    blocks: list[int]


@dataclass(slots=True)
class Job:
    """A load or a store. Workers keep each sequence's prompt, so a job brings only what is new."""

    id: int
    sequence: int
    traits: Traits
    new_tokens: array[int]
    first_token: int
    end_token: int
    tables: list[Table]
    stored_tokens: int = 0  # loads only
    request_id: str = ""  # loads only
    earlier_tokens: int = 0  # that the sequence's earlier jobs brought

    @property
    def is_load(self) -> bool:
        return self.stored_tokens > 0


@dataclass(slots=True)
class Step:
    number: int
    identity: Identity | None = None
    jobs: list[Job] = field(default_factory=list)  # in the order in which they bring their tokens
    ended_sequences: list[int] = field(default_factory=list)


class Outcome(NamedTuple):
    job: int
    status: Status
    seconds: float


class WeightChange(NamedTuple):
    step: int  # the first that ran on the new weights
    name: str | None


@dataclass(slots=True)
class Report:
    """What has ended on one worker, or on all once vLLM has gathered them."""

    outcomes: list[Outcome] = field(default_factory=list)
    weight_changes: list[WeightChange] = field(default_factory=list)

    def aggregate(self, other: Report) -> Report:
        return Report(self.outcomes + other.outcomes, self.weight_changes + other.weight_changes)
