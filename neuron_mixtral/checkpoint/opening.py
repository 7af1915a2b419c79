"""Opens a checkpoint in whatever form it has."""

import os
from dataclasses import replace
from typing import Protocol

from neuron_mixtral.checkpoint import families, names, tokenizer_files
from neuron_mixtral.checkpoint.gguf_files import part_names
from neuron_mixtral.checkpoint.gguf_model import GgufCheckpoint
from neuron_mixtral.checkpoint.json_file import read_object
from neuron_mixtral.checkpoint.location import Location
from neuron_mixtral.checkpoint.tensors import Tensors
from neuron_mixtral.checkpoint.torch_files import BinReader, SafetensorsReader, weight_files
from neuron_mixtral.core.config import ModelConfig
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
    folder = location.folder
    if folder.is_file():
        if folder.suffix in (".safetensors", ".bin", ".pth", ".json"):
            raise CheckpointError(
                f"pass the checkpoint's folder, {folder.parent}, not a file in it"
            )
        return GgufCheckpoint(location, folder)
    if (folder / "config.json").exists() or (folder / "params.json").exists():
        return FolderCheckpoint(location)
    models = sorted({part for path in folder.glob("*.gguf") for part in part_names(path)[:1]})
    if len(models) == 1:
        return GgufCheckpoint(location, models[0])
    if models:
        raise CheckpointError(f"{folder} holds several models; name one, such as {models[0].name}")
    hint = "; to use a GGUF file from the hub, download it first" if location.on_hub else ""
    raise CheckpointError(
        f"{location.name} is not a checkpoint: it has no config.json or params.json{hint}"
    )


class FolderCheckpoint:
    """A folder as transformers saves it, or as Mistral publishes it."""

    def __init__(self, location: Location) -> None:
        self.location, folder = location, location.folder
        self._is_native = not (folder / "config.json").exists()
        if self._is_native:
            config = families.read_native_config(read_object(folder / "params.json"))
        else:
            config = families.read_config(read_object(folder / "config.json"))
        generation = folder / "generation_config.json"
        more_eos = families.eos_ids(read_object(generation)) if generation.exists() else ()
        self.config = replace(config, eos_token_ids=(*config.eos_token_ids, *more_eos))

    def tokenizer(self) -> Tokenizer | None:
        folder = self.location.folder
        if (folder / "qwen.tiktoken").exists():
            return tokenizer_files.qwen_tokenizer(folder / "qwen.tiktoken")
        if self._is_native and not (folder / "tokenizer.json").exists():
            return tokenizer_files.mistral_tokenizer(folder)
        return Tokenizer.load(folder)

    def tensors(self) -> Tensors:
        hub = names.QWEN if self.config.family == "qwen" else names.HUB
        forms = {
            "model.safetensors": hub,
            "pytorch_model.bin": hub,
            "consolidated.safetensors": names.NATIVE,
            "consolidated.00.pth": names.NATIVE,
        }
        for name, table in forms.items():
            if files := weight_files(self.location, name):
                reader = SafetensorsReader if name.endswith(".safetensors") else BinReader
                return Tensors(self.config, reader(files), table)
        raise CheckpointError(
            f"{self.location.name} has no weights: none of {', '.join(forms)}, nor an index"
        )
