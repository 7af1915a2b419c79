"""From a source and options to a running backend. Every check comes before any weight is read."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from neuron_mixtral import planning, progress
from neuron_mixtral.backends import choice, neuron
from neuron_mixtral.backends.compiled import CompiledRunner
from neuron_mixtral.backends.device import Device
from neuron_mixtral.backends.eager import EagerRunner
from neuron_mixtral.backends.memory import require_memory
from neuron_mixtral.backends.sim import SimDevice
from neuron_mixtral.backends.weights import Shards, stream_shards
from neuron_mixtral.building import build_graphs
from neuron_mixtral.checkpoint.source import Checkpoint, open_checkpoint
from neuron_mixtral.compile import artifact as artifacts
from neuron_mixtral.compile.artifact import Artifact
from neuron_mixtral.compile.cache import Cache
from neuron_mixtral.compile.neuronx_cc import Compiler
from neuron_mixtral.errors import ArtifactError, CheckpointError, SettingsError
from neuron_mixtral.graph import Graph
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.settings import Options
from neuron_mixtral.step import Bucket, Runner
from neuron_mixtral.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Loaded:
    backend: str
    layout: Layout
    tokenizer: Tokenizer | None
    runner: Runner


@dataclass(frozen=True)
class _Parts:
    """A model that is known but not yet loaded. The two functions do the slow work."""

    layout: Layout
    tokenizer: Tokenizer | None
    open_weights: Callable[[], Shards]  # downloads and checks the files; iterating reads them
    graphs: Callable[[], dict[Bucket, Graph]]


def load(
    source: PathLike,
    options: Options,
    backend: str = "auto",
    device: str | torch.device | None = None,
    cache_dir: PathLike | None = None,
    revision: str | None = None,
    weights: PathLike | None = None,
) -> Loaded:
    if not isinstance(source, str | os.PathLike):
        raise SettingsError(f"the source must be a hub id or a path, not {type(source).__name__}")
    backend = choice.choose_backend(backend)
    torch_device = choice.choose_device(backend, device)
    if artifacts.is_artifact(source):
        parts = _from_artifact(artifacts.read(source), options, backend, weights, revision)
    elif weights is not None:
        raise SettingsError(f"weights applies to a folder written by `compile`, not to {source}")
    else:
        parts = _from_checkpoint(source, options, backend, Cache(cache_dir), revision)

    layout = parts.layout
    log.info("Loading with %s", layout.settings)
    if backend != "neuron":
        require_memory(layout, torch_device)
    shards = parts.open_weights()
    if backend == "torch":
        runner = torch_runner(layout, shards, torch_device)
    else:
        graphs = parts.graphs()
        ranks = open_device(backend, layout.ranks)
        try:
            runner = CompiledRunner(layout, ranks, graphs, shards)
        except BaseException:
            ranks.close()
            raise
    return Loaded(backend, layout, parts.tokenizer, runner)


def open_device(backend: str, ranks: int) -> Device:
    return neuron.NeuronDevice(ranks) if backend == "neuron" else SimDevice(ranks)


def torch_runner(layout: Layout, shards: Shards, device: torch.device) -> Runner:
    if device.type != "cpu":
        return EagerRunner(layout, shards, device)
    from neuron_mixtral.backends.cpu import CpuRunner  # only this backend pays for Numba's import

    return CpuRunner(layout, shards)


def _from_checkpoint(
    source: PathLike, options: Options, backend: str, cache: Cache, revision: str | None
) -> _Parts:
    if backend == "torch" and options.tp_degree not in (None, 1):
        raise SettingsError(
            f"the torch backend runs one rank, not tp_degree {options.tp_degree}; "
            "the sim and neuron backends run several"
        )
    checkpoint = open_checkpoint(source, revision)
    config, settings = options.resolve(checkpoint.config)
    compiler = None
    if backend == "neuron":
        host = neuron.this_host()
        settings = planning.fit_to(host, config, settings, options.tp_degree)
        compiler = Compiler.find(host.chip)
    layout = Layout(config, settings)
    return _Parts(
        layout,
        checkpoint.tokenizer(),
        lambda: stream_shards(layout, checkpoint.tensors().read),
        partial(build_graphs, layout, cache, compiler),
    )


def _from_artifact(
    artifact: Artifact,
    options: Options,
    backend: str,
    weights: PathLike | None,
    revision: str | None,
) -> _Parts:
    artifact.require_options(options)
    if revision not in (None, artifact.revision) and weights is None:
        raise SettingsError("an artifact fixes its revision; to use another, pass weights as well")
    if backend == "neuron":
        neuron.require_runnable(artifact)
    artifacts.verify_files(artifact)
    config, settings = artifact.config, artifact.settings
    tokenizer = Tokenizer.restore(artifact.folder)
    if backend == "torch":
        settings = replace(settings, tp_degree=1)

    if weights is None and artifact.has_weights and settings == artifact.settings:
        layout = Layout(config, settings)
        return _Parts(
            layout, tokenizer, partial(_stored_shards, artifact, layout), lambda: artifact.graphs
        )

    if weights is None and artifact.has_weights:
        log.warning(
            "The weights in %s are sharded for %d ranks, which takes the sim or neuron backend. "
            "torch needs the original checkpoint.",
            *(artifact.folder, artifact.settings.tp_degree),
        )
    checkpoint = artifact_checkpoint(artifact, weights, revision)
    log.info("Reading weights from %s", checkpoint.location.name)
    layout = Layout(replace(checkpoint.config, sliding_window=config.sliding_window), settings)
    if weights is not None:  # a fine-tune may have its own template and special tokens
        tokenizer = checkpoint.tokenizer() or tokenizer
    return _Parts(
        layout,
        tokenizer,
        lambda: stream_shards(layout, checkpoint.tensors().read),
        lambda: artifact.graphs,
    )


def artifact_checkpoint(
    artifact: Artifact, weights: PathLike | None, revision: str | None
) -> Checkpoint:
    """The checkpoint that an artifact was compiled from, or another that fits its graphs."""
    try:
        if weights is None:
            checkpoint = open_checkpoint(artifact.source, artifact.revision)
        else:
            checkpoint = open_checkpoint(weights, revision)
    except CheckpointError as fault:
        raise CheckpointError(
            f"cannot find the weights for {artifact.folder}: {fault}. "
            "The weights option (--weights) says where they are."
        ) from fault
    config = replace(checkpoint.config, sliding_window=artifact.config.sliding_window)
    if differences := artifact.config.graph_differences(config):
        raise ArtifactError(
            f"the model in {checkpoint.location.name} is not the one that {artifact.folder} was "
            f"compiled for: {'; '.join(differences)}"
        )
    return checkpoint


def _stored_shards(artifact: Artifact, layout: Layout) -> Shards:
    def read(name: str, rank: int) -> torch.Tensor:
        path: Path = artifact.folder / artifacts.weight_file(name, rank)
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    names = list(layout.weight_specs())
    for name in progress.track(names, "Loading weights", len(names)):
        yield name, partial(read, name)
