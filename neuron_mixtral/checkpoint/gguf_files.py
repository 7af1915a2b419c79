"""A GGUF file, or the parts of a split one: metadata, and tensors decoded by the `gguf` package."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from neuron_mixtral.checkpoint.gguf_header import Place, read_header
from neuron_mixtral.checkpoint.tensors import BlockRows
from neuron_mixtral.errors import CheckpointError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}


def part_names(path: Path) -> list[Path]:
    """Every part of the model that `path` belongs to, whether or not it exists."""
    if not (match := _PART.fullmatch(path.name)):
        return [path]
    stem, _, count = match.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]


class GgufReader:
    def __init__(self, path: Path) -> None:
        self.files = part_names(path) or [path]
        if missing := [part.name for part in self.files if not part.exists()]:
            raise CheckpointError(
                f"{len(missing)} of {len(self.files)} parts are missing from {path.parent}: "
                + ", ".join(missing[:5])
            )
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._places: dict[str, Place] = {}
        self._maps: dict[Path, np.ndarray] = {}
        self.metadata, *_ = [self._index(part) for part in self.files]  # the first has the model's

    def _index(self, path: Path) -> dict[str, Any]:
        metadata, places = read_header(path)
        stated = metadata.get("split.no", 0) + 1, metadata.get("split.count") or 1
        if stated != (self.files.index(path) + 1, len(self.files)):
            raise CheckpointError(
                "{} is part {} of {}, but its name does not say so".format(path, *stated)
            )
        for name, place in places.items():
            _require_decodable(name, place.type)
            self._places[name], self.shapes[name] = place, place.shape
            self.dtypes[name] = _FLOATS.get(place.type, "float32")
        return metadata

    @property
    def quantized_types(self) -> list[str]:
        return sorted(
            {each.type.name for each in self._places.values() if each.type not in _FLOATS}
        )

    def read(self, name: str) -> Tensor:
        # Not through a map of the file, whose pages would all count against us.
        place, shape = self._places[name], self.shapes[name]
        data = np.fromfile(place.path, np.uint8, place.size, offset=place.offset)
        if place.type in _FLOATS:
            return torch.from_numpy(data).view(getattr(torch, self.dtypes[name])).reshape(shape)
        return torch.from_numpy(gguf.dequantize(data.reshape(*shape[:-1], -1), place.type))

    def blocks(self, name: str) -> BlockRows | None:
        """A quantised tensor, mapped from its file. Nothing is read until it is used."""
        path, offset, size, type_, shape = self._places[name]
        if type_ in _FLOATS or len(shape) < 2:
            return None
        if path not in self._maps:
            self._maps[path] = np.asarray(np.memmap(path, np.uint8, "r"))
        data = self._maps[path][offset : offset + size]
        return BlockRows(type_.name, data.reshape(*shape[:-1], -1))


def _require_decodable(name: str, type_: Type) -> None:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type_][1]), np.uint8), type_)
    except NotImplementedError:
        raise CheckpointError(
            f"tensor {name} has quantisation type {type_.name}, which is not supported"
        ) from None
