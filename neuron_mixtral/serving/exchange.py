"""One generation request over HTTP, from its first byte to its log line."""

import asyncio
import hmac
import json
import logging
import time
import traceback
from collections.abc import Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from neuron_mixtral.errors import BackendError, RequestError
from neuron_mixtral.serving.body import parse_object
from neuron_mixtral.serving.call import Call, Served, encode_json
from neuron_mixtral.serving.openai import ChatCall, CompletionCall
from neuron_mixtral.serving.service import Refusal, Service
from neuron_mixtral.serving.tgi import DIALECTS
from neuron_mixtral.text.lines import numbered_lines

log = logging.getLogger(__name__)
request_log = logging.getLogger("neuron_mixtral.requests")

JSON_LINES = "application/jsonlines"
_LINES_TYPES = (JSON_LINES, "application/jsonl", "application/x-jsonlines", "application/x-ndjson")
_INLINE_BYTES = 2048  # a larger body is parsed on another thread, so that /ping never waits
_MAX_LINES = 20_000  # each costs memory until the last is answered
_DISCONNECTED = 499  # for the log only


class Exchange:
    def __init__(
        self, service: Service, route: type[Call] | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """With no `route`, the body chooses the dialect."""
        self.service, self.settings, self.route = service, service.settings, route
        self.http, self.send = Request(scope, receive), send
        self.kind: type[Call] = route or DIALECTS[self.settings.dialect]
        self.calls: list[Call] = []
        self.status, self.is_streaming = _DISCONNECTED, False
        self.began = time.monotonic()
        seconds = self.settings.deadline
        self.deadline = None if seconds is None else asyncio.get_running_loop().time() + seconds

    async def run(self) -> None:
        self.service.open_exchanges += 1
        try:
            try:
                require_key(self.settings.api_key, self.http)
                served = self.service.available().served
                await self._until_disconnected(served, await self._body())
            except ClientDisconnect:
                pass
            except Exception as fault:
                await self._fail(*_status_of(self.kind, fault))
        finally:
            self.service.open_exchanges -= 1
            self._log()

    async def _body(self) -> bytes:
        limit, body = self.settings.max_body_bytes, bytearray()
        too_large = Refusal(413, f"the body is larger than {limit} bytes")
        if int(self.http.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in self.http.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def _until_disconnected(self, served: Served, body: bytes) -> None:
        content_type = self.http.headers.get("content-type", "").partition(";")[0]
        is_lines = content_type.strip().lower() in _LINES_TYPES
        work = asyncio.create_task((self._lines if is_lines else self._single)(served, body))
        gone = asyncio.ensure_future(self.http.receive())  # all that can follow is a disconnect
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    def _choose(self, body: dict[str, Any]) -> type[Call]:
        by_key = {"messages": ChatCall, "prompt": CompletionCall}
        found = (kind for key, kind in by_key.items() if key in body and "inputs" not in body)
        return self.route or next(found, DIALECTS[self.settings.dialect])

    async def _single(self, served: Served, data: bytes) -> None:
        try:
            body = await _in_proportion(len(data), parse_object, data)
        except RequestError as fault:
            raise Refusal(424 if self.kind.dialect == "lmi" else 400, str(fault)) from None
        self.kind = self._choose(body)
        call = self.kind(served)
        await _in_proportion(len(data), call.parse, body)
        self.service.require_room(len(call.requests))
        self.calls.append(call)
        if call.streams:
            await self._stream(call)
        else:
            await self.service.complete(call, self.deadline)
            await self._respond(200, encode_json(call.reply()) + b"\n")

    async def _stream(self, call: Call) -> None:
        media_type = "text/event-stream" if call.is_sse else JSON_LINES
        headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache")]
        with self.service.running(call) as updates:
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
            self.is_streaming = True
            async for index in updates:
                if data := call.frame(call.events(index)):
                    await self.send({"type": "http.response.body", "body": data, "more_body": True})
        await self._end_stream(200, call.frame(call.closing_events()) + call.stream_end)

    async def _lines(self, served: Served, data: bytes) -> None:
        """A line out for each line in. No more run than there are slots, to be fair."""
        if max(data.count(b"\n"), data.count(b"\r")) > _MAX_LINES:
            raise Refusal(413, f"the body has more than {_MAX_LINES} lines")
        lines = await _in_proportion(len(data), numbered_lines, data, "the body", False)
        assert self.service.model
        at_once = min(len(lines), self.service.model.slots)
        self.service.require_room(at_once)
        replies, remaining = [b""] * len(lines), enumerate(lines)

        async def work() -> None:
            for index, (_, line) in remaining:
                replies[index] = encode_json(await self._line(served, line)) + b"\n"
                await asyncio.sleep(0)  # a run of bad lines never waits for anything else

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(at_once):
                    group.create_task(work())
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None
        await self._respond(200, b"".join(replies), JSON_LINES)

    async def _line(self, served: Served, line: str) -> Any:
        kind = self.kind
        try:
            body = await _in_proportion(len(line), parse_object, line)
            kind = self._choose(body)
            call = kind(served)
            await _in_proportion(len(line), call.parse, body)
            if call.streams:
                raise RequestError("stream is not supported in a JSON Lines body")
            self.calls.append(call)
            await self.service.complete(call, self.deadline)
            return call.reply()
        except (RequestError, Refusal) as fault:
            if self.service.model and self.service.model.worker.failure:
                raise  # not this line's fault: the whole body should be tried again
            return kind.error(*_status_of(kind, fault))

    async def _fail(self, status: int, message: str) -> None:
        if self.is_streaming:
            call = self.calls[0]
            await self._end_stream(status, call.frame([call.stream_error(status, message)]))
        else:
            await self._respond(status, encode_json(self.kind.error(status, message)) + b"\n")

    async def _end_stream(self, status: int, data: bytes) -> None:
        self.status = status
        await self.send({"type": "http.response.body", "body": data})

    async def _respond(
        self, status: int, data: bytes, media_type: str = "application/json"
    ) -> None:
        self.status = status
        response = Response(data, status, media_type=media_type)
        await response(self.http.scope, self.http.receive, self.send)

    def _log(self) -> None:
        """Counts only: an error's message may quote the prompt."""
        seconds, metrics = time.monotonic() - self.began, self.service.metrics
        metrics.requests.labels(self.status).inc()
        if self.status == 200:
            metrics.latency.observe(seconds)
        answers = [pieces for call in self.calls for pieces in call.pieces]
        record = {
            "time": round(time.time(), 3),
            "id": self.http.headers.get("x-amzn-sagemaker-inference-id", "")[:64] or None,
            "path": self.http.scope["path"],
            "dialect": self.kind.dialect,
            "status": self.status,
            "stream": self.is_streaming,
            "prompt_tokens": sum(len(r.prompt) for call in self.calls for r in call.requests),
            "new_tokens": sum(map(len, answers)),
            "cut_short": not all(pieces and pieces[-1].finish_reason for pieces in answers),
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


def _status_of(kind: type[Call], fault: Exception) -> tuple[int, str]:
    if isinstance(fault, Refusal):
        return fault.status, str(fault)
    if isinstance(fault, RequestError):
        return kind.invalid_status, str(fault)
    if isinstance(fault, BackendError):
        return 503, str(fault)
    # The exception's own message is left out, as it may quote the prompt.
    frames = "".join(traceback.format_tb(fault.__traceback__))
    log.error("A request failed with %s at\n%s", type(fault).__name__, frames)
    return 500, "the server failed on this request; its log has the details"


async def _in_proportion(size: int, function: Callable[..., Any], *arguments: Any) -> Any:
    if size <= _INLINE_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)
