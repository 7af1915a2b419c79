"""The `torch` backend on a CPU: the decoder over `kernels`, with no padding and no idle rows."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.backends.cpu import kernels
from neuron_mixtral.backends.cpu.compute_thread import on_compute_thread
from neuron_mixtral.backends.cpu.simd import PANEL
from neuron_mixtral.backends.memory import return_freed_memory
from neuron_mixtral.backends.weights import Shards
from neuron_mixtral.core.graph import TensorSpec
from neuron_mixtral.core.step import Bucket, Row, Sampled, Step
from neuron_mixtral.model.decoder import Layer, Weights, decode
from neuron_mixtral.model.sharding import QUANTIZED, Layout, role_of
from neuron_mixtral.model.window import window_start

# How the kernels see each type; see `simd`.
_STORED = {"bfloat16": "uint16", "float16": "int16", "float32": "float32", "int8": "int8"}
_NO_SCALES = np.empty((0, PANEL), np.float32)


class Panels(NamedTuple):
    values: np.ndarray  # [panels, in, PANEL]
    scales: np.ndarray  # [panels, PANEL], or empty
    width: int  # outputs, without the padding to whole panels


def _panel_count(size: int) -> int:
    return -(-size // PANEL)


def _zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Starts on a cache line, and takes memory only as it is touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _allocate_panels(specs: Mapping[str, TensorSpec]) -> dict[str, np.ndarray]:
    """[matrices, panels, in, PANEL] for each [..., out, in], all in one allocation.

    Allocated one by one, they would pin the holes that loading's temporary tensors leave.
    """
    padded = {
        name: TensorSpec((math.prod(shape[:-2]), _panel_count(shape[-2]), shape[-1], PANEL), dtype)
        for name, (shape, dtype) in specs.items()
    }
    ends = np.cumsum([spec.nbytes for spec in padded.values()])
    parts = np.split(_zeros((ends[-1],), "uint8"), ends[:-1])
    return {
        name: part.view(_STORED[dtype]).reshape(shape)
        for part, (name, (shape, dtype)) in zip(parts, padded.items(), strict=True)
    }


def _fill(panels: np.ndarray, weight: Tensor) -> None:
    """Each matrix of a stack is padded on its own."""
    stack = weight.reshape(len(panels), -1, panels.shape[2])
    target = torch.from_numpy(panels).view(weight.dtype).transpose(2, 3)
    whole, rest = divmod(stack.shape[1], PANEL)
    target[:, :whole] = stack[:, : whole * PANEL].unflatten(1, (whole, PANEL))
    if rest:
        target[:, whole, :rest] = stack[:, whole * PANEL :]


class CpuRunner:
    buckets: list[Bucket] | None = None
    overlaps = False

    def __init__(self, layout: Layout, shards: Shards) -> None:
        self.config, self.ring = layout.config, layout.ring
        specs = layout.weight_specs()
        matrices = {  # scales are laid out as a matrix with one input
            name: spec._replace(shape=(*spec.shape, 1)) if name.endswith(".scale") else spec
            for name, spec in specs.items()
            if role_of(name) in (*QUANTIZED, "router")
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
            width, depth = specs[name].shape[-2:]
            scales = packed.get(f"{name}.scale", _NO_SCALES).reshape(-1, PANEL)
            return Panels(packed[name].reshape(-1, depth, PANEL), scales, width)

        self.weights = Weights.named(self.config, tensors, matrix)
        self.rotary = tensors["rotary"].numpy()
        # Both are panels: keys across cells to give scores, and values across the head's width.
        rings = self.config.layers, layout.settings.slots, self.config.kv_heads
        head_dim, stored = self.config.head_dim, _STORED[layout.settings.dtype]
        self.keys = _zeros((*rings, _panel_count(self.ring), head_dim, PANEL), stored)
        self.values = _zeros((*rings, _panel_count(head_dim), self.ring, PANEL), stored)
        self.launch(Step([Row(slot=0, start=0, tokens=[0])], None))  # compiles the kernels

    def launch(self, step: Step) -> Callable[[], list[Sampled | np.ndarray]]:
        logits = on_compute_thread(lambda: self._logits(step.rows))
        return lambda: list(logits)

    @torch.inference_mode()
    def _logits(self, rows: list[Row]) -> np.ndarray:
        ops = KernelOps(self, rows)
        tokens = torch.tensor([token for row in rows for token in row.tokens])
        last = torch.from_numpy(ops.bounds[1:] - 1)
        return decode(self.config, ops, self.weights, tokens, last).numpy()

    def close(self) -> None:
        del self.weights, self.keys, self.values


class KernelOps:
    """`decoder.Ops` for one step, whose rows lie end to end in the T tokens."""

    def __init__(self, runner: CpuRunner, rows: list[Row]) -> None:
        self.runner, self.config = runner, runner.config
        positions = np.concatenate([np.arange(r.start, r.start + len(r.tokens)) for r in rows])
        self.bounds = np.cumsum([0, *(len(row.tokens) for row in rows)])
        self.slots = np.array([row.slot for row in rows])
        self.rotary = runner.rotary[positions]
        self.cells = positions % runner.ring
        # A ring is never longer than the window, so the window is its first `visible` cells.
        self.visible = positions + 1 - window_start(positions, self.config.sliding_window)

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        return table.index_select(0, tokens).float()

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.from_numpy(kernels.rms_norm(x.numpy(), weight.numpy(), self.config.norm_eps))

    def linear(self, x: Tensor, matrix: Panels) -> Tensor:
        out = kernels.linear(x.numpy(), matrix.values, matrix.scales)
        return torch.from_numpy(np.ascontiguousarray(out[:, : matrix.width]))

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        tokens = len(self.cells)
        mixed = kernels.attend(
            qkv.numpy().reshape(tokens, -1, self.config.head_dim),
            self.rotary,
            self.cells,
            self.visible,
            self.bounds,
            self.slots,
            self.runner.keys[layer],
            self.runner.values[layer],
            self.config.attention_scale,
        )
        return torch.from_numpy(mixed.reshape(tokens, -1))

    def experts(self, x: Tensor, layer: Layer[Panels]) -> Tensor:
        inputs, router = x.numpy(), layer.router
        if router is None:
            logits = np.zeros((len(inputs), 1), np.float32)
        else:
            logits = kernels.linear(inputs, router.values, router.scales)
        counts = self.config.experts, self.config.experts_per_token
        stacks = *layer.gate[:2], *layer.up[:2], *layer.down[:2]
        return torch.from_numpy(kernels.mix_experts(inputs, logits, *counts, *stacks))

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x
