"""The worker's half: starts the scheduler's jobs on this rank's pages, and reports their end."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from kvferry._engines import Options
from kvferry._errors import Error, InvalidError, Status
from kvferry._identity import Attention, Namespace, Prompt
from kvferry._log import logger
from kvferry._pages import Op, Pages
from kvferry.vllm._layout import RankLayout
from kvferry.vllm._messages import Identity, Job, Outcome, Report, Step, WeightChange
from kvferry.vllm._weights import WeightLog


@dataclass(slots=True)
class EndedLoads:
    requests: set[str] = field(default_factory=set)
    failed: list[tuple[Job, int]] = field(default_factory=list)  # with the tokens that are sound


class Worker:
    """Only `drain` and `close` wait for a transfer."""

    def __init__(
        self, options: Options, layout: RankLayout, stage: int, weights: WeightLog
    ) -> None:
        self._options = options
        self._layout = layout
        self._stage = stage
        self._weights = weights
        self._identity: Identity | None = None
        self._weights_since_step = 0
        self._namespace: Namespace | None = None
        self._pages: Pages | None = None
        self._prompts: dict[int, Prompt] = {}
        self._running: list[tuple[Job, Op, float]] = []
        self._ended = EndedLoads()
        self._report = Report()
        self._client = options.connect()
        self._try_pages()

    def _try_pages(self) -> None:
        """Proves the strides now, and starts the pinning of RAM ahead of the first request."""
        if self._layout.pages:
            specs = [report.spec for report in self._layout.reports]
            has_state = any(spec.attention is Attention.STATE for spec in specs)
            with Namespace(
                fingerprint=b"\1" * 32,
                config={},
                dtype="bfloat16",
                layers=specs,
                opaque_layout="state" if has_state else None,
            ) as trial:
                Pages(self._client, trial, self._layout.pages).close()

    def wait_ready(self) -> None:
        """Until the store's RAM is pinned. An engine need not wait: transfers work before."""
        self._client.wait_ready()

    def begin_step(self, step: Step) -> None:
        """Call before the step's forward pass is queued: transfers wait for what is queued now."""
        if self._weights.have_changed:
            self._weights.have_changed = False
            self._weights_since_step = step.number
            self._report.weight_changes.append(WeightChange(step.number, self._weights.name))
        if step.identity is not None:
            self._adopt(step.identity)
        for job in step.jobs:
            self._start(job)
        for sequence in step.ended_sequences:
            if (prompt := self._prompts.pop(sequence, None)) is not None:
                prompt.close()

    def _adopt(self, identity: Identity) -> None:
        self._identity = identity
        self._namespace = identity.namespace()
        self._prompts.clear()
        # Identities differ only in their weights, and pages serve any such namespace.
        if self._pages is None and self._layout.pages:
            first_layer = identity.stage_starts[self._stage]
            self._pages = Pages(
                self._client, self._namespace, self._layout.pages, first_layer=first_layer
            )

    def _start(self, job: Job) -> None:
        assert self._identity is not None
        # Until the scheduler has heard of new weights, its jobs carry the keys of the old.
        is_outdated = self._identity.since_step < self._weights_since_step
        if is_outdated or not self._weights.allows(job):
            self._end(job, Status.CANCELLED, job.first_token)
            return
        try:
            prompt = self._prompt_for(job)
            if self._layout.pages and (job.is_load or self._layout.stores(job.sequence)):
                self._running.append((job, self._submit(job, prompt), time.perf_counter()))
            else:
                self._end(job, Status.OK, job.end_token)
        except Error as error:
            logger.error("a transfer could not start: %s", error)
            self._end(job, error.status, job.first_token)

    def _prompt_for(self, job: Job) -> Prompt:
        assert self._namespace is not None
        prompt = self._prompts.get(job.sequence)
        if prompt is None:
            prompt = job.traits.prompt(self._namespace, self._options.tenant)
            self._prompts[job.sequence] = prompt
        if len(prompt) != job.earlier_tokens:
            raise InvalidError("an earlier job of its request failed to bring its tokens")
        prompt.append(job.new_tokens)
        return prompt

    def _submit(self, job: Job, prompt: Prompt) -> Op:
        assert self._pages is not None
        tables = self._layout.block_tables(job.tables)
        if job.is_load:
            return self._pages.load(
                prompt,
                *tables,
                first_token=job.first_token,
                end_token=job.end_token,
                stored_tokens=job.stored_tokens,
                timeout_ms=self._options.timeout_ms,
            )
        return self._pages.store(
            prompt,
            *tables,
            first_token=job.first_token,
            end_token=job.end_token,
            timeout_ms=self._options.timeout_ms,
        )

    def _end(self, job: Job, status: Status, done_token: int, seconds: float = 0.0) -> None:
        self._report.outcomes.append(Outcome(job.id, status, seconds))
        if job.is_load:
            self._ended.requests.add(job.request_id)
            if status is not Status.OK:
                self._ended.failed.append((job, done_token))

    def poll(self, finished_requests: set[str]) -> EndedLoads:
        """A transfer counts as ended only when no copy can touch its blocks any more."""
        running = []
        for entry in self._running:
            job, op, started = entry
            if job.request_id in finished_requests:
                op.cancel()
            if op.released:
                status = op.poll()
                done_token = job.end_token if status is Status.OK else op.done_token
                self._end(job, status, done_token, time.perf_counter() - started)
                op.close()
            else:
                running.append(entry)
        self._running = running
        ended, self._ended = self._ended, EndedLoads()
        return ended

    def take_report(self) -> Report | None:
        if not (self._report.outcomes or self._report.weight_changes):
            return None
        report, self._report = self._report, Report()
        return report

    def drain(self) -> None:
        """Returns when the pages are out of use, which the transfers' deadlines bound."""
        for _, op, _ in self._running:
            op.wait(check=False)
            while not op.released:
                time.sleep(0.001)

    def close(self) -> None:
        self.drain()
        self._running.clear()
        self._client.close()
