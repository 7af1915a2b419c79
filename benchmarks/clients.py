"""A small asynchronous HTTP client. On two cores, a heavier one would be what is measured."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
JSON, JSON_LINES = "application/json", "application/jsonlines"


async def send(url: str, body: bytes | None, path: str = "/invocations", kind: str = JSON) -> Any:
    """Gives the connection's reader and writer. HTTP/1.0, so a reply ends with its connection."""
    host, port = url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.0\r\nContent-Type: {kind}\r\n"
    writer.write(f"{head}Content-Length: {len(body or b'')}\r\n\r\n".encode() + (body or b""))
    return reader, writer


async def fetch(
    url: str, body: Any, path: str = "/invocations", kind: str = JSON
) -> tuple[int, bytes]:
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    reader, writer = await send(url, data, path, kind)
    head, _, content = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    return int(head.split()[1]), content


async def stream(url: str, body: dict[str, Any]) -> None:
    """Read a completion's stream to its end, which must not be an error."""
    _, reply = await fetch(url, body | {"stream": True})
    assert reply.endswith(b"[DONE]\n\n") and b'data: {"error"' not in reply, reply[-300:]


async def abandon(url: str, body: bytes, seconds: float) -> None:
    """Send a whole request, and hang up without reading."""
    _, writer = await send(url, body)
    await asyncio.sleep(seconds)
    writer.close()
    await writer.wait_closed()


async def in_turns(clients: int, work: Callable[[T], Awaitable[None]], jobs: Iterable[T]) -> None:
    """Each client takes the next job as soon as it has finished one."""
    remaining = iter(jobs)

    async def client() -> None:
        for job in remaining:
            await work(job)

    await asyncio.gather(*(client() for _ in range(clients)))
