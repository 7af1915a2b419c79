"""The decoder's operations in plain torch, over a rectangle of B rows and Q columns."""

from collections.abc import Mapping

import torch
from torch import Tensor

from neuron_mixtral.core.graph import ITEM_BYTES, Primitives
from neuron_mixtral.model import attention
from neuron_mixtral.model.attention import Rows
from neuron_mixtral.model.decoder import Layer, Weights, decode
from neuron_mixtral.model.experts import Routing, fastest_method, mix_experts, route, swiglu
from neuron_mixtral.model.matrix import Matrix
from neuron_mixtral.model.rotary import rotate
from neuron_mixtral.model.sharding import Layout


class LocalPrimitives:
    """`graph.Primitives` for one rank that runs eagerly."""

    def scatter(self, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return table.index_copy_(0, index.long(), rows)

    def slice_at(self, table: Tensor, start: Tensor, size: int) -> Tensor:
        return table.index_select(0, start + attention.int_range(size, start))

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x


class StaticOps:
    """One step whose shapes do not depend on any value, so that it can be traced."""

    def __init__(
        self,
        layout: Layout,
        primitives: Primitives,
        tensors: Mapping[str, Tensor],  # weights and cache
        rows: Rows,
        context: int,
        in_slot_order: bool,
    ) -> None:
        self.layout, self.config, self.primitives = layout, layout.config, primitives
        self.tensors, self.rows, self.context = tensors, rows, context
        self.ring_starts = None if in_slot_order else (rows.slot * (layout.ring + 1)).unbind()
        self.addresses = attention.address(rows, self.config.sliding_window, layout.ring, context)
        self.rotary = tensors["rotary"].index_select(0, self.addresses.positions)
        self.new_cache: dict[str, Tensor] = {}

    def run(self) -> Tensor:
        """The logits [B, whole V] after each row's last real token."""
        rows, tensors = self.rows, self.tensors
        batch, width = rows.tokens.shape
        last = attention.int_range(batch, rows.length) * width + (rows.length - 1).clamp(min=0)
        weights = Weights.named(self.config, tensors, lambda name: Matrix.named(tensors, name))
        return decode(self.config, self, weights, rows.tokens.reshape(-1), last)

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        return table.index_select(0, tokens)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        mean_square = (wide * wide).sum(-1, keepdim=True) * (1 / x.shape[-1])
        return (wide * torch.rsqrt(mean_square + self.config.norm_eps)).to(x.dtype) * weight

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.apply(x)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        heads, kv_heads = self.layout.heads, self.layout.kv_heads
        qkv = qkv.reshape(qkv.shape[0], heads + 2 * kv_heads, -1)
        rotated = rotate(qkv[:, : heads + kv_heads], self.rotary)
        queries, keys, values = rotated[:, :heads], rotated[:, heads:], qkv[:, heads + kv_heads :]
        key_name, value_name = f"layers.{layer}.keys", f"layers.{layer}.values"

        def cached(name: str) -> Tensor:
            cache, ring = self.tensors[name], self.layout.ring
            return attention.read_ring(cache, self.ring_starts, ring, self.context, self.primitives)

        def by_row(x: Tensor) -> Tensor:
            return x.reshape(*self.rows.tokens.shape, *x.shape[1:])

        mixed = attention.attend(
            by_row(queries),
            (cached(key_name), cached(value_name)),
            (by_row(keys), by_row(values)),
            self.addresses,
            self.config.attention_scale,
        )
        # A masked value is multiplied by zero, which a NaN survives: one request's overflow
        # must not be left for the slot's next owner.
        values = torch.where(values.abs() <= torch.finfo(values.dtype).max, values, 0.0)
        for name, fresh in ((key_name, keys), (value_name, values)):
            cells = self.addresses.write_cells
            self.new_cache[name] = self.primitives.scatter(self.tensors[name], cells, fresh)
        return mixed.reshape(qkv.shape[0], -1)

    def experts(self, x: Tensor, layer: Layer[Matrix]) -> Tensor:
        if layer.router is None:
            return swiglu(x[None], layer.gate, layer.up, layer.down)[0]
        routing = route(layer.router.apply(x.float()), self.config.experts_per_token)
        return self.routed(x, routing, layer)

    def routed(self, x: Tensor, routing: Routing, layer: Layer[Matrix]) -> Tensor:
        config, settings = self.config, self.layout.settings
        weight_bytes = ITEM_BYTES[settings.quantize or settings.dtype]
        method = fastest_method(x.shape[0], config.experts, config.experts_per_token, weight_bytes)
        return mix_experts(x, routing, layer, method, self.primitives)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.primitives.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self.primitives.all_gather(x)
