"""A request as the scheduler's half sees it: its keys, and how much of it the store holds."""

from __future__ import annotations

import itertools
from array import array
from dataclasses import dataclass, field
from typing import Any

from kvferry._client import Match
from kvferry._errors import Status
from kvferry._identity import Prompt
from kvferry.vllm._messages import Job, Table, Traits

NO_MATCH = Match(tokens=0, stored_tokens=0, ram_tokens=0, status=Status.MISS)

_sequence_ids = itertools.count()
_job_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    request: Any
    traits: Traits
    prompt: Prompt
    id: int = field(default_factory=lambda: next(_sequence_ids))
    match: Match = NO_MATCH  # of the last lookup
    has_loaded: bool = False  # and has not run since
    hashed_tokens: int = 0  # in `prompt`
    sent_tokens: int = 0  # in the workers' prompts
    job_count: int = 0  # that have not ended

    def full_prompt(self) -> Prompt:
        end = self.request.num_tokens
        if end > self.hashed_tokens:
            self.prompt.append(self.tokens(self.hashed_tokens, end))
            self.hashed_tokens = end
        return self.prompt

    def next_job(
        self, first_token: int, end_token: int, tables: list[Table], stored_tokens: int = 0
    ) -> Job:
        """A store, or with `stored_tokens` a load. It takes the tokens that the workers lack."""
        earlier_tokens = self.sent_tokens
        self.sent_tokens = max(earlier_tokens, end_token, stored_tokens)
        return Job(
            id=next(_job_ids),
            sequence=self.id,
            traits=self.traits,
            new_tokens=self.tokens(earlier_tokens, self.sent_tokens),
            first_token=first_token,
            end_token=end_token,
            tables=tables,
            stored_tokens=stored_tokens,
            request_id=self.request.request_id if stored_tokens else "",
            earlier_tokens=earlier_tokens,
        )

    def start_over(self, prompt: Prompt) -> None:
        """In another namespace."""
        self.prompt = prompt
        self.match = NO_MATCH
        self.hashed_tokens = self.sent_tokens = 0

    def tokens(self, first: int, end: int) -> array[int]:
        # The public view of vLLM's array would make a Python object of each.
        return array("I", memoryview(self.request._all_token_ids)[first:end].tobytes())
