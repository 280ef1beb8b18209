"""The scheduler's half: looks requests up, and turns loads and stores into jobs for the workers."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import get_max_offload_tokens

from kvferry._checkpoints import fingerprint_of_text
from kvferry._client import Match
from kvferry._engines import Options
from kvferry._errors import Error, Status
from kvferry._identity import Namespace
from kvferry._log import logger
from kvferry.vllm._blocks import GroupBlocks, Groups, Pins
from kvferry.vllm._events import Advertiser
from kvferry.vllm._handoffs import Handoffs
from kvferry.vllm._identity import find_checkpoint
from kvferry.vllm._messages import Identity, Job, Outcome, Report, Step, Table, WeightChange
from kvferry.vllm._planner import Planner
from kvferry.vllm._searches import Searches
from kvferry.vllm._sequence import NO_MATCH, Sequence
from kvferry.vllm._stats import Stats
from kvferry.vllm._traits import TraitReader


@dataclass(slots=True)
class _Pending:
    job: Job
    sequence: Sequence
    namespace: Namespace  # which new weights replace
    pins: list[int]
    awaited_ranks: int
    status: Status = Status.OK
    seconds: float = 0.0


class Scheduler:
    def __init__(
        self,
        config: Any,
        options: Options,
        identity: Identity,
        manager: Any,
        groups: Groups,
        *,
        rank_count: int,
        block_tokens: int,
    ) -> None:
        self._options = options
        self._manager = manager
        self._rank_count = rank_count
        self._block_tokens = block_tokens
        self._groups = groups
        self._identity = identity
        self._namespace = identity.namespace()
        checkpoint = find_checkpoint(config, config.model_config, required=False)
        self._traits = TraitReader(config, checkpoint, self._namespace.chunk_tokens)
        self._loads = bool(config.kv_transfer_config.is_kv_consumer)
        self._stores = bool(config.kv_transfer_config.is_kv_producer)
        self._client = options.connect(lookup_only=True, watch=manager.enable_kv_cache_events)
        self._searches = Searches(self._client, options.tenant)
        self._handoffs = Handoffs(
            self._client,
            options,
            block_tokens,
            is_opaque=identity.arguments["opaque_layout"] is not None,
            has_state=bool(groups.state_groups),
        )
        self._advertiser = None
        if manager.enable_kv_cache_events:
            self._advertiser = Advertiser(self._client, manager, self._namespace, self._held)
        self._pins = Pins(manager.block_pool)
        self._planner = Planner(
            manager,
            groups,
            self._pins,
            self._start_store,
            chunk_tokens=self._namespace.chunk_tokens,
            block_tokens=block_tokens,
        )
        self._sequences: dict[str, Sequence | None] = {}
        self._pending: dict[int, _Pending] = {}
        self._next = Step(number=1, identity=identity)
        self._last_change = WeightChange(0, None)
        self._first_step_since_reset: int | None = None  # of vLLM's prefix cache
        self._prefix_cache_is_stale = False  # it may hold the KV of earlier weights
        self._store_is_silent = False
        self._stats = Stats()
        logger.info(
            "caching in namespace %s at %s", self._namespace.id.hex()[:12], options.socket_path()
        )

    # ---- Lookups and loads ----

    def meet(self, request: Any) -> None:
        if request.kv_transfer_params:
            sequence = self._sequence_of(request)
            self._handoffs.begin(request, sequence, stores=self._stores, loads=self._loads)

    def lookup(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens beyond vLLM's own can be loaded; None if the request must wait."""
        if self._handoffs.must_wait(request, local_tokens):
            return None
        matched_tokens = self._match(request)
        if matched_tokens is None:
            return None
        held_tokens = max(matched_tokens, local_tokens)
        if self._handoffs.taken(request) and not self._handoffs.may_compute(
            request, request.num_tokens - held_tokens
        ):
            return None
        return held_tokens - local_tokens

    def _match(self, request: Any) -> int | None:
        """None while peers are being asked."""
        sequence = self._sequence_of(request)
        if sequence is None:
            return 0
        taken = self._handoffs.taken(request)
        multiple = self._handoffs.token_multiple if taken else self._block_tokens
        # To be asked again before it has run means that its load failed.
        match = NO_MATCH if sequence.has_loaded else self._find(sequence, multiple, spare_tokens=1)
        sequence.match = match
        if not self._loads or request.skip_reading_external_kv:
            return 0
        if match.peers_unasked:
            found = self._searches.find(sequence, self._namespace, multiple)
            if found is None:
                return None
            match = found if found.tokens > match.tokens else match
        if taken:
            fetched = min(taken.peer_tokens, match.ram_tokens)
            match = dataclasses.replace(
                match,
                ram_tokens=match.ram_tokens - fetched,
                peer_tokens=match.peer_tokens + fetched,
            )
        sequence.match = match
        return match.tokens

    def may_load(self, request: Any) -> bool:
        return self._loads and bool(self._handoffs.taken(request) or self._match(request) != 0)

    def match_of(self, request: Any) -> Match:
        sequence = self._sequences.get(request.request_id)
        return sequence.match if sequence else NO_MATCH

    def admit(self, request: Any, blocks: GroupBlocks, token_count: int) -> None:
        if self._first_step_since_reset is None:
            self._first_step_since_reset = self._next.number
        self._handoffs.note_admission(request)
        sequence = self._sequences.get(request.request_id)
        if sequence is None or token_count == 0:
            return
        sequence.has_loaded = True
        match = sequence.match
        first_token = match.tokens - token_count
        states = self._groups.states_at(blocks, match.tokens)
        tables, _ = self._groups.cut(blocks, first_token, match.tokens, states)
        job = sequence.next_job(first_token, match.tokens, tables, match.stored_tokens)
        self._queue(job, sequence, pins=[])

    def _sequence_of(self, request: Any) -> Sequence | None:
        if request.request_id not in self._sequences:
            sequence = None
            try:
                if traits := self._traits.read(request):
                    prompt = traits.prompt(self._namespace, self._options.tenant)
                    sequence = Sequence(request, traits, prompt)
            except Error as error:
                logger.warning("not caching request %r: %s", request.request_id, error)
            self._sequences[request.request_id] = sequence
        return self._sequences[request.request_id]

    def _find(self, sequence: Sequence, multiple: int, *, spare_tokens: int) -> Match:
        match = self._client.lookup(
            sequence.full_prompt(), spare_tokens=spare_tokens, token_multiple=multiple, local=True
        )
        self._store_is_silent = match.status is Status.TIMEOUT
        return match

    def _held(self, sequence: Sequence) -> Match:
        return self._find(sequence, self._block_tokens, spare_tokens=0)

    # ---- Steps ----

    def take_step(self, output: Any) -> Step:
        for request_id in output.preempted_req_ids or ():
            self._planner.drop(request_id)
        for admitted in output.scheduled_new_reqs:
            self._begin_run(admitted.req_id, admitted.num_computed_tokens)
        for request_id, offers in output.kv_connector_block_state.boundary_state_offloads.items():
            self._planner.take_states(request_id, offers)
        self._planner.note_schedule(output.num_scheduled_tokens)
        self._searches.end_step()
        step, self._next = self._next, Step(self._next.number + 1)
        return step

    def _begin_run(self, request_id: str, given_tokens: int) -> None:
        self._handoffs.note_run(request_id)
        sequence = self._sequences.get(request_id)
        if sequence is None:
            return
        sequence.has_loaded = False
        self._searches.forget(sequence)
        if self._advertiser and sequence.match:
            self._advertiser.note(sequence)
        if self._stores and not (given_tokens and self._prefix_cache_is_stale):
            limit = get_max_offload_tokens(sequence.request.kv_transfer_params)
            gives = self._handoffs.gives(sequence.request)
            multiple = self._handoffs.token_multiple if gives else self._block_tokens
            self._planner.begin(sequence, self._next.number, given_tokens, limit, multiple)

    def take_output(self, report: Report | None) -> None:
        if report is not None:
            for outcome in report.outcomes:
                self._take_outcome(outcome)
            for change in report.weight_changes:
                if change.step >= self._last_change.step and change != self._last_change:
                    self._change_weights(change)
        self._planner.note_output()

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the request's kv_transfer_params."""
        self._planner.finish(request.request_id)
        sequence = self._sequences.pop(request.request_id, None)
        if sequence is not None:
            self._searches.forget(sequence)
            self._next.ended_sequences.append(sequence.id)
            if not self._advertiser:  # one would look it up again when its last store has ended
                sequence.prompt.close()
        return self._handoffs.finish(request, sequence)

    def _start_store(
        self,
        sequence: Sequence,
        first_token: int,
        end_token: int,
        tables: list[Table],
        pins: list[int],
    ) -> None:
        # A store that is frozen would keep the blocks from vLLM until the deadline.
        if self._store_is_silent and self._held(sequence).status is Status.TIMEOUT:
            self._planner.note_failure(sequence.request.request_id, first_token)
            self._stats.add("store", Status.TIMEOUT, end_token - first_token, 0.0)
            for pin in pins:
                self._pins.release(pin)
            return
        self._queue(sequence.next_job(first_token, end_token, tables), sequence, pins)

    def _queue(self, job: Job, sequence: Sequence, pins: list[int]) -> None:
        self._next.jobs.append(job)
        self._pending[job.id] = _Pending(job, sequence, self._namespace, pins, self._rank_count)
        sequence.job_count += 1

    def _take_outcome(self, outcome: Outcome) -> None:
        pending = self._pending[outcome.job]
        pending.awaited_ranks -= 1
        pending.seconds = max(pending.seconds, outcome.seconds)
        if outcome.status is not Status.OK and pending.status is not Status.PURGED:
            pending.status = outcome.status
        if pending.awaited_ranks > 0:
            return
        job, sequence = pending.job, pending.sequence
        self._retire(job)
        self._store_is_silent |= pending.status is Status.TIMEOUT
        direction = "load" if job.is_load else "store"
        self._stats.add(direction, pending.status, job.end_token - job.first_token, pending.seconds)
        if pending.status is Status.OK:
            if self._advertiser and not job.is_load and pending.namespace is self._namespace:
                self._advertiser.note(sequence)
        elif job.is_load:
            sequence.match = NO_MATCH
        elif pending.status is not Status.PURGED:  # another try would undo the purge
            self._planner.note_failure(sequence.request.request_id, job.first_token)

    def _retire(self, job: Job) -> None:
        pending = self._pending.pop(job.id)
        for pin in pending.pins:
            self._pins.release(pin)
        pending.sequence.job_count -= 1
        self._handoffs.note_job(pending.sequence)
        if job.is_load:
            self._handoffs.note_load(job.request_id)

    @property
    def has_work(self) -> bool:
        return bool(self._pending)

    @property
    def will_free_blocks(self) -> bool:
        return bool(self._pending) and self._pins.keep_any_from_the_pool()

    def take_stats(self) -> Stats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats

    def take_events(self) -> list[Any]:
        return self._advertiser.take_events() if self._advertiser else []

    def close(self) -> None:
        self._searches.close()
        self._client.close()

    # ---- Resets and new weights ----

    def reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        """Runs vLLM's own reset, which our stores in flight would otherwise make fail."""
        groups = self._manager.coordinator.single_type_managers
        is_used = any(blocks for group in groups for blocks in group.req_to_blocks.values())
        if not self._pins.lifted_for(reset, requests_have_blocks=is_used):
            return False
        for request_id in list(self._planner.runs):  # they have all been preempted
            self._planner.drop(request_id)
        self._first_step_since_reset = None
        self._prefix_cache_is_stale = False
        if self._advertiser:  # routers now forget all of this engine's blocks
            self._advertiser.retract_all()
        return True

    def forget_all(self) -> None:
        """vLLM asks for this when the weights may be about to change, perhaps unseen by us."""
        self._change_weights(WeightChange(self._next.number, None))

    def _change_weights(self, change: WeightChange) -> None:
        self._last_change = change
        weights = os.urandom(32) if change.name is None else fingerprint_of_text(change.name)
        self._identity = dataclasses.replace(
            self._identity,
            arguments=self._identity.arguments | {"fingerprint": weights},
            since_step=change.step,
        )
        self._namespace = self._identity.namespace()
        if change.name is None:
            logger.warning(
                "the weights may have changed, so this engine now shares no KV with others. To "
                "share again, call kvferry_name_weights; to sleep or pause with the same weights, "
                "pass reset_connector=False"
            )
        logger.info("caching in namespace %s", self._namespace.id.hex()[:12])
        for job in self._next.jobs:  # all stores: a load is sent in the step that admits it
            self._retire(job)
        self._next = Step(self._next.number, self._identity)
        first_step = self._first_step_since_reset
        self._prefix_cache_is_stale = first_step is not None and first_step < change.step
        for sequence in filter(None, self._sequences.values()):
            self._searches.forget(sequence)
            sequence.start_over(sequence.traits.prompt(self._namespace, self._options.tenant))
        for request_id, run in list(self._planner.runs.items()):
            if run.first_step < change.step or (run.given_tokens and self._prefix_cache_is_stale):
                self._planner.drop(request_id)
            else:
                self._planner.take_as_stored(run, 0)
        if self._advertiser:
            self._advertiser.retract_all()
