"""One request over HTTP, from its first byte to its log line."""

import asyncio
import hmac
import json
import logging
import time
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from neuron_mixtral.errors import BackendError, RequestError
from neuron_mixtral.serving import offload, wire
from neuron_mixtral.serving.admission import Claim, Refusal
from neuron_mixtral.serving.call import Call, Served, Tally
from neuron_mixtral.serving.json_lines import Lines
from neuron_mixtral.serving.service import Service

log = logging.getLogger(__name__)
request_log = logging.getLogger("neuron_mixtral.requests")

JSON_LINES = "application/jsonlines"
_LINES_TYPES = (JSON_LINES, "application/jsonl", "application/x-jsonlines", "application/x-ndjson")
_SMALL_BYTES = 2**16  # a larger body needs a place in the queue even to be read and parsed
_DISCONNECTED = 499  # for the log only

Route = Callable[[dict[str, Any]], type[Call]]  # picks the dialect for a body


class Exchange:
    def __init__(
        self, service: Service, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.service, self.settings, self.route = service, service.settings, route
        self.http, self.send = Request(scope, receive), send
        self.kind = route({})  # until the body has been read
        self.call: Call | None = None
        self.tally = Tally()
        self.status, self.is_streaming = _DISCONNECTED, False
        self.began = time.monotonic()
        seconds = self.settings.deadline
        self.deadline = None if seconds is None else asyncio.get_running_loop().time() + seconds

    async def run(self) -> None:
        self.service.open_exchanges += 1
        try:
            with suppress(ClientDisconnect):
                try:
                    await self._serve()
                except ClientDisconnect:
                    raise
                except Exception as fault:
                    await self._fail(*self._status_of(fault))
        finally:
            self.service.open_exchanges -= 1
            self._log()

    async def _serve(self) -> None:
        require_key(self.settings.api_key, self.http)
        model = self.service.available()
        claim = Claim(model.places, self.settings.max_reply_bytes)
        try:
            data = await self._body(claim)
            await self._until_disconnected(self._answer(model.served, claim, data))
        finally:
            claim.release()

    async def _body(self, claim: Claim) -> bytes:
        limit, seconds = self.settings.max_body_bytes, self.settings.client_timeout
        too_large = f"the body is larger than {limit} bytes"
        if int(self.http.headers.get("content-length", 0)) > limit:
            raise Refusal(413, too_large)
        chunks, size, clock = [], 0, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(seconds) as patience:
                async for chunk in self.http.stream():
                    patience.reschedule(clock() + seconds)
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > limit:
                        raise Refusal(413, too_large)
                    if size > _SMALL_BYTES:
                        claim.require(1)
        except TimeoutError:
            raise Refusal(408, f"no more of the body came for {seconds:g} s") from None
        return b"".join(chunks)

    async def _until_disconnected(self, answering: Coroutine[Any, Any, None]) -> None:
        work = asyncio.create_task(answering)
        gone = asyncio.ensure_future(self.http.receive())  # all that can follow is a disconnect
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
        try:
            await asyncio.wait([work])
            with suppress(asyncio.CancelledError):
                work.result()
        finally:
            del work  # its error refers to this frame, and that cycle would keep the whole body

    async def _answer(self, served: Served, claim: Claim, data: bytes) -> None:
        content_type = self.http.headers.get("content-type", "").partition(";")[0]
        if content_type.strip().lower() in _LINES_TYPES:
            lines = Lines(self.service, claim, self.tally, self.route, self.deadline)
            await self._respond(200, await lines.answer(data), JSON_LINES)
        else:
            self.call = call = await self._read(served, claim, data)
            if call.streams:
                await self._stream(call, claim)
            else:
                await self._respond(200, await self.service.complete(call, claim, self.deadline))
        claim.release()  # at once, as the client's next request may already have arrived

    async def _read(self, served: Served, claim: Claim, data: bytes) -> Call:
        size = len(data)
        try:
            # A small body is parsed here and now, so that even a 429 is in its dialect.
            body = await offload.run(size if size > _SMALL_BYTES else 0, wire.parse_object, data)
        except RequestError as fault:
            raise Refusal(424 if self.kind.dialect == "lmi" else 400, str(fault)) from None
        self.kind = self.route(body)
        claim.require(1)
        call = self.kind(served)
        await offload.run(size, call.read, body)
        claim.require(call.count)
        await call.prepare_aside(size)
        return call

    async def _stream(self, call: Call, claim: Claim) -> None:
        media_type = "text/event-stream" if call.is_sse else JSON_LINES
        headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache")]
        with self.service.running(call, claim) as updates:
            await self._send("start", status=200, headers=headers)
            self.is_streaming = True
            async for index in updates:
                data = await call.newest_frames(index)
                claim.forget(call.drop_alternatives(index))
                if data:
                    await self._send("body", body=data, more_body=True)
        await self._end(200, call.frame(call.closing_events()) + call.stream_end)

    async def _fail(self, status: int, message: str) -> None:
        if self.call and self.is_streaming:
            await self._end(status, self.call.frame([self.call.stream_error(status, message)]))
        else:
            await self._respond(status, wire.encode_line(self.kind.error(status, message)))

    async def _respond(
        self, status: int, chunks: list[bytes], media_type: str = "application/json"
    ) -> None:
        length = b"%d" % sum(map(len, chunks))
        headers = [(b"content-length", length), (b"content-type", media_type.encode())]
        await self._send("start", status=status, headers=headers)
        for chunk in chunks[:-1]:
            await self._send("body", body=chunk, more_body=True)
            await asyncio.sleep(0)  # sending does not yield while the client keeps up
        await self._end(status, b"".join(chunks[-1:]))

    async def _end(self, status: int, data: bytes) -> None:
        await self._send("body", body=data)
        self.status = status

    async def _send(self, part: str, **message: Any) -> None:
        """A client that stops reading counts as gone, or it would keep its places for ever."""
        try:
            async with asyncio.timeout(self.settings.client_timeout):
                await self.send({"type": f"http.response.{part}", **message})
        except TimeoutError:
            raise ClientDisconnect from None

    def _status_of(self, fault: Exception) -> tuple[int, str]:
        if isinstance(fault, Refusal):
            return fault.status, str(fault)
        if isinstance(fault, RequestError) and self.service.model:
            return self.kind.refusal(fault, self.service.model.served)
        if isinstance(fault, BackendError):
            return 503, str(fault)
        # The exception's own message is left out, as it may quote the prompt.
        frames = "".join(traceback.format_tb(fault.__traceback__))
        log.error("A request failed with %s at\n%s", type(fault).__name__, frames)
        return 500, "the server failed on this request; its log has the details"

    def _log(self) -> None:
        """Counts only: an error's message may quote the prompt."""
        seconds, metrics = time.monotonic() - self.began, self.service.metrics
        metrics.requests.labels(self.status).inc()
        if self.status == 200:
            metrics.latency.observe(seconds)
        if self.call:
            self.tally.add(self.call)
        record = {
            "time": round(time.time(), 3),
            "id": self.http.headers.get("x-amzn-sagemaker-inference-id", "")[:64] or None,
            "path": self.http.scope["path"],
            "dialect": self.kind.dialect,
            "status": self.status,
            "stream": self.is_streaming,
            **asdict(self.tally),
            "seconds": round(seconds, 4),
        }
        request_log.info(json.dumps(record))


def require_key(key: str | None, http: Request) -> None:
    if key is None:
        return
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    expected = key.encode(errors="surrogateescape")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), expected):
        raise Refusal(401, "send the API key as: Authorization: Bearer KEY")
