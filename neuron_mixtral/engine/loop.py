"""The step loop: schedule, run, commit.

On a device the next step is scheduled and packed while the last is still running. Between the two
the host only copies the new ids across; committing, detokenising and delivery happen while the
device is busy again. The end of a text is therefore seen one step late, and that row is wasted.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neuron_mixtral.batching.scheduler import Scheduler
from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.completion import FinishReason
from neuron_mixtral.core.step import Runner, Sampled
from neuron_mixtral.engine.request import Event, Request
from neuron_mixtral.errors import BackendError


class _Launched(NamedTuple):
    number: int
    sequences: list[Sequence]  # of each row
    awaited: set[Sequence]  # those that get a token; the others are in the middle of a prompt
    discarded: set[Sequence]  # those that have begun again since, so that this step is void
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
        self._requests: dict[Sequence, Request] = {}
        self._in_flight: _Launched | None = None

    @property
    def busy(self) -> bool:
        return bool(self._requests) or self._in_flight is not None

    def add(self, request: Request) -> None:
        self._requests[request.sequence] = request
        self.scheduler.add(request.sequence)

    def cancel(self, request: Request) -> None:
        """Free the request's pages. It gets no more events. Does nothing if it has ended."""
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

    def stats(self) -> dict[str, int]:
        """Safe to call from any thread."""
        scheduler, pool = self.scheduler, self.scheduler.pool
        return {
            **vars(scheduler.counters),
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(scheduler.seated),
            "pages": pool.count,
            "pages_in_use": pool.in_use,
        }

    def _launch(self) -> _Launched | None:
        number = self.scheduler.counters.steps
        sequences, step = self.scheduler.schedule()
        if step is None:
            return None
        awaited = {s for s in sequences if s.num_computed >= len(s.tokens)}
        wants_logits = any(row.wants_logits for row in step.rows)
        return _Launched(number, sequences, awaited, set(), self.runner.launch(step), wants_logits)

    def _commit(self, launched: _Launched) -> list[_Token]:
        """Wait for a step, and append its tokens."""
        tokens, is_damaged = [], False
        for sequence, result in zip(launched.sequences, launched.wait(), strict=True):
            is_drawn = isinstance(result, Sampled)
            is_finite = math.isfinite(result[1] if is_drawn else np.max(result))
            is_damaged |= not is_finite
            if sequence.finished or sequence in launched.discarded:
                continue
            request = self._requests[sequence]
            if not is_finite:
                self.scheduler.finish(sequence)
                tokens.append(_Token(request, 0, math.nan, None, None))
            elif sequence in launched.awaited:
                picked: Any = (
                    (*result, None) if is_drawn else request.sampler.pick(np.asarray(result))
                )
                if finish_reason := sequence.append(picked[0]):
                    self.scheduler.finish(sequence)
                tokens.append(_Token._make((request, *picked, finish_reason)))
        if is_damaged:
            misled = self.scheduler.retract(launched.number)
            if self._in_flight:
                self._in_flight.discarded.update(misled)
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
