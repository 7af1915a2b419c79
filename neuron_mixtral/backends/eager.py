"""The `torch` backend on an accelerator: plain torch operations, so no kernel is tied to a GPU."""

from collections.abc import Callable
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.backends import packing
from neuron_mixtral.backends.program import unpack
from neuron_mixtral.backends.weights import Shards
from neuron_mixtral.core.step import Sampled, Step
from neuron_mixtral.model.decoder import Routing
from neuron_mixtral.model.experts import Method, Stacks
from neuron_mixtral.model.ops import LocalPrimitives, StaticOps
from neuron_mixtral.model.sharding import Layout


class SparseOps(StaticOps):
    """Out of a trace, shapes may depend on values: each expert runs on just its own tokens."""

    def routed(self, x: Tensor, routing: Routing, stacks: Stacks) -> Tensor:
        mixed = torch.zeros_like(x, dtype=torch.float32)
        for expert in routing.ids.unique().tolist():
            tokens, choices = torch.where(routing.ids == expert)
            own = Stacks(*(stack.select(itemgetter(expert)) for stack in stacks))
            outputs = own.swiglu(x[tokens]).float()
            mixed.index_add_(0, tokens, outputs * routing.weights[tokens, choices, None])
        return mixed.to(x.dtype)


class EagerRunner:
    overlaps = False

    def __init__(self, layout: Layout, shards: Shards, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._tensors = {name: shard(0).to(device, copy=True) for name, shard in shards}
        for name, (shape, dtype) in layout.cache_specs().items():
            self._tensors[name] = torch.zeros(shape, dtype=getattr(torch, dtype), device=device)

    @torch.no_grad()
    def launch(self, step: Step) -> Callable[[], list[Sampled | np.ndarray]]:
        settings = self._layout.settings
        bucket = packing.exact_bucket(step, settings.page_size)
        packed = torch.from_numpy(packing.pack_step(step, bucket, settings)).to(self._device)
        inputs = unpack(packed, bucket, settings.page_size)
        method = Method("all", self._layout.config.experts, bucket.tokens)
        ops = SparseOps(self._layout, LocalPrimitives(), self._tensors, inputs, method)
        logits = ops.run().cpu().numpy()
        return lambda: list(logits[packing.places(step, bucket, settings)])

    def close(self) -> None:
        self._tensors.clear()
