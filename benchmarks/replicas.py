"""Three replicas against one, on the stand-in device of `host`, with 24 cores as on inf2.48xlarge.

The clients stream, and run on this machine too. Each line says where the processor's time went.
"""

import asyncio
import itertools
import os
import shutil
import subprocess
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import clients
from benchmarks.host import SAMPLING, timed_artifact, tiny_model
from benchmarks.workload import log_normal, sentences
from tests.servers import Server

ROWS = 64, 256  # clients for each replica
SETTLE_SECONDS, SECONDS = 5, 10


def run(options: Namespace) -> dict[str, Any]:
    if options.profile and not shutil.which("py-spy"):
        raise SystemExit("--profile needs py-spy: pip install py-spy")
    figures: dict[int, dict[str, Any]] = {rows: {} for rows in ROWS}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with timed_artifact(folder, tiny_model(folder), ROWS) as artifact:
            for count in 1, 3:
                flags = "--backend", "neuron", "--replicas", count
                with Server(artifact, *flags, STAND_IN_CORES=24) as server:
                    for rows in ROWS:
                        found = figures[rows][str(count)] = _under_load(server, count * rows)
                        print(f"{count} x {rows} clients: {found}", flush=True)
                    if count > 1 and options.profile:  # apart, since sampling slows the server
                        _under_load(server, count * ROWS[-1], options.profile)
    for rows, found in figures.items():
        found["ratio"] = round(found["3"]["tokens/s"] / found["1"]["tokens/s"], 2)
        print(f"{rows} clients each: three replicas give {found['ratio']} times the tokens/s")
    return {str(rows): found for rows, found in figures.items()}


def _under_load(server: Server, callers: int, profile: Path | None = None) -> dict[str, Any]:
    prose, lengths = sentences(), log_normal(1000, 96, limit=200)

    async def post(index: int) -> None:
        body = {"prompt": f"{callers} {index}. {prose[index % len(prose)]}"}
        body |= SAMPLING | {"max_tokens": lengths[index % len(lengths)]}
        await clients.stream(server.url, body)

    async def measure() -> dict[str, Any]:
        posting = asyncio.create_task(clients.in_turns(callers, post, itertools.count()))
        await asyncio.sleep(SETTLE_SECONDS)
        found = await asyncio.to_thread(_watch, server, profile)
        posting.cancel()
        with suppress(asyncio.CancelledError):
            await posting  # raises if a reply was bad
        return found

    found = asyncio.run(measure())
    server.wait_until_idle()
    return found


def _watch(server: Server, profile: Path | None) -> dict[str, Any]:
    front = psutil.Process(server.process.pid)
    groups = {"front": [front], "replicas": front.children(), "clients": [psutil.Process()]}

    def read() -> dict[str, float]:
        used = {k: sum(sum(p.cpu_times()[:2]) for p in group) for k, group in groups.items()}
        tokens = server.metric("generation_tokens_total")
        return used | {"tokens": tokens, "time": time.monotonic()}

    before = read()
    if profile:
        spy = ["py-spy", "record", "--subprocesses", "--nonblocking", "--gil", "--rate", "50"]
        spy += ["--pid", str(front.pid), "--duration", str(SECONDS), "--output", str(profile)]
        subprocess.run(spy, check=True)
    else:
        time.sleep(SECONDS)
    spent = {name: value - before[name] for name, value in read().items()}
    return {
        "tokens/s": round(spent["tokens"] / spent["time"]),
        "cores used": {name: round(spent[name] / spent["time"], 2) for name in groups},
        "cores": len(os.sched_getaffinity(0)),
    }
