"""Resolves what a user named, once, into where each part of the model comes from."""

import logging
import os
from dataclasses import dataclass, field, replace

from neuron_mixtral.checkpoint.opening import Checkpoint, open_checkpoint
from neuron_mixtral.core.config import ModelConfig
from neuron_mixtral.core.files import PathLike
from neuron_mixtral.core.options import Options
from neuron_mixtral.core.settings import Settings
from neuron_mixtral.errors import ArtifactError, CheckpointError, SettingsError
from neuron_mixtral.loading import artifact as artifacts
from neuron_mixtral.loading.adapters import Adapters
from neuron_mixtral.loading.artifact import Artifact
from neuron_mixtral.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """Only configs have been read to make this: no weight, graph or tokenizer."""

    config: ModelConfig
    settings: Settings
    artifact: Artifact | None = None  # has the graphs; without one they are lowered
    checkpoint: Checkpoint | None = None  # has the weights; without one the artifact's are used
    is_fine_tune: bool = False  # then its own template and special tokens win over the artifact's
    adapters: Adapters = field(default_factory=Adapters)

    def tokenizer(self) -> Tokenizer | None:
        prefers_own = self.is_fine_tune or self.artifact is None
        if own := self.checkpoint.tokenizer() if self.checkpoint and prefers_own else None:
            return own
        return Tokenizer.restore(self.artifact.folder) if self.artifact else None


def resolve(
    path: PathLike, options: Options, backend: str | None = None, skips_bad_adapters: bool = False
) -> Source:
    """Without a `backend` nothing will run, so an artifact's weights are not looked for."""
    source = _model(path, options, backend)
    source.adapters.open(options.adapters or {}, source.config, skips_bad_adapters)
    settings = source.adapters.reserve(source.settings, source.artifact is not None)
    return replace(source, settings=settings)


def _model(path: PathLike, options: Options, backend: str | None) -> Source:
    if not isinstance(path, str | os.PathLike):
        raise SettingsError(f"the source must be a hub id or a path, not {type(path).__name__}")
    if artifacts.is_artifact(path):
        return _compiled(artifacts.read(path), options, backend)
    if options.weights is not None:
        raise SettingsError(f"weights applies to a folder written by `compile`, not to {path}")
    if backend == "torch" and options.tp_degree not in (None, 1):
        raise SettingsError(
            f"the torch backend runs one rank, not tp_degree {options.tp_degree}; "
            "the sim and neuron backends run several"
        )
    checkpoint = open_checkpoint(path, options.revision)
    return Source(*options.resolve(checkpoint.config), checkpoint=checkpoint)


def _compiled(artifact: Artifact, options: Options, backend: str | None) -> Source:
    artifact.require_options(options)
    settings, is_fine_tune = artifact.settings, options.weights is not None
    if options.revision not in (None, artifact.revision) and not is_fine_tune:
        raise SettingsError("an artifact fixes its revision; to use another, pass weights as well")
    if backend == "torch":
        settings = replace(settings, tp_degree=1)
    has_shards = artifact.has_weights and not is_fine_tune
    if backend is None or (has_shards and settings == artifact.settings):
        return Source(artifact.config, settings, artifact)
    if has_shards:
        log.warning(
            "The weights in %s are sharded for %d ranks, which takes the sim or neuron backend. "
            "torch needs the original checkpoint.",
            *(artifact.folder, artifact.settings.tp_degree),
        )
    checkpoint = artifact_checkpoint(artifact, options.weights, options.revision)
    log.info("Reading weights from %s", checkpoint.location.name)
    config = replace(checkpoint.config, sliding_window=artifact.config.sliding_window)
    return Source(config, settings, artifact, checkpoint, is_fine_tune)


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
