"""The bridge between the event loop and the engine's thread, and the server's state."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from neuron_mixtral.core.completion import Piece
from neuron_mixtral.engine.request import Event, Request
from neuron_mixtral.engine.worker import Worker
from neuron_mixtral.errors import NeuronMixtralError, RequestError
from neuron_mixtral.serving.call import Call, Served
from neuron_mixtral.serving.metrics import Metrics
from neuron_mixtral.serving.settings import ServerSettings


class Refusal(NeuronMixtralError):
    """An error with an HTTP status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Model:
    worker: Worker
    served: Served
    slots: int


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.model: Model | None = None  # once it is loaded and warm
        self.draining = False
        self.open_exchanges = 0
        self._outbox: deque[tuple[asyncio.Queue, int, Event]] = deque()
        self._wake_pending = False

    def available(self) -> Model:
        if self.model is None:
            raise Refusal(503, "the model is still loading")
        if self.model.worker.failure:
            raise Refusal(503, str(self.model.worker.failure))
        if self.draining:
            raise Refusal(503, "the server is shutting down")
        return self.model

    def require_room(self, sequences: int) -> None:
        assert self.model
        capacity = self.model.slots + self.settings.max_queue
        if sequences > capacity:
            raise RequestError(f"{sequences} answers are more than the {capacity} that can wait")
        if self.model.worker.unfinished + sequences > capacity:
            raise Refusal(429, f"the queue is full: {self.settings.max_queue} requests can wait")

    async def complete(self, call: Call, deadline: float | None) -> None:
        """Fill in `call.pieces`, until the answers end or the loop's clock reaches `deadline`."""
        try:
            async with asyncio.timeout_at(deadline):
                with self.running(call) as updates:
                    async for _ in updates:
                        pass
        except TimeoutError:
            if not any(call.pieces):  # an empty answer would hide the overload
                raise Refusal(429, "the deadline passed before the first token") from None

    @contextmanager
    def running(self, call: Call) -> Iterator[AsyncIterator[int]]:
        """Gives the index of each request that has a new piece. Leaving frees the slots."""
        assert self.model
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event]]()
        indices = {request: index for index, request in enumerate(call.requests)}

        def listen(request: Request, event: Event) -> None:
            # One wake-up for a whole step: each is a system call that gives up the GIL.
            self._outbox.append((inbox, indices[request], event))
            if not self._wake_pending:
                self._wake_pending = True
                loop.call_soon_threadsafe(self._distribute)

        try:
            self.model.worker.submit(call.requests, listen)
            self.metrics.prompt_tokens.inc(sum(len(request.prompt) for request in call.requests))
            yield self._updates(call, inbox)
        finally:
            self.model.worker.cancel(call.requests)

    def _distribute(self) -> None:
        self._wake_pending = False
        while self._outbox:
            inbox, index, event = self._outbox.popleft()
            inbox.put_nowait((index, event))

    async def _updates(self, call: Call, inbox: asyncio.Queue) -> AsyncIterator[int]:
        metrics, unfinished = self.metrics, len(call.requests)
        latest = [time.monotonic()] * unfinished
        while unfinished:
            index, event = await inbox.get()
            if not isinstance(event, Piece):
                raise Refusal(503 if self.draining else 500, str(event))
            now, pieces = time.monotonic(), call.pieces[index]
            (metrics.between_tokens if pieces else metrics.first_token).observe(now - latest[index])
            metrics.generation_tokens.inc()
            latest[index] = now
            pieces.append(event)
            unfinished -= event.finish_reason is not None
            yield index
