"""Does the host keep a device busy?

The `neuron` backend drives the stand-in runtime, which waits out 8x7B's modelled time for each
step. The host's work does not depend on the size of the weights, so these are tiny; the ranks,
batch, vocabulary and tokenizer are the real ones.
"""

import asyncio
import gc
import json
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import clients
from benchmarks.graphs import plan_8x7b
from benchmarks.workload import log_normal, sentences
from neuron_mixtral import NeuronMixtral, SamplingParams
from neuron_mixtral.checkpoint.opening import open_checkpoint
from neuron_mixtral.core.settings import Settings
from neuron_mixtral.engine.prompts import Prompts
from tests import commands, models, standins
from tests.servers import Server
from tests.standins.runner import InstantRunner, drain, make_engine, submit

BATCH, CLIENTS = 32, 40
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "stop": ["\n\nUser:"]}


def run(_: Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = models.random_model(folder / "model", vocab_size=32000, num_hidden_layers=1).path
        models.add_mixtral_tokenizer(source)
        figures = _busy_shares(folder, source) | _scaling(source)
    steps = {batching: _steps(batching) for batching in ("continuous", "static")}
    ratio = steps["continuous"] / steps["static"]
    print(f"256 requests over 8 slots: {steps} steps, a ratio of {ratio:.2f}")
    return figures | {"steps": steps}


def _busy_shares(folder: Path, source: Path) -> dict[str, float]:
    graphs = plan_8x7b("--batch-size", str(BATCH), "--json").records()[0]["graphs"]
    seconds = {f"{graph['batch']},{graph['width']}": graph["seconds"] for graph in graphs}
    trace, artifact = folder / "trace", folder / "artifact"
    jobs = list(zip(sentences() * 2, log_normal(128, 96, limit=200), strict=False))

    def busy_share(what: str, work: Callable[[], object]) -> float:
        skipped = len(trace.read_text().splitlines())
        work()
        steps = [
            tuple(map(float, line.split())) for line in trace.read_text().splitlines()[skipped:]
        ]
        busy, span = sum(end - began for began, end in steps), steps[-1][1] - steps[0][0]
        gap = (span - busy) / (len(steps) - 1) * 1e3
        print(f"{what}: the stand-in device is busy {busy / span:.1%}; {gap:.2f} ms between steps")
        return busy / span

    def stream(job: tuple[str, int]) -> None:
        assert len(list(model.stream(job[0], max_new_tokens=job[1], **SAMPLING))) == job[1]

    async def post(job: tuple[str, int]) -> None:
        body = {"prompt": job[0], "max_tokens": job[1], "stream": True, **SAMPLING}
        assert (await clients.fetch(server.url, body))[1].endswith(b"[DONE]\n\n")

    timed = {"STAND_IN_SECONDS": json.dumps(seconds), "STAND_IN_TRACE": str(trace)}
    with mock.patch.dict(os.environ, standins.install(folder) | timed):
        flags = "--target", "inf2", "--tp-degree", 8, "--batch-size", BATCH, "--cache-dir", folder
        assert commands.run("compile", source, "--output", artifact, *flags).status == 0
        with (
            NeuronMixtral.from_pretrained(artifact, backend="neuron") as model,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            api = busy_share("Python API", lambda: list(pool.map(stream, jobs)))
        with Server(artifact, "--backend", "neuron") as server:
            http = busy_share("serve", lambda: asyncio.run(clients.in_turns(CLIENTS, post, jobs)))
    return {"busy through the API": api, "busy through serve": http}


def _scaling(source: Path) -> dict[str, float]:
    checkpoint, shape = open_checkpoint(source), Settings((8,), (32768,))
    prompts = Prompts(checkpoint.config, checkpoint.tokenizer(), shape.positions)

    def microseconds(requests: int, length: int) -> float:
        engine = make_engine(runner := InstantRunner(shape), shape)
        runner.steps = mock.Mock(append=id)  # keeping them would be what grows
        params = SamplingParams(max_new_tokens=length, **SAMPLING)
        for index in range(requests):
            engine.add(prompts.request([index + 3] * length, params))
        gc.collect()
        began = time.perf_counter()
        drain(engine)
        return (time.perf_counter() - began) / (requests * length) * 1e6

    sizes = {"128 requests of 200": (128, 200), "ten times the queue": (1280, 200)}
    sizes["ten times the text"] = 128, 2000
    figures = {what: min(microseconds(*size) for _ in range(3)) for what, size in sizes.items()}
    print("Host microseconds a token:", ", ".join(f"{k}: {v:.1f}" for k, v in figures.items()))
    return figures


def _steps(batching: str) -> int:
    shape = Settings((8,), (4096,))
    engine = make_engine(InstantRunner(shape), shape, batching)
    for index, count in enumerate(log_normal(256, 32)):
        submit(engine, [index + 1] * 20, count, 4096)
    return drain(engine)
