"""How each quantisation method stores a matrix of N outputs and K inputs, as several tensors."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from neuron_mixtral.checkpoint.schemes import Scheme
from neuron_mixtral.core.settings import ceil_div

Shape = tuple[int, ...]
Parts = Mapping[str, Tensor]  # by the last piece of their names
FLOATS = "bfloat16", "float16", "float32", "float64"
_WORDS, _INDICES = ("int32",), ("int32", "int64")


class Expected(NamedTuple):
    shapes: list[Shape]  # any of these
    dtypes: tuple[str, ...]
    is_needed: bool = True


class Decoded(NamedTuple):
    """`weight[n, k] = (values[n, k] - zero[n, g]) * scale[n, g]`, where input k is in group g."""

    values: Tensor
    scale: Tensor  # [N, groups], or less if it broadcasts
    zero: Tensor


class Packing(NamedTuple):
    marks: tuple[str, ...]  # a matrix that has one of these parts is quantised
    parts: Callable[[Scheme, int, int], dict[str, Expected]]
    decode: Callable[[Scheme, Parts, int, int], Decoded]
    groups: str = ""  # the part that gives each input's group


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields that fill each row from its low bits. Three-bit ones straddle bytes."""
    period = bits // math.gcd(bits, 8)
    stream = words.contiguous().view(torch.uint8).unflatten(-1, (-1, period))
    fields = []
    for at, shift in (divmod(bit, 8) for bit in range(0, 8 * period, bits)):
        field = stream[..., at] >> shift
        if shift + bits > 8:
            field |= stream[..., at + 1] << (8 - shift)
        fields.append(field & (2**bits - 1))
    return torch.stack(fields, dim=-1).flatten(-2)


def _sizes(scheme: Scheme, outputs: int, inputs: int) -> tuple[int, int, int]:
    """The groups, and the words that the outputs and the inputs pack into."""
    groups = ceil_div(inputs, scheme.group or inputs)
    return groups, ceil_div(outputs * scheme.bits, 32), ceil_div(inputs * scheme.bits, 32)


def _awq_parts(scheme: Scheme, outputs: int, inputs: int) -> dict[str, Expected]:
    groups, words, _ = _sizes(scheme, outputs, inputs)
    return {
        "qweight": Expected([(inputs, words)], _WORDS),
        "qzeros": Expected([(groups, words)], _WORDS),
        "scales": Expected([(groups, outputs)], FLOATS),
    }


def _awq(_: Scheme, parts: Parts, outputs: int, __: int) -> Decoded:
    def by_output(words: Tensor) -> Tensor:
        """A word's fields are its even outputs, and then its odd ones."""
        return _fields(words, 4).T.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)[:outputs]

    return Decoded(by_output(parts["qweight"]), parts["scales"].T, by_output(parts["qzeros"]))


def _gptq_parts(scheme: Scheme, outputs: int, inputs: int) -> dict[str, Expected]:
    *_, words = _sizes(scheme, outputs, inputs)
    return _awq_parts(scheme, outputs, inputs) | {
        "qweight": Expected([(words, outputs)], _WORDS),
        "g_idx": Expected([(inputs,)], _INDICES, scheme.act_order),
    }


def _gptq(scheme: Scheme, parts: Parts, outputs: int, inputs: int, added: int) -> Decoded:
    """The first version of the format stores each zero less one."""
    zero = _fields(parts["qzeros"], scheme.bits).T[:outputs].int() + added
    return Decoded(_fields(parts["qweight"].T, scheme.bits)[:, :inputs], parts["scales"].T, zero)


def _scales(scheme: Scheme, outputs: int, inputs: int) -> list[Shape]:
    """One for each group, or with no groups one for each output or for the whole matrix."""
    own = ceil_div(outputs, scheme.rows), _sizes(scheme, outputs, inputs)[0]
    return [own] if scheme.group else [own, (outputs,), (), (1,), (1, 1)]


def _by_output(scheme: Scheme, stored: Tensor, outputs: int) -> Tensor:
    table = stored if stored.dim() == 2 else stored.reshape(-1, 1)
    return table.float().repeat_interleave(scheme.rows, 0)[:outputs]


def _packed_parts(scheme: Scheme, outputs: int, inputs: int) -> dict[str, Expected]:
    groups, zero_words, words = _sizes(scheme, outputs, inputs)
    zeros = {"weight_zero_point": Expected([(zero_words, groups)], _WORDS)}
    return {
        "weight_packed": Expected([(outputs, words)], _WORDS),
        "weight_scale": Expected(_scales(scheme, outputs, inputs), FLOATS),
        "weight_shape": Expected([(2,)], _INDICES, False),
        "weight_g_idx": Expected([(inputs,)], _INDICES, scheme.act_order),
    } | (zeros if scheme.has_zeros else {})


def _packed(scheme: Scheme, parts: Parts, outputs: int, inputs: int) -> Decoded:
    """Values and zeros are signed, and stored with half their range added."""
    zero = torch.tensor(2 ** (scheme.bits - 1))
    if scheme.has_zeros:
        zero = _fields(parts["weight_zero_point"].T, scheme.bits).T[:outputs]
    values = _fields(parts["weight_packed"], scheme.bits)[:, :inputs]
    return Decoded(values, _by_output(scheme, parts["weight_scale"], outputs), zero)


def _scaled_parts(scheme: Scheme, outputs: int, inputs: int) -> dict[str, Expected]:
    scales, narrow = _scales(scheme, outputs, inputs), ("float8_e4m3fn", "float8_e5m2", "int8")
    return {
        "weight": Expected([(outputs, inputs)], narrow),
        "weight_scale": Expected(scales, FLOATS, False),
        "weight_scale_inv": Expected(scales, FLOATS, False),  # it multiplies too
        "weight_zero_point": Expected(scales, narrow, scheme.has_zeros),
    }


def _scaled(scheme: Scheme, parts: Parts, outputs: int, _: int) -> Decoded:
    scale = parts["weight_scale" if "weight_scale" in parts else "weight_scale_inv"]
    zero = parts.get("weight_zero_point", torch.zeros_like(scale))
    return Decoded(parts["weight"], *(_by_output(scheme, each, outputs) for each in (scale, zero)))


PACKINGS = {
    "awq": Packing(("qweight",), _awq_parts, _awq),
    "gptq": Packing(("qweight",), _gptq_parts, partial(_gptq, added=1), "g_idx"),
    "gptq_v2": Packing(("qweight",), _gptq_parts, partial(_gptq, added=0), "g_idx"),
    "pack-quantized": Packing(("weight_packed",), _packed_parts, _packed, "weight_g_idx"),
    "scaled": Packing(("weight_scale", "weight_scale_inv"), _scaled_parts, _scaled),
}
