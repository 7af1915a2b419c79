"""The Mixtral decoder: the one function that every backend runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from neuron_mixtral.core.config import ModelConfig

M = TypeVar("M")  # a matrix, in whatever form the backend multiplies by


@dataclass(frozen=True)
class Layer(Generic[M]):
    attention_norm: Tensor  # [H]
    qkv: M  # [(heads + 2 kv_heads) D, H]
    qkv_bias: Tensor | None
    out: M  # [H, heads D]
    ffn_norm: Tensor  # [H]
    router: M | None  # [E, H] in float32; None in a dense model
    gate: M  # [E, I, H]
    up: M  # [E, I, H]
    down: M  # [E, H, I]


@dataclass(frozen=True)
class Weights(Generic[M]):
    embedding: Tensor  # [whole V, a share of H]
    layers: list[Layer[M]]
    norm: Tensor  # [H]
    head: M  # [V, H]

    @staticmethod
    def named(
        config: ModelConfig, tensors: Mapping[str, Tensor], matrix: Callable[[str], M]
    ) -> "Weights[M]":
        """Gather weights by the names that `Layout.weight_specs` gives them."""
        layers = [
            Layer(
                attention_norm=tensors[f"layers.{i}.attention_norm"],
                qkv=matrix(f"layers.{i}.qkv"),
                qkv_bias=tensors[f"layers.{i}.qkv_bias"] if config.qkv_bias else None,
                out=matrix(f"layers.{i}.out"),
                ffn_norm=tensors[f"layers.{i}.ffn_norm"],
                router=matrix(f"layers.{i}.router") if config.experts > 1 else None,
                gate=matrix(f"layers.{i}.gate"),
                up=matrix(f"layers.{i}.up"),
                down=matrix(f"layers.{i}.down"),
            )
            for i in range(config.layers)
        ]
        return Weights(tensors["embedding"], layers, tensors["norm"], matrix("head"))


class Ops(Protocol[M]):
    """The operations of one step. They know its rows and its cache; the decoder does not."""

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor: ...

    def norm(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, matrix: M) -> Tensor: ...

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Rotate, attend within each row's window, and cache the new keys and values."""
        ...

    def experts(self, x: Tensor, layer: Layer[M]) -> Tensor:
        """Each token through the experts that the router chooses for it, none dropped."""
        ...

    def all_reduce(self, x: Tensor) -> Tensor: ...

    def all_gather(self, x: Tensor) -> Tensor: ...


def decode(
    config: ModelConfig, ops: Ops[M], weights: Weights[M], tokens: Tensor, last: Tensor
) -> Tensor:
    """Run `tokens` [T], and return float32 logits [B, whole V] at the indices `last` [B]."""
    x = ops.all_gather(ops.embed(tokens, weights.embedding))[:, : config.hidden_size]
    x = _scaled(x, config.embedding_scale)  # [T, H]
    for index, layer in enumerate(weights.layers):
        qkv = ops.linear(ops.norm(x, layer.attention_norm), layer.qkv)
        if layer.qkv_bias is not None:
            qkv = qkv + layer.qkv_bias
        attended = ops.linear(ops.attend(index, qkv), layer.out)
        x = x.add(ops.all_reduce(attended), alpha=config.residual_scale)
        mixed = ops.experts(ops.norm(x, layer.ffn_norm), layer)
        x = x.add(ops.all_reduce(mixed), alpha=config.residual_scale)
    logits = ops.linear(ops.norm(x.index_select(0, last), weights.norm), weights.head)
    # The slice drops the rows that pad the vocabulary, so they can never be sampled.
    logits = ops.all_gather(logits)[:, : config.vocab_size]
    return _scaled(logits.float(), config.logit_scale)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
