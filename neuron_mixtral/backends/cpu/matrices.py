"""The forms in which the CPU holds a weight, each with its kernels."""

from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.backends.cpu import block_kernels, kernels
from neuron_mixtral.checkpoint.tensors import BlockRows

Routed = tuple[np.ndarray, np.ndarray, np.ndarray, int]  # x, ids, their weights, and E
NO_ORDER = np.empty((0, 1), np.int32)


def _part(array: np.ndarray, count: int, index: int) -> np.ndarray:
    size = len(array) // count
    return array[index * size : (index + 1) * size]


class Panels(NamedTuple):
    """Floats or int8, laid out for `simd`."""

    values: np.ndarray  # [panels, in, PANEL]
    scales: np.ndarray  # [panels, PANEL], or empty
    width: int  # outputs, without the padding to whole panels

    def apply(self, x: Tensor) -> Tensor:
        out = kernels.linear(x.numpy(), self.values, self.scales)
        return torch.from_numpy(np.ascontiguousarray(out[:, : self.width]))

    def one_of(self, count: int, index: int, width: int) -> "Panels":
        """One matrix of a stack."""
        return Panels(_part(self.values, count, index), _part(self.scales, count, index), width)

    def mix_experts(self, routed: Routed, up: "Panels", down: "Panels") -> np.ndarray:
        return kernels.mix_experts(*routed, *self[:2], *up[:2], *down[:2])


class Blocks(NamedTuple):
    """Quantised in groups, in any of `block_formats`."""

    panels: np.ndarray  # see `block_kernels`
    columns: np.ndarray | slice  # of the panels' results: without padding, and in our order
    is_exact: bool  # if not, the activations are rounded to 8 bits
    memory: list[np.ndarray]  # what the panels' addresses point into
    order: np.ndarray = NO_ORDER  # [matrices, in]: the inputs, as the groups take them

    def apply(self, x: Tensor) -> Tensor:
        inputs = x.numpy().take(self.order[0], 1) if len(self.order) else x.numpy()
        out = block_kernels.linear(inputs, self.panels, self.is_exact)
        if isinstance(self.columns, slice):
            return torch.from_numpy(np.ascontiguousarray(out[:, self.columns]))
        return torch.from_numpy(out.take(self.columns, 1))

    def one_of(self, count: int, index: int, width: int) -> "Blocks":
        panels, order = _part(self.panels, count, index), _part(self.order, count, index)
        return self._replace(panels=panels, columns=slice(width), order=order)

    def mix_experts(self, routed: Routed, up: "Blocks", down: "Blocks") -> np.ndarray:
        stacks = self.panels, self.order, up.panels, up.order, down.panels
        return block_kernels.mix_experts(*routed, *stacks, self.is_exact)


class BlockTable(NamedTuple):
    """An embedding that stays in its file. Only the rows that a step asks for are decoded."""

    rows: BlockRows

    def index_select(self, axis: int, ids: Tensor) -> Tensor:
        blocks, kind = self.rows.data.take(ids.numpy(), axis), self.rows.kind
        return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))
