"""The `torch` backend on a CPU: the decoder over `kernels`, with no padding and no idle rows."""

import itertools
import math
import mmap
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.backends.cpu import attention, kernels
from neuron_mixtral.backends.cpu.compute_thread import on_compute_thread
from neuron_mixtral.backends.cpu.simd import PANEL
from neuron_mixtral.backends.exact import ExactRunner
from neuron_mixtral.backends.memory import return_freed_memory
from neuron_mixtral.backends.packing import Addresses
from neuron_mixtral.backends.weights import Shards
from neuron_mixtral.core.graph import TensorSpec
from neuron_mixtral.core.settings import ceil_div
from neuron_mixtral.core.step import Row, Step
from neuron_mixtral.model.decoder import Routing, forward, head
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.model.weights import Roles, Weights
from neuron_mixtral.model.window import window_start

# How the kernels see each type; see `simd`.
_STORED = {"bfloat16": "uint16", "float16": "int16", "float32": "float32", "int8": "int8"}
_NO_SCALES = np.empty((0, PANEL), np.float32)


class Panels(NamedTuple):
    values: np.ndarray  # [panels, in, PANEL]
    scales: np.ndarray  # [panels, PANEL], or empty
    width: int  # outputs, without the padding to whole panels


def _zeros(size: int) -> np.ndarray:
    """Bytes that start on a cache line, in huge pages where the system has them."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def _untouched(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Zeros that take memory only as they are written. NumPy's own would go 2 MB at a time."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)


def _allocate_panels(specs: Mapping[str, TensorSpec]) -> dict[str, np.ndarray]:
    """[matrices, panels, in, PANEL] for each [..., in, out], all in one allocation.

    Allocated one by one, they would pin the holes that loading's temporary tensors leave.
    """
    padded = {
        name: TensorSpec(
            (math.prod(shape[:-2]), ceil_div(shape[-1], PANEL), shape[-2], PANEL), dtype
        )
        for name, (shape, dtype) in specs.items()
    }
    ends = np.cumsum([spec.nbytes for spec in padded.values()])
    parts = np.split(_zeros(ends[-1]), ends[:-1])
    return {
        name: part.view(_STORED[dtype]).reshape(shape)
        for part, (name, (shape, dtype)) in zip(parts, padded.items(), strict=True)
    }


def _fill(panels: np.ndarray, weight: Tensor) -> None:
    """Each matrix of a stack is padded on its own."""
    stack = weight.reshape(len(panels), panels.shape[2], -1).mT
    target = torch.from_numpy(panels).view(weight.dtype).transpose(2, 3)
    whole, rest = divmod(stack.shape[1], PANEL)
    target[:, :whole] = stack[:, : whole * PANEL].unflatten(1, (whole, PANEL))
    if rest:
        target[:, whole, :rest] = stack[:, whole * PANEL :]


def _compute(work: Callable[[], Tensor]) -> Tensor:
    return on_compute_thread(torch.inference_mode()(work))


class CpuRunner(ExactRunner):
    def __init__(self, layout: Layout, shards: Shards) -> None:
        self.config, self.page_size = layout.config, layout.settings.page_size
        matrices = {  # scales are laid out as a matrix with one input
            part: spec
            if part == name
            else spec._replace(shape=(*spec.shape[:-1], 1, spec.shape[-1]))
            for name, weight in layout.table.items()
            if weight.codec.is_matrix
            for part, spec in layout.part_specs(name).items()
        }
        packed = _allocate_panels(matrices)
        tensors: dict[str, Tensor] = {}

        def load_next() -> bool:
            for name, shard in itertools.islice(shards, 1):
                if name in packed:
                    _fill(packed[name], shard(0))
                else:  # copied, so that the checkpoint's files are not kept mapped
                    tensors[name] = (
                        shard(0).clone() if name == "embedding" else shard(0).float().clone()
                    )
                return True
            return False

        while on_compute_thread(load_next):  # one at a time, so that Ctrl-C is prompt
            return_freed_memory()

        def matrix(name: str) -> Panels:
            depth, width = matrices[name].shape[-2:]
            scales = packed.get(f"{name}.scale", _NO_SCALES).reshape(-1, PANEL)
            return Panels(packed[name].reshape(-1, depth, PANEL), scales, width)

        self.weights = Weights.gather(layout.table, tensors, matrix)
        self.rotary = tensors["rotary"].numpy()
        layers, head_dim, stored = self.config.layers, self.config.head_dim, layout.settings.dtype
        blocks = ceil_div(layout.scratch_cell, PANEL) * self.config.kv_heads
        value_rows = blocks * ceil_div(head_dim, PANEL) * PANEL
        self.keys = _untouched((layers, blocks, head_dim, PANEL), _STORED[stored])
        self.values = _untouched((layers, value_rows, 1, PANEL), _STORED[stored])
        # This compiles the kernels.
        self.launch(Step([Row(0, 0, [0], pages=(0,), wants_logits=True)], [], None))

    def _forward(self, step: Step) -> tuple[Tensor, list[int]]:
        self._ops = ops = KernelOps(self, step.rows)
        hidden = _compute(lambda: forward(self.config, ops, self.weights))
        return hidden, ops.addresses.token_bounds[:-1].tolist()

    def _head(self, hidden: Tensor, places: list[int]) -> np.ndarray:
        return _compute(lambda: head(self.config, self._ops, self.weights, hidden[places])).numpy()

    def close(self) -> None:
        del self.weights, self.keys, self.values


class KernelOps:
    """`decoder.Ops` for one step, whose rows lie end to end in the T tokens."""

    def __init__(self, runner: CpuRunner, rows: list[Row]) -> None:
        self.runner, self.config = runner, runner.config
        self.addresses = found = Addresses(rows, runner.page_size)
        self.rotary = runner.rotary[found.positions]
        oldest = window_start(found.positions, self.config.sliding_window)
        self.tokens = np.stack([found.positions, oldest, found.cells], axis=1)
        first_pages = np.append(found.first_pages, 0)
        self.rows = np.stack([found.token_bounds, found.page_bounds, first_pages], axis=1)

    def embed(self, table: Tensor) -> Tensor:
        return table.index_select(0, torch.from_numpy(self.addresses.tokens)).float()

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.from_numpy(kernels.rms_norm(x.numpy(), weight.numpy(), self.config.norm_eps))

    def linear(self, x: Tensor, matrix: Panels) -> Tensor:
        out = kernels.linear(x.numpy(), matrix.values, matrix.scales)
        return torch.from_numpy(np.ascontiguousarray(out[:, : matrix.width]))

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        count, runner = len(self.tokens), self.runner
        mixed = attention.attend(
            qkv.numpy().reshape(count, -1, self.config.head_dim),
            self.rotary,
            self.tokens,
            self.rows,
            self.addresses.pages,
            runner.page_size,
            self.config.kv_heads,
            runner.keys[layer],
            runner.values[layer],
            self.config.attention_scale,
        )
        return torch.from_numpy(mixed.reshape(count, -1))

    def top_k(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, indices = kernels.top_k(x.numpy(), count)
        return torch.from_numpy(values), torch.from_numpy(indices)

    def experts(self, x: Tensor, routing: Routing | None, layer: Roles) -> Tensor:
        ids, weights = routing or (torch.zeros(len(x), 1, dtype=torch.long), torch.ones(len(x), 1))
        stacks = *layer["gate"][:2], *layer["up"][:2], *layer["down"][:2]
        routed = x.numpy(), ids.numpy(), weights.numpy(), self.config.experts
        return torch.from_numpy(kernels.mix_experts(*routed, *stacks))

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x
