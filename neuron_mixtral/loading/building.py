"""From a checkpoint to its graphs, and to an artifact."""

import itertools
import logging
from pathlib import Path

import safetensors
import safetensors.torch

from neuron_mixtral.backends.weights import Shards, stream_shards
from neuron_mixtral.batching.buckets import bucket_list
from neuron_mixtral.compile.cache import Cache
from neuron_mixtral.compile.graphs import compile_all, lower_all
from neuron_mixtral.compile.neuronx_cc import Compiler
from neuron_mixtral.core.files import PathLike
from neuron_mixtral.core.graph import Graph
from neuron_mixtral.core.hardware import Instance
from neuron_mixtral.core.options import Options
from neuron_mixtral.core.step import Bucket
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.loading import artifact
from neuron_mixtral.loading.source import resolve
from neuron_mixtral.model.program import StepProgram
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning import memory

log = logging.getLogger(__name__)


def build_graphs(
    layout: Layout, cache: Cache, compiler: Compiler | None = None, jobs: int | None = None
) -> dict[Bucket, Graph]:
    """Every bucket's HLO, and with a compiler its NEFF."""
    buckets = bucket_list(layout.settings, layout.ring)
    graphs = lower_all([StepProgram.of(layout, bucket) for bucket in buckets], cache)
    if compiler:
        graphs = compile_all(graphs, compiler, cache, jobs)
    return dict(zip(buckets, graphs, strict=True))


def build_artifact(
    path: PathLike,
    output: Path,
    options: Options,
    instance: Instance | None,
    *,
    hlo_only: bool = False,
    with_weights: bool = False,
    jobs: int | None = None,
) -> artifact.Artifact:
    """Everything that can be refused is checked before the first graph is lowered."""
    if instance is None and not hlo_only:
        raise SettingsError("name the hardware with --instance or --target, or pass --hlo-only")
    if hlo_only and jobs is not None:
        raise SettingsError("--jobs counts runs of neuronx-cc, and --hlo-only makes none")
    if artifact.is_artifact(path):
        raise SettingsError(f"{path} is compiled already; compile its checkpoint instead")
    artifact.check_destination(output)
    artifact.warn_of_leftovers(output)
    source = resolve(path, options)
    config, settings, checkpoint = source.config, source.settings, source.checkpoint
    assert checkpoint
    if instance:
        settings = memory.fit_to(instance, config, settings, options.tp_degree)
    layout = Layout(config, settings)
    compiler = None if hlo_only or instance is None else Compiler.find(instance.chip)
    tokenizer = source.tokenizer()
    tensors = None
    if with_weights:
        artifact.check_space(output, layout.weight_bytes * layout.ranks)
        tensors = checkpoint.tensors()
    log.info("Compiling for %s", settings)
    graphs = build_graphs(layout, Cache(options.cache_dir), compiler, jobs)

    def add_files(folder: Path) -> None:
        if tokenizer:
            tokenizer.save(folder)
        if tensors:
            _save_shards(stream_shards(layout, tensors.read), layout.ranks, folder)

    described = artifact.Artifact(
        folder=output,
        config=config,
        settings=settings,
        graphs=graphs,
        source=checkpoint.location.name,
        revision=checkpoint.location.revision,
        has_weights=with_weights,
        instance=instance.name if instance and instance.name != instance.chip.target else None,
        target=instance.chip.target if instance else None,
        compiler_version=compiler.version if compiler else None,
        compiler_flags=compiler.flags if compiler else (),
    )
    return artifact.write(described, add_files)


def _save_shards(shards: Shards, ranks: int, folder: Path) -> None:
    """A file for each rank and layer, so that neither writing nor reading holds more than one."""
    for _, group in itertools.groupby(shards, lambda item: artifact.weight_file(item[0], 0)):
        tensors = dict(group)
        for rank in range(ranks):
            path = folder / artifact.weight_file(next(iter(tensors)), rank)
            path.parent.mkdir(parents=True, exist_ok=True)
            # Cloned, because safetensors refuses tensors that share memory, as tied ones do.
            parts = {name: shard(rank).clone() for name, shard in tensors.items()}
            try:
                safetensors.torch.save_file(parts, path)
            except safetensors.SafetensorError as fault:
                raise OSError(str(fault)) from fault
            path.chmod(folder.stat().st_mode & 0o666)  # it is written as private
        del tensors, parts
