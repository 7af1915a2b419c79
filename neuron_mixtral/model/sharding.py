"""How weights and cache are divided among ranks, at any degree.

Every rank has the same shapes, so one graph serves all. What does not divide is padded with
zeros, which add nothing to the all-reduce that follows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from neuron_mixtral.core.config import ModelConfig
from neuron_mixtral.core.graph import TensorSpec
from neuron_mixtral.core.settings import Settings

QUANTIZED = ("q", "k", "v", "qkv", "out", "gate", "up", "down", "head")


def role_of(name: str) -> str:
    """ "layers.3.gate" and "layers.3.gate.scale" both have the role "gate"."""
    return name.removesuffix(".scale").rpartition(".")[2]


def _share(total: int, parts: int) -> int:
    return -(-total // parts)


@dataclass(frozen=True)
class Layout:
    config: ModelConfig
    settings: Settings

    @property
    def ranks(self) -> int:
        return self.settings.tp_degree

    @property
    def ring(self) -> int:
        return self.settings.ring_cells(self.config)

    @property
    def kv_heads(self) -> int:
        return _share(self.config.kv_heads, self.ranks)

    @property
    def kv_copies(self) -> int:
        """The ranks that hold each KV head, and divide its query heads among them."""
        return max(1, self.ranks // self.config.kv_heads)

    @property
    def heads(self) -> int:
        return self.kv_heads * _share(self.config.heads // self.config.kv_heads, self.kv_copies)

    @property
    def ffn_size(self) -> int:
        if self.config.ffn_size % self.ranks == 0:
            return self.config.ffn_size // self.ranks
        return _share(self.config.ffn_size, self.ranks * 8) * 8  # padded rows stay 16-byte aligned

    @property
    def vocab_size(self) -> int:
        return _share(self.config.vocab_size, self.ranks)

    @property
    def embedding_width(self) -> int:
        return _share(self.config.hidden_size, self.ranks)

    @property
    def weight_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.weight_specs().values())

    @property
    def cache_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.cache_specs().values())

    def weight_specs(self) -> dict[str, TensorSpec]:
        """One rank's constant tensors."""
        config, dtype = self.config, self.settings.dtype
        hidden, head_dim, experts = config.hidden_size, config.head_dim, config.experts
        qkv = (self.heads + 2 * self.kv_heads) * head_dim
        layer: dict[str, tuple[int, ...]] = {
            "attention_norm": (hidden,),
            "qkv": (qkv, hidden),
            **({"qkv_bias": (qkv,)} if config.qkv_bias else {}),
            "out": (hidden, self.heads * head_dim),
            "ffn_norm": (hidden,),
            **({"router": (experts, hidden)} if experts > 1 else {}),
            "gate": (experts, self.ffn_size, hidden),
            "up": (experts, self.ffn_size, hidden),
            "down": (experts, hidden, self.ffn_size),
        }
        shapes = {
            "rotary": (self.settings.positions, head_dim),
            "embedding": (config.vocab_size, self.embedding_width),
            "head": (self.vocab_size, hidden),
            "norm": (hidden,),
            **{f"layers.{i}.{role}": s for i in range(config.layers) for role, s in layer.items()},
        }
        specs = {}
        for name, shape in shapes.items():
            role = role_of(name)
            if self.settings.quantize and role in QUANTIZED:
                specs[name] = TensorSpec(shape, "int8")
                specs[f"{name}.scale"] = TensorSpec(shape[:-1], "float32")
            else:
                specs[name] = TensorSpec(
                    shape, "float32" if role in ("router", "rotary") else dtype
                )
        return specs

    def cache_specs(self) -> dict[str, TensorSpec]:
        """One rank's cache. A tensor a layer keeps run-time offsets well below 4 GiB."""
        shape = (self.settings.slots * (self.ring + 1), self.kv_heads, self.config.head_dim)
        return {
            f"layers.{index}.{role}": TensorSpec(shape, self.settings.dtype)
            for index in range(self.config.layers)
            for role in ("keys", "values")
        }

    def shard(self, name: str, whole: Tensor, rank: int) -> Tensor:
        """One rank's part of a whole tensor. "qkv" is q, k and v joined along their first axis."""
        role, is_scale = role_of(name), name.endswith(".scale")
        if self.ranks == 1 or (is_scale and role in ("out", "down")):
            return whole  # those two are cut along their input, and scales follow the output
        if role in ("qkv", "qkv_bias"):
            query, kv = self._rank_heads(rank)
            keys = [None if head is None else head + self.config.heads for head in kv]
            values = [None if head is None else head + self.config.kv_heads for head in keys]
            return self._take_heads(whole, 0, [*query, *keys, *values])
        if role == "out":
            return self._take_heads(whole, 1, self._rank_heads(rank)[0])
        cuts = {
            "gate": (1, self.ffn_size),
            "up": (1, self.ffn_size),
            "down": (2, self.ffn_size),
            "head": (0, self.vocab_size),
            "embedding": (1, self.embedding_width),
        }
        if role not in cuts:
            return whole
        axis, size = cuts[role]
        return _padded_slice(whole, axis, rank * size, size)

    def _rank_heads(self, rank: int) -> tuple[list[int | None], list[int | None]]:
        """A rank's query heads and KV heads; None is a head of zeros."""
        group, taken = self.config.heads // self.config.kv_heads, self.heads // self.kv_heads
        first_kv, copy = rank // self.kv_copies * self.kv_heads, rank % self.kv_copies
        kv = [
            head if head < self.config.kv_heads else None
            for head in range(first_kv, first_kv + self.kv_heads)
        ]
        query = [
            head * group + member if head is not None and member < group else None
            for head in kv
            for member in range(copy * taken, (copy + 1) * taken)
        ]
        return query, kv

    def _take_heads(self, whole: Tensor, axis: int, heads: Sequence[int | None]) -> Tensor:
        size = self.config.head_dim
        starts = [whole.shape[axis] if head is None else head * size for head in heads]
        return torch.cat([_padded_slice(whole, axis, start, size) for start in starts], dim=axis)


def _padded_slice(whole: Tensor, axis: int, start: int, size: int) -> Tensor:
    """`size` entries from `start`, with zeros for those past the end."""
    start = min(start, whole.shape[axis])
    present = whole.narrow(axis, start, min(size, whole.shape[axis] - start))
    if present.shape[axis] == size:
        return present
    missing = (*whole.shape[:axis], size - present.shape[axis], *whole.shape[axis + 1 :])
    return torch.cat([present, whole.new_zeros(missing)], dim=axis)
