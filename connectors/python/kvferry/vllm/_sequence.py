"""A request as the scheduler's half sees it: its keys, and how much of it the store holds."""

from __future__ import annotations

import itertools
from array import array
from dataclasses import dataclass, field
from typing import Any

from kvferry._client import Match
from kvferry._errors import Status
from kvferry._identity import Prompt
from kvferry.vllm._messages import Traits

NO_MATCH = Match(0, 0, 0, Status.MISS)

_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    request: Any
    traits: Traits
    prompt: Prompt
    id: int = field(default_factory=lambda: next(_ids))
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

    def take_unsent_tokens(self, end_token: int) -> array[int]:
        tokens = self.tokens(self.sent_tokens, max(self.sent_tokens, end_token))
        self.sent_tokens += len(tokens)
        return tokens

    def start_over(self, prompt: Prompt) -> None:
        """In another namespace."""
        self.prompt = prompt
        self.match = NO_MATCH
        self.hashed_tokens = self.sent_tokens = 0

    def tokens(self, first: int, end: int) -> array[int]:
        # The public view of vLLM's array would make a Python object of each.
        return array("I", memoryview(self.request._all_token_ids)[first:end].tobytes())
