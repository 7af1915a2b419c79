"""Every weight, declared once. Specs, sharding, loading, quantising and pricing read this table."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from neuron_mixtral.core.config import ModelConfig
from neuron_mixtral.core.settings import Settings
from neuron_mixtral.model.codecs import GROUP, QUANTIZERS, Codec, Int4, Int8, Plain

Shape = tuple[int, ...]
Along = Literal["qkv", "heads", "ffn", "vocab", "hidden"]


class Split(NamedTuple):
    axis: int
    along: Along  # what that axis counts


class Weight(NamedTuple):
    shape: Shape  # of the whole model's. Matrices are [..., out, in], as checkpoints have them
    split: Split | None  # None: every rank holds all of it
    codec: Codec
    # The checkpoint's tensors that make it, joined along their first axis. None: its namesake.
    sources: Mapping[str, Shape] | None = None
    # What a step reads: all of it, its tokens' rows, or the matrices of their experts.
    reads: Literal["all", "rows", "experts"] = "all"


class MatrixCodecs(NamedTuple):
    qkv: Codec
    out: Codec
    experts: Codec
    head: Codec


def matrix_codecs(config: ModelConfig, settings: Settings) -> MatrixCodecs:
    codec = QUANTIZERS[settings.quantize] if settings.quantize else Plain(settings.dtype, True)
    if not isinstance(codec, Int4):
        return MatrixCodecs(codec, codec, codec, codec)

    def if_whole_groups(*inputs: int) -> Codec:
        return Int8() if any(count % GROUP for count in inputs) else codec

    # Ranks divide `out` by heads. The head of the model is small, and every logit feels its error.
    return MatrixCodecs(
        qkv=if_whole_groups(config.hidden_size),
        out=if_whole_groups(config.head_dim),
        experts=if_whole_groups(config.hidden_size, config.ffn_size),
        head=Int8(),
    )


def weight_table(config: ModelConfig, settings: Settings) -> dict[str, Weight]:
    """In loading order."""
    hidden, ffn, experts, vocab = (
        config.hidden_size,
        config.ffn_size,
        config.experts,
        config.vocab_size,
    )
    widths = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
    widths = {role: heads * config.head_dim for role, heads in widths.items()}
    qkv = sum(widths.values())
    plain, codecs = Plain(settings.dtype), matrix_codecs(config, settings)
    expert = partial(Weight, codec=codecs.experts, reads="experts")

    def layer(prefix: str) -> dict[str, Weight]:
        projections = {prefix + role: (width, hidden) for role, width in widths.items()}
        biases = {f"{prefix}{role}_bias": (width,) for role, width in widths.items()}
        roles = {
            "attention_norm": Weight((hidden,), None, plain),
            "qkv": Weight((qkv, hidden), Split(0, "qkv"), codecs.qkv, projections),
            "qkv_bias": Weight((qkv,), Split(0, "qkv"), plain, biases),
            "out": Weight((hidden, widths["q"]), Split(1, "heads"), codecs.out),
            "ffn_norm": Weight((hidden,), None, plain),
            "router": Weight((experts, hidden), None, Plain("float32", True)),
            "gate": expert((experts, ffn, hidden), Split(1, "ffn")),
            "up": expert((experts, ffn, hidden), Split(1, "ffn")),
            "down": expert((experts, hidden, ffn), Split(2, "ffn")),
        }
        present = {"qkv_bias": config.qkv_bias, "router": experts > 1}
        return {prefix + role: each for role, each in roles.items() if present.get(role, True)}

    table = {
        "rotary": Weight((settings.positions, config.head_dim), None, Plain("float32"), {}, "rows"),
        "embedding": Weight((vocab, hidden), Split(1, "hidden"), plain, reads="rows"),
        "head": Weight((vocab, hidden), Split(0, "vocab"), codecs.head),
        "norm": Weight((hidden,), None, plain),
    }
    for index in range(config.layers):
        table |= layer(f"layers.{index}.")
    return table


def sources_of(name: str, weight: Weight) -> Mapping[str, Shape]:
    return {name: weight.shape} if weight.sources is None else weight.sources


def checkpoint_shapes(config: ModelConfig) -> dict[str, Shape]:
    """Every tensor that a checkpoint must have, under our names."""
    table = weight_table(config, Settings())
    return {k: v for name, weight in table.items() for k, v in sources_of(name, weight).items()}


# Weights by role, such as "qkv". A matrix is in whatever form the backend multiplies by.
Roles = dict[str, Any]


class Weights(NamedTuple):
    model: Roles
    layers: list[Roles]

    @staticmethod
    def gather(
        table: Mapping[str, Weight], tensors: Mapping[str, Any], matrix: Callable[[str], Any]
    ) -> "Weights":
        groups: dict[str, Roles] = {}
        for name, weight in table.items():
            group, _, role = name.rpartition(".")
            value = matrix(name) if weight.codec.is_matrix else tensors[name]
            groups.setdefault(group, {})[role] = value
        return Weights(groups.pop(""), list(groups.values()))
