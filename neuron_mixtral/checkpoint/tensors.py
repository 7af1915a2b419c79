"""A checkpoint's tensors under our names, with every shape checked before any is read."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.checkpoint.names import Names, Stored
from neuron_mixtral.core.config import ModelConfig
from neuron_mixtral.errors import CheckpointError
from neuron_mixtral.model.weights import checkpoint_shapes

# Buffers that old checkpoints saved along with their weights.
_NOT_WEIGHTS = ("rotary_emb.inv_freq", "attn.masked_bias")
_EXPERT_ROLES = ("gate", "up", "down")


class BlockRows(NamedTuple):
    """A matrix where it lies in a GGUF file."""

    kind: str  # such as "Q4_K"
    data: np.ndarray  # [..., out, a row's bytes]
    order: np.ndarray | None = None  # our rows, by their places in `data`


# Weights that stay in their files, each as the matrices that it joins or stacks.
Mapped = Mapping[str, list[BlockRows]]


class Reader(Protocol):
    """One file format. Opening a reader checks that its files are whole."""

    @property
    def files(self) -> list[Path]: ...

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Tensor: ...


class Tensors:
    def __init__(self, config: ModelConfig, reader: Reader, names: Names) -> None:
        self.files = reader.files
        self._config, self._reader, self._names = config, reader, names
        self._shapes = checkpoint_shapes(config)
        self._places = {name: self._locate(name) for name in self._shapes}
        used = {place.name for places in self._places.values() for place in places}
        extra = [n for n in reader.shapes if n not in used and not n.endswith(_NOT_WEIGHTS)]
        if extra:
            raise CheckpointError(
                f"the checkpoint has {len(extra)} tensors that its config does not account for, "
                f"such as {extra[0]}"
            )

    def read(self, name: str) -> Tensor:
        """A tensor named in `checkpoint_shapes`, in the type that the file has."""
        first, *others = self._places[name]
        tensor = self._read(first)
        if not others:
            return tensor.reshape(self._shapes[name])
        stack = tensor.new_empty(self._shapes[name])
        stack[0] = tensor
        for expert, place in enumerate(others, 1):
            stack[expert] = self._read(place)
        return stack

    def blocks(self, name: str, find: Callable[[str], BlockRows | None]) -> list[BlockRows] | None:
        """The same tensor with a matrix for each expert, if `find` has all of it."""
        matrices = []
        for place in self._places[name]:
            if (found := find(place.name)) is None:
                return None
            data = np.split(found.data, place.parts, axis=-2)[place.part]
            order = self._unpaired(data.shape[-2]).numpy() if place.adjacent_pairs else None
            matrices += [
                BlockRows(found.kind, m, order) for m in (data if data.ndim > 2 else [data])
            ]
        return matrices

    def _read(self, place: Stored) -> Tensor:
        tensor = self._reader.read(place.name)
        tensor = tensor.chunk(place.parts, dim=max(0, tensor.dim() - 2))[place.part]
        return tensor[self._unpaired(len(tensor))] if place.adjacent_pairs else tensor

    def _unpaired(self, rows: int) -> Tensor:
        """Each head's even rows, then its odd rows."""
        return torch.arange(rows).reshape(-1, self._config.head_dim // 2, 2).mT.flatten()

    def _locate(self, name: str) -> list[Stored]:
        """The one stored tensor behind `name`, or one for each expert."""
        *prefix, role = name.split(".")
        layer, stored = prefix[1] if prefix else "", self._reader.shapes
        options = self._names[role]
        if role == "head" and self._config.tied_embeddings:
            options = [*options, *self._names["embedding"]]  # a saved head wins, as in transformers
        option = next((o for o in options if o.name.format(layer=layer, expert=0) in stored), None)
        option = option or options[0]

        shape, count = list(self._shapes[name]), 1
        if role in _EXPERT_ROLES and ("{expert}" in option.name or self._config.experts == 1):
            count = shape.pop(0)
        shape[max(0, len(shape) - 2)] *= option.parts
        places = [
            option._replace(name=option.name.format(layer=layer, expert=expert))
            for expert in range(count)
        ]
        for place in places:
            if place.name not in stored:
                raise CheckpointError(f"the checkpoint has no tensor {place.name}")
            if list(stored[place.name]) != shape:
                raise CheckpointError(
                    f"tensor {place.name} has shape {list(stored[place.name])}, "
                    f"but the config implies {shape}"
                )
        return places
