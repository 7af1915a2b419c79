"""The same requests to Granite through `serve`, streamed, and through the Python API."""

import asyncio
import time
from argparse import Namespace

from benchmarks import clients
from benchmarks.workload import log_normal, passages
from neuron_mixtral import NeuronMixtral, SamplingParams
from tests.models import GRANITE
from tests.servers import Server, events

ROUNDS = 3


def run(_: Namespace) -> dict[str, float]:
    counts, seconds = log_normal(24, 24, limit=64), {"api": 0.0, "http": 0.0}
    params = [SamplingParams(max_new_tokens=count, ignore_eos=True) for count in counts]

    async def post(prompt: list[int], count: int) -> str:
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        _, data = await clients.fetch(server.url, body | {"stream": True})
        return "".join(event["choices"][0]["text"] for event in events(data))

    async def post_all(prompts: list[list[int]]) -> list[str]:
        return await asyncio.gather(*map(post, prompts, counts))

    with (
        NeuronMixtral.from_pretrained(GRANITE, backend="torch", batch_size=8) as model,
        Server(GRANITE, "--backend", "torch", "--batch-size", 8) as server,
    ):
        for round_ in range(ROUNDS):
            prompts, began = passages(log_normal(24, 16, 1, limit=64), round_), time.perf_counter()
            direct = [done.text for done in model.generate(prompts, params=params)]
            between = time.perf_counter()
            assert asyncio.run(post_all(prompts)) == direct
            seconds["api"] += between - began
            seconds["http"] += time.perf_counter() - between
    api, http = (ROUNDS * sum(counts) / each for each in seconds.values())
    print(f"Python API {api:.1f} tokens/s, HTTP {http:.1f}: {http / api:.2f}x")
    return {"api": api, "http": http}
