"""Opens a checkpoint in whatever form it has."""

import os
from dataclasses import replace
from typing import Protocol

from neuron_mixtral.checkpoint import families, names
from neuron_mixtral.checkpoint.json_file import read_object
from neuron_mixtral.checkpoint.location import Location
from neuron_mixtral.checkpoint.tensors import Tensors
from neuron_mixtral.checkpoint.torch_files import SafetensorsReader, weight_files
from neuron_mixtral.config import ModelConfig
from neuron_mixtral.errors import CheckpointError
from neuron_mixtral.text.tokenizer import Tokenizer


class Checkpoint(Protocol):
    """The config is read at once. Weights are not touched until `tensors` is called."""

    location: Location
    config: ModelConfig

    def tokenizer(self) -> Tokenizer | None: ...

    def tensors(self) -> Tensors: ...


def open_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    location = Location(source, revision)
    if (location.folder / "config.json").exists():
        return HubCheckpoint(location)
    raise CheckpointError(f"{location.name} is not a checkpoint: it has no config.json")


class HubCheckpoint:
    """A folder as transformers saves it."""

    def __init__(self, location: Location) -> None:
        self.location = location
        config = families.read_config(read_object(location.folder / "config.json"))
        generation = location.folder / "generation_config.json"
        more_eos = families.eos_ids(read_object(generation)) if generation.exists() else ()
        self.config = replace(config, eos_token_ids=(*config.eos_token_ids, *more_eos))

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.location.folder)

    def tensors(self) -> Tensors:
        if files := weight_files(self.location, "model.safetensors"):
            return Tensors(self.config, SafetensorsReader(files), names.HUB)
        raise CheckpointError(f"{self.location.name} has no weights: no model.safetensors or index")
