"""The `torch` backend on an accelerator: plain torch operations, so no kernel is tied to a GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.backends.weights import Shards
from neuron_mixtral.core.step import Bucket, Sampled, Step
from neuron_mixtral.model.decoder import Layer
from neuron_mixtral.model.experts import Routing, swiglu
from neuron_mixtral.model.matrix import Matrix
from neuron_mixtral.model.ops import LocalPrimitives, StaticOps
from neuron_mixtral.model.program import pack_rows, unpack_rows
from neuron_mixtral.model.sharding import Layout


class SparseOps(StaticOps):
    """Out of a trace, shapes may depend on values: each expert runs on just its own tokens."""

    def routed(self, x: Tensor, routing: Routing, layer: Layer[Matrix]) -> Tensor:
        mixed = torch.zeros_like(x, dtype=torch.float32)
        for expert in routing.ids.unique().tolist():
            tokens, choices = torch.where(routing.ids == expert)
            matrices = (
                Matrix(stack.values[expert], None if stack.scale is None else stack.scale[expert])
                for stack in (layer.gate, layer.up, layer.down)
            )
            outputs = swiglu(x[tokens], *matrices).float()
            mixed.index_add_(0, tokens, outputs * routing.weights[tokens, choices, None])
        return mixed.to(x.dtype)


class EagerRunner:
    buckets: list[Bucket] | None = None
    overlaps = False

    def __init__(self, layout: Layout, shards: Shards, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._tensors = {name: shard(0).to(device, copy=True) for name, shard in shards}
        for name, (shape, dtype) in layout.cache_specs().items():
            self._tensors[name] = torch.zeros(shape, dtype=getattr(torch, dtype), device=device)

    @torch.no_grad()
    def launch(self, step: Step) -> Callable[[], list[Sampled | np.ndarray]]:
        results: dict[int, Sampled | np.ndarray] = {}
        # Rows of one width form a rectangle with no padding.
        for width in {len(row.tokens) for row in step.rows}:
            rows = [row for row in step.rows if len(row.tokens) == width]
            packed = torch.from_numpy(pack_rows(rows, range(len(rows)), len(rows), width))
            context = min(self._layout.ring, max(1, *(row.start for row in rows)))
            ops = SparseOps(
                self._layout,
                LocalPrimitives(),
                self._tensors,
                unpack_rows(packed.to(self._device)),
                context,
                in_slot_order=False,
            )
            results.update(zip((row.slot for row in rows), ops.run().cpu().numpy(), strict=True))
        return lambda: [results[row.slot] for row in step.rows]

    def close(self) -> None:
        self._tensors.clear()
