#!/usr/bin/env python
"""Starts `serve` on loopback and loads it with good, malformed and disconnecting clients.

Exits with status 1 on a 5xx, a lost or crossed answer, a leaked slot, growing memory or a late
/ping. With no SOURCE it serves a small random Mixtral with the real tokenizer.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import clients
from benchmarks.workload import sentences
from tests import models
from tests.servers import Server, events

DISTINCT = 120
MALFORMED = [b"{", b"[" * 5000, b"\xff\xfe\x00", b'{"inputs": 7}', b'{"prompt": "\\ud800"}', b""]
MALFORMED += [b'{"prompt": "a", "top_p": NaN}', b'{"messages": [{}]}', b'{"prompt": [-1]}']
GROWTH_ALLOWED = 1.05
PING_SECONDS = 2  # SageMaker's limit


def body_of(index: int, stream: bool) -> dict[str, Any]:
    text, count = f"{index}. {sentences()[index % 100]}", 4 + index % 29
    sampling = {"seed": index, "temperature": 0.9}
    parameters = {"max_new_tokens": count, "return_full_text": False, **sampling}
    return [
        {"inputs": text, "parameters": parameters},
        {"prompt": text, "max_tokens": count, **sampling},
        {"messages": [{"role": "user", "content": text}], "max_tokens": count, **sampling},
    ][index % 3] | {"stream": stream}


def text_of(event: Any) -> str:
    if isinstance(event, list):
        return event[0]["generated_text"]
    if "token" in event:
        return event["token"]["text"]
    [choice] = event["choices"]
    return (
        choice["text"]
        if "text" in choice
        else (choice.get("delta") or choice["message"])["content"]
    )


async def load(server: Server, requests: int, count: int) -> dict[str, Any]:
    async def ask(index: int, stream: bool) -> tuple[int, str]:
        status, data = await clients.fetch(server.url, body_of(index, stream))
        return status, "".join(map(text_of, events(data))) if status == 200 else ""

    solo = [await ask(index, False) for index in range(DISTINCT)]
    assert {status for status, _ in solo} == {200}
    outcomes, memory, pings = Counter[str](), [], []

    async def one(number: int) -> None:
        generator = random.Random(number)
        index, stream = generator.randrange(DISTINCT), generator.random() < 0.5
        if number % 10 == 3:
            status, _ = await clients.fetch(server.url, generator.choice(MALFORMED))
            outcomes["refused" if 400 <= status < 500 else f"wrong: {status}"] += 1
        elif number % 10 == 7:
            endless = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": stream}
            _, writer = await clients.send(server.url, json.dumps(endless).encode())
            await asyncio.sleep(generator.random() * 0.5)
            writer.transport.abort()
            outcomes["disconnected"] += 1
        else:
            found = await ask(index, stream)
            outcomes["as when alone" if found == solo[index] else f"wrong: {found[0]}"] += 1
        if number % (requests // 4) == requests // 4 - 1:
            memory.append(round(server.metric("process_resident_memory_bytes") / 1e6))

    async def ping() -> None:
        while True:
            began = time.monotonic()
            status, _ = await clients.fetch(server.url, None, "/ping")
            pings.append(time.monotonic() - began if status == 200 else float("inf"))
            await asyncio.sleep(0.05)

    pinging = asyncio.create_task(ping())
    await clients.in_turns(count, one, range(requests))
    assert not pinging.done(), pinging.exception()
    server.wait_until_idle()  # or else a slot has leaked
    return {
        "outcomes": dict(outcomes),
        "5xx in the log": sum(line["status"] >= 500 for line in server.log),
        "MB at each quarter": memory,
        "slowest ping, s": round(max(pings), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.source is None:
            models.add_mixtral_tokenizer(models.random_model(Path(folder), vocab_size=32000).path)
        with Server(options.source or folder, "--batch-size", 8, "--max-length", 512) as server:
            found = asyncio.run(load(server, options.requests, options.clients))
    print(json.dumps(found))
    memory = found["MB at each quarter"]
    sys.exit(
        any(outcome.startswith("wrong") for outcome in found["outcomes"])
        or found["5xx in the log"] > 0
        or memory[-1] > GROWTH_ALLOWED * memory[0]
        or found["slowest ping, s"] > PING_SECONDS
    )


if __name__ == "__main__":
    main()
