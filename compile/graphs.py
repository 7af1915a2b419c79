"""Programs to graphs on disk, doing only the work that the cache has not seen."""

import functools
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import psutil

from neuron_mixtral.compile import hlo
from neuron_mixtral.compile.cache import Cache, key_of
from neuron_mixtral.compile.lowering import Lowerer, tracer_version
from neuron_mixtral.compile.neuronx_cc import Compiler
from neuron_mixtral.compile.source_key import source_key
from neuron_mixtral.core import progress
from neuron_mixtral.core.graph import Graph, Program, TensorSpec
from neuron_mixtral.core.hardware import GIB

log = logging.getLogger(__name__)


def lower_all(programs: Sequence[Program], cache: Cache) -> list[Graph]:
    graphs: list[Graph] = []
    fresh: list[Program] = []
    code = functools.cache(partial(source_key, Path(str(resources.files("neuron_mixtral")))))

    def build(program: Program, folder: Path) -> dict[str, Any]:
        log.info("Lowering graph %s (%d/%d)", program.name, len(graphs) + 1, len(programs))
        lowered = lowerer.lower(program)
        (folder / "graph.hlo").write_bytes(lowered.hlo)
        fresh.append(program)
        return {
            "graph": program.name,
            "ranks": program.ranks,
            "inputs": lowered.inputs,
            "outputs": lowered.outputs,
            "specs": dict(
                zip([*lowered.inputs, *lowered.outputs], hlo.signature(lowered.hlo), strict=True)
            ),
        }

    with closing(Lowerer()) as lowerer:
        for program in programs:
            key = key_of(repr(program), code(type(program).__module__), tracer_version())
            entry = cache.obtain("hlo", key, partial(build, program))
            inputs, outputs = tuple(entry.info["inputs"]), tuple(entry.info["outputs"])
            specs = {name: TensorSpec(tuple(s), t) for name, (s, t) in entry.info["specs"].items()}
            path = entry.folder / "graph.hlo"
            graphs.append(Graph(program.name, inputs, outputs, path, specs=specs))
    log.info("Graphs: %d lowered, %d from the cache", len(fresh), len(graphs) - len(fresh))
    return graphs


def compile_all(
    graphs: Sequence[Graph], compiler: Compiler, cache: Cache, jobs: int | None = None
) -> list[Graph]:
    """`graphs` with their NEFFs. After a failure, compiles under way finish and are kept."""
    fresh, failed = [], threading.Event()

    def build(graph: Graph, key: str, folder: Path) -> dict[str, Any]:
        log.info("Compiling graph %s for %s; this takes minutes", graph.name, compiler.target)
        log_file = cache.logs / f"{graph.name}-{key}.log"
        compiler.compile(graph.name, graph.hlo, folder / "graph.neff", log_file)
        log_file.replace(folder / "neuronx-cc.log")
        fresh.append(graph)
        return {"graph": graph.name, "target": compiler.target, "compiler": compiler.version}

    def obtain(graph: Graph) -> Graph:
        if failed.is_set():
            return graph
        key = key_of(graph.hlo.read_bytes(), compiler.target, compiler.version, *compiler.flags)
        try:
            entry = cache.obtain("neff", key, partial(build, graph, key))
        except BaseException:
            failed.set()
            raise
        return replace(graph, neff=entry.folder / "graph.neff")

    with ThreadPoolExecutor(jobs or _default_jobs()) as pool:
        try:
            compiled = list(progress.track(pool.map(obtain, graphs), "Compiling", len(graphs)))
        except BaseException:
            failed.set()
            raise
    log.info("NEFFs: %d compiled, %d from the cache", len(fresh), len(graphs) - len(fresh))
    return compiled


def _default_jobs() -> int:
    """A compile is itself parallel, and can take tens of gigabytes."""
    return max(1, min((os.cpu_count() or 1) // 4, psutil.virtual_memory().available // (32 * GIB)))
