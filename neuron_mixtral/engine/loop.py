"""The step loop: schedule, run, commit.

On a device the next step is scheduled and packed while the last is still running. Between the two
the host only copies the new ids across; committing, detokenising and delivery happen while the
device is busy again. The end of a text is therefore seen one step late, and that row is wasted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuron_mixtral.batching.scheduler import Scheduler
from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.completion import FinishReason
from neuron_mixtral.core.step import Runner, Sampled
from neuron_mixtral.engine.request import Event, Request
from neuron_mixtral.errors import BackendError


@dataclass
class Counters:
    steps: int = 0
    tokens: int = 0  # real tokens computed
    padded_tokens: int = 0  # places in a bucket that held none


class _Launched(NamedTuple):
    receivers: list[Sequence | None]
    wait: Callable[[], list[Sampled | np.ndarray]]
    wants_logits: bool


class _Token(NamedTuple):
    request: Request
    id: int
    logprob: float
    top_logprobs: dict[int, float] | None
    finish_reason: FinishReason | None


class Engine:
    """Not thread-safe: `Worker` owns one."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner, self.scheduler = runner, scheduler
        self.counters = Counters()
        self._requests: dict[Sequence, Request] = {}
        self._in_flight: _Launched | None = None

    @property
    def busy(self) -> bool:
        return bool(self._requests) or self._in_flight is not None

    def add(self, request: Request) -> None:
        self._requests[request.sequence] = request
        self.scheduler.add(request.sequence)

    def cancel(self, request: Request) -> None:
        """Free the request's slot. It gets no more events. Does nothing if it has ended."""
        if self._requests.pop(request.sequence, None):
            self.scheduler.finish(request.sequence)
            request.close()

    def step(self) -> list[tuple[Request, Event]]:
        previous, self._in_flight, tokens = self._in_flight, None, []
        if previous and previous.wants_logits:  # the host has to pick the next step's tokens
            tokens, previous = self._commit(previous), None
        launched = self._launch()
        if self.runner.overlaps:
            self._in_flight, launched = launched, previous
        if launched:
            tokens = self._commit(launched)
        return [(token.request, self._event(token)) for token in tokens]

    def _launch(self) -> _Launched | None:
        receivers, step = self.scheduler.schedule()
        if step is None:
            return None
        wait = self.runner.launch(step)
        real = sum(len(row.tokens) for row in step.rows)
        self.counters.steps += 1
        self.counters.tokens += real
        if step.bucket:
            self.counters.padded_tokens += step.bucket.batch * step.bucket.width - real
        return _Launched(receivers, wait, any(row.wants_logits for row in step.rows))

    def _commit(self, launched: _Launched) -> list[_Token]:
        """Wait for a step, and append its tokens."""
        tokens = []
        for sequence, result in zip(launched.receivers, launched.wait(), strict=True):
            if sequence is None or sequence.finished:
                continue
            request = self._requests[sequence]
            picked = (
                (*result, None) if isinstance(result, Sampled) else request.sampler.pick(result)
            )
            finish_reason = sequence.append(picked[0])
            is_finite = math.isfinite(picked[1])
            if finish_reason or not is_finite:
                self.scheduler.finish(sequence, keep_prefix=is_finite)
            tokens.append(_Token(request, *picked, finish_reason))
        return tokens

    def _event(self, token: _Token) -> Event:
        request = token.request
        if not math.isfinite(token.logprob):
            self.cancel(request)
            return BackendError(
                "the model's logits are not finite: its weights are damaged, or float16 overflowed"
            )
        piece = request.piece(*token[1:])
        if piece.finish_reason:
            self.cancel(request)
        return piece
