"""From a source and options to a running backend. Every check comes before any weight is read."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from neuron_mixtral.backends import choice
from neuron_mixtral.backends.compiled import CompiledRunner
from neuron_mixtral.backends.device import Device
from neuron_mixtral.backends.eager import EagerRunner
from neuron_mixtral.backends.memory import require_memory
from neuron_mixtral.backends.neuron import device as neuron
from neuron_mixtral.backends.sim import SimDevice
from neuron_mixtral.backends.weights import Shards, stream_shards
from neuron_mixtral.compile.cache import Cache
from neuron_mixtral.compile.neuronx_cc import Compiler
from neuron_mixtral.core import progress
from neuron_mixtral.core.files import PathLike
from neuron_mixtral.core.options import Options
from neuron_mixtral.core.step import Runner
from neuron_mixtral.errors import ArtifactError
from neuron_mixtral.loading import artifact as artifacts
from neuron_mixtral.loading.artifact import Artifact
from neuron_mixtral.loading.building import build_graphs
from neuron_mixtral.loading.source import Source, resolve
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning import memory
from neuron_mixtral.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    backend: str
    layout: Layout
    tokenizer: Tokenizer | None
    runner: Runner


def load(path: PathLike, options: Options) -> Loaded:
    backend = choice.choose_backend(options.backend)
    torch_device = choice.choose_device(backend, options.device)
    source = resolve(path, options, backend)
    artifact, settings, compiler = source.artifact, source.settings, None
    if backend == "neuron" and artifact:
        _require_runnable(artifact)
    elif backend == "neuron":
        host = neuron.this_host()
        settings = memory.fit_to(host, source.config, settings, options.tp_degree)
        compiler = Compiler.find(host.chip)
    if artifact:
        artifacts.verify_files(artifact)

    layout, tokenizer = Layout(source.config, settings), source.tokenizer()
    log.info("Loading with %s", settings)
    if backend != "neuron":
        require_memory(layout, torch_device)
    shards = _open_weights(source, layout)
    if backend == "torch":
        return Loaded(backend, layout, tokenizer, torch_runner(layout, shards, torch_device))
    cache = Cache(options.cache_dir)
    graphs = artifact.graphs if artifact else build_graphs(layout, cache, compiler)
    device = open_device(backend, layout.ranks)
    try:
        return Loaded(backend, layout, tokenizer, CompiledRunner(layout, device, graphs, shards))
    except BaseException:
        device.close()
        raise


def open_device(backend: str, ranks: int) -> Device:
    return neuron.NeuronDevice(ranks) if backend == "neuron" else SimDevice(ranks)


def torch_runner(layout: Layout, shards: Shards, device: torch.device) -> Runner:
    if device.type != "cpu":
        return EagerRunner(layout, shards, device)
    from neuron_mixtral.backends.cpu.runner import (
        CpuRunner,  # only this backend pays for Numba's import
    )

    return CpuRunner(layout, shards)


def _require_runnable(artifact: Artifact) -> None:
    host, folder = neuron.this_host(), artifact.folder
    if any(graph.neff is None for graph in artifact.graphs.values()):
        raise ArtifactError(
            f"{folder} was made with --hlo-only and has no NEFFs. Loading never compiles: run "
            f"`compile` with --target {host.chip.target}, or use the sim backend."
        )
    if artifact.target != host.chip.target:
        raise ArtifactError(
            f"{folder} was compiled for target {artifact.target}, but this machine has "
            f"{host.chip.target} chips. Compile with --target {host.chip.target}, or use the sim "
            "or torch backend."
        )
    neuron.require_cores(artifact.settings.tp_degree)
    log.info("The artifact was compiled by neuronx-cc %s", artifact.compiler_version)


def _open_weights(source: Source, layout: Layout) -> Shards:
    """Downloads and checks the files. Iterating reads them."""
    if source.checkpoint:
        return stream_shards(layout, source.checkpoint.tensors().read)
    assert source.artifact
    return _stored_shards(source.artifact, layout)


def _stored_shards(artifact: Artifact, layout: Layout) -> Shards:
    def read(name: str, rank: int) -> torch.Tensor:
        path: Path = artifact.folder / artifacts.weight_file(name, rank)
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    names = list(layout.weight_specs())
    for name in progress.track(names, "Loading weights", len(names)):
        yield name, partial(read, name)
