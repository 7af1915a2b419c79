"""The bridge between the event loop and the engine's thread, and the server's state."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from neuron_mixtral.core.completion import Piece
from neuron_mixtral.engine.request import Event, Request
from neuron_mixtral.engine.worker import Worker
from neuron_mixtral.errors import NeuronMixtralError, RequestError
from neuron_mixtral.serving import offload, wire
from neuron_mixtral.serving.admission import Claim, Places, Refusal
from neuron_mixtral.serving.call import ENTRY_BYTES, MAX_SEQUENCES, Call, Served, scores_size
from neuron_mixtral.serving.metrics import Metrics
from neuron_mixtral.serving.settings import DEFAULT_QUEUE, ServerSettings

if TYPE_CHECKING:
    from neuron_mixtral.engine.session import Session

_PIECES_A_TURN = 16  # of one call, before the event loop serves the others


@dataclass(frozen=True)
class Model:
    worker: Worker
    served: Served
    slots: int  # answers that can run at once
    places: Places

    @staticmethod
    def of(session: "Session", settings: ServerSettings, name: str) -> "Model":
        name, slots = settings.model_name or name, session.worker.engine.scheduler.seats
        served = Served(session.prompts, name, settings.max_prompt_tokens, settings.lmi_streaming)
        queue = max(DEFAULT_QUEUE, 2 * slots) if settings.max_queue is None else settings.max_queue
        return Model(session.worker, served, slots, Places(slots, queue))


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.model: Model | None = None  # once it is loaded and warm
        self.draining = False
        self.open_exchanges = 0
        self._outbox: deque[tuple[Callable[[Request, Event], None], Request, Event]] = deque()
        self._wake_pending = False

    def available(self) -> Model:
        if self.model is None:
            raise Refusal(503, "the model is still loading")
        if self.model.worker.failure:
            raise Refusal(503, str(self.model.worker.failure))
        if self.draining:
            raise Refusal(503, "the server is shutting down")
        return self.model

    async def complete(
        self, call: Call, claim: Claim, deadline: float | None, width: int = MAX_SEQUENCES
    ) -> list[bytes]:
        """The reply, once its answers end or the loop's clock reaches `deadline`.

        The engine gets `width` of the answers at a time.
        """
        try:
            async with asyncio.timeout_at(deadline):
                for start in range(0, len(call.requests), width):
                    with self.running(call, claim, slice(start, start + width)) as updates:
                        async for _ in updates:
                            pass
        except TimeoutError:
            if not any(call.pieces):  # an empty answer would hide the overload
                raise Refusal(429, "the deadline passed before the first token") from None
        return await offload.run(call.reply_size, lambda: wire.encode_line(call.reply()))

    @contextmanager
    def running(
        self, call: Call, claim: Claim, part: slice = slice(None)
    ) -> Iterator[AsyncIterator[int]]:
        """Gives the index of each request that has a new piece. Leaving frees their pages."""
        assert self.model
        worker, requests = self.model.worker, call.requests[part]
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event]]()
        indices = {request: index for index, request in enumerate(call.requests)}

        def receive(request: Request, event: Event) -> None:
            # Counted on arrival, since the reader of the inbox may be stuck on a slow client.
            if isinstance(event, Piece):
                size = ENTRY_BYTES * (1 + len(event.top_logprobs or ()))
                call.kept_bytes += size
                try:
                    claim.keep(size)
                except Refusal as refusal:
                    worker.cancel(requests)
                    event = refusal
            inbox.put_nowait((indices[request], event))

        def listen(request: Request, event: Event) -> None:
            # One wake-up for a whole step: each is a system call that gives up the GIL.
            self._outbox.append((receive, request, event))
            if not self._wake_pending:
                self._wake_pending = True
                loop.call_soon_threadsafe(self._distribute)

        scores = sum(map(scores_size, requests))
        call.kept_bytes += scores
        claim.keep(scores)
        try:
            worker.submit(requests, listen)
            self.metrics.prompt_tokens.inc(sum(len(request.prompt) for request in requests))
            yield self._updates(call, inbox, len(requests))
        finally:
            worker.cancel(requests)

    def _distribute(self) -> None:
        self._wake_pending = False
        for _ in range(len(self._outbox)):
            receive, request, event = self._outbox.popleft()
            receive(request, event)

    async def _updates(
        self, call: Call, inbox: asyncio.Queue, unfinished: int
    ) -> AsyncIterator[int]:
        metrics, latest = self.metrics, [time.monotonic()] * len(call.requests)
        taken = 0
        while unfinished:
            if (taken := taken + 1) % _PIECES_A_TURN == 0:
                await asyncio.sleep(0)  # `get` does not yield while there is a backlog
            index, event = await inbox.get()
            if isinstance(event, Refusal):
                raise event
            if isinstance(event, RequestError):  # a grammar that could not go on
                raise Refusal(call.invalid_status, str(event))
            if isinstance(event, NeuronMixtralError):
                raise Refusal(503 if self.draining else 500, str(event))
            now, pieces = time.monotonic(), call.pieces[index]
            (metrics.between_tokens if pieces else metrics.first_token).observe(now - latest[index])
            metrics.generation_tokens.inc()
            latest[index] = now
            pieces.append(event)
            unfinished -= event.finish_reason is not None
            yield index
