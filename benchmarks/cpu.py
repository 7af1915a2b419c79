"""Granite on the CPU: ours, transformers and llama.cpp, taking turns within one run."""

import importlib.util
import json
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType

from benchmarks.workload import passages
from neuron_mixtral.checkpoint.opening import open_checkpoint
from neuron_mixtral.cli.tables import print_table
from tests.gguf_files import write_gguf
from tests.models import GRANITE
from tests.standins import ROOT

Ways = dict[str, list[tuple[object, ...]]]  # to start each contender; the first that works is used
ROUNDS = 5
# Rows, prompt tokens, new tokens.
WORKLOADS = {
    "decode, batch 1": (1, 8, 33),
    "decode, batch 8": (8, 8, 17),
    "prefill, 128": (1, 128, 1),
}
PAIRS = [
    ("ours, bfloat16", "transformers, bfloat16"),
    ("ours, bfloat16", "llama.cpp, F16"),
    ("ours, int8", "llama.cpp, Q8_0"),
]


class Contender:
    def __init__(self, *arguments: object) -> None:
        command = [sys.executable, "-m", "benchmarks.contenders", *map(str, arguments)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        )
        self.rates: dict[str, list[float]] = {workload: [] for workload in WORKLOADS}
        self.facts: dict[str, float] = {}

    def seconds(self, prompts: list[list[int]], count: int) -> float:
        print(json.dumps([prompts, count]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError(f"its process ended with status {self.process.wait()}")
        self.facts = json.loads(line)
        return self.facts["seconds"]

    def measure(self, workload: str, seed: int) -> None:
        rows, length, count = WORKLOADS[workload]
        time.sleep(0.3)  # the last contender's threads are still spinning
        first = self.seconds(passages([length] * rows, 2 * seed), 1)
        if count == 1:
            self.rates[workload].append(rows * length / first)
        else:
            whole = self.seconds(passages([length] * rows, 2 * seed + 1), count)
            self.rates[workload].append(rows * (count - 1) / (whole - first))


def run(options: Namespace) -> dict[str, Any]:
    has_peer = has_llama_cpp()
    wanted = {
        "ours, bfloat16": [("ours", GRANITE, "bfloat16")],
        "transformers, bfloat16": [("transformers", GRANITE, "bfloat16")],
        "llama.cpp, F16": llama_cpp_ways("F16") if has_peer else [],
        "ours, int8": [("ours", GRANITE, "int8")],
        "llama.cpp, Q8_0": llama_cpp_ways("Q8_0") if has_peer else [],
    }
    figures = compare(wanted, PAIRS, options.threads)
    if options.plot:
        _plot(figures["tokens a second"], options.plot)
    return figures


def compare(wanted: Ways, pairs: list[tuple[str, str]], threads: int) -> dict[str, Any]:
    contenders = _start(wanted)
    for round_ in range(ROUNDS):
        for index, workload in enumerate(WORKLOADS):
            for contender in contenders.values():
                contender.measure(workload, 1 + round_ * len(WORKLOADS) + index)
    for contender in contenders.values():
        contender.process.communicate()

    rates = {
        name: [statistics.median(found) for found in contender.rates.values()]
        for name, contender in contenders.items()
    }
    rows = [[name, *(f"{rate:.1f}" for rate in found)] for name, found in rates.items()]
    for ours, peer in pairs:
        if peer in rates:
            ratios = (a / b for a, b in zip(rates[ours], rates[peer], strict=True))
            rows.append([f"{ours} / {peer}", *(f"{ratio:.2f}x" for ratio in ratios)])
    print_table(f"Tokens/s on {threads} threads, median of {ROUNDS}", ["", *WORKLOADS], rows)
    memory = {
        name: (each.facts["peak"] - each.facts["imports"]) / each.facts["held"]
        for name, each in contenders.items()
        if "held" in each.facts
    }
    for name, ratio in memory.items():
        print(f"{name}: peak memory above the imports is {ratio:.2f}x weights and cache")
    return {"tokens a second": rates, "memory": memory}


def has_llama_cpp() -> bool:
    if not (found := importlib.util.find_spec("llama_cpp")):
        print("Skipping llama.cpp: pip install llama-cpp-python builds it")
    return found is not None


def llama_cpp_ways(kind: str) -> list[tuple[object, ...]]:
    return [("llama_cpp", granite_gguf(kind), way) for way in ("default", "plain")]


def _start(wanted: Ways) -> dict[str, Contender]:
    contenders = {}
    for name, ways in wanted.items():
        for arguments in ways:
            try:
                contender = Contender(*arguments)
                for rows, length, _ in WORKLOADS.values():
                    contender.seconds(passages([length] * rows, 0), 3)
                contenders[name] = contender
                break
            except ChildProcessError as fault:
                if arguments[-1] != "default":
                    raise
                print(f"{name}: {fault}, so it runs without its repacked weights")
    return contenders


def granite_gguf(kind: str) -> Path:
    """Quantised by the function that `llama-quantize` calls, and kept for the next run."""
    path = ROOT / "build" / f"granite-{kind}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    if kind == "F16":
        folder = open_checkpoint(GRANITE).tensors().files[0].parent
        return write_gguf(folder, partial, GGMLQuantizationType.F16).rename(path)
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(bytes(granite_gguf("F16")), bytes(partial), settings) == 0
    return partial.rename(path)


def _plot(rates: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.4), layout="constrained")
    colours = ["#d9622b" if name.startswith("ours") else "#8a94a0" for name in rates]
    panels = figure.subplots(1, len(WORKLOADS), sharey=True)
    for index, (panel, workload) in enumerate(zip(panels, WORKLOADS, strict=True)):
        bars = panel.barh(list(rates), [found[index] for found in rates.values()], color=colours)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(title=workload, xlabel="tokens/s, measured", xticks=[], xmargin=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
