"""Dropless top-k experts in static shapes, by three methods that give the same result."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from neuron_mixtral.core.graph import Primitives
from neuron_mixtral.model.attention import int_range
from neuron_mixtral.model.decoder import Layer
from neuron_mixtral.model.matrix import Matrix

BLOCK_SIZES = (128, 256, 512)
# Operations that a NeuronCore does in the time it reads a byte: 95 TFLOPS over 410 GiB/s on
# Inferentia2 and Trainium, and within a tenth of that on Trainium2.
OPERATIONS_PER_BYTE = 216


class Routing(NamedTuple):
    ids: Tensor  # [T, K] int32
    weights: Tensor  # [T, K] float32; a token's weights sum to 1


class Method(NamedTuple):
    """Pass `tokens` rows through each of `products` expert matrices."""

    kind: str  # "chosen" | "all" | "blocks"
    products: int
    tokens: int


def methods(tokens: int, experts: int, per_token: int) -> list[Method]:
    pairs = tokens * per_token
    return [
        Method("all", experts, tokens),
        Method("chosen", pairs, 1),
        # In the worst case every expert's last block holds a single token.
        *(Method("blocks", (pairs + experts * (size - 1)) // size, size) for size in BLOCK_SIZES),
    ]


def fastest_method(tokens: int, experts: int, per_token: int, weight_bytes: int) -> Method:
    """By modelled time: a product takes the longer of reading its matrix and multiplying by it."""

    def time(method: Method) -> float:
        return method.products * max(weight_bytes * OPERATIONS_PER_BYTE, 2 * method.tokens)

    return min(methods(tokens, experts, per_token), key=time)


def route(logits: Tensor, per_token: int) -> Routing:
    """The top K of logits [T, E] by repeated maxima, as Neuron has no sort. Ties go low."""
    index = int_range(logits.shape[1], logits)[None]
    ids, tops = [], []
    for _ in range(per_token):
        top = logits.amax(-1, keepdim=True)
        # With NaN logits nothing equals the maximum, and the id must still be in range.
        best = torch.where(logits == top, index, logits.shape[1] - 1).amin(-1, keepdim=True)
        logits = torch.where(index == best, -1e30, logits)
        ids.append(best)
        tops.append(top)
    return Routing(torch.cat(ids, dim=-1), torch.cat(tops, dim=-1).softmax(-1))


def swiglu(x: Tensor, gate: Matrix, up: Matrix, down: Matrix) -> Tensor:
    return down.apply(F.silu(gate.apply(x)) * up.apply(x))


def mix_experts(
    x: Tensor, routing: Routing, layer: Layer[Matrix], method: Method, primitives: Primitives
) -> Tensor:
    """x [T, H] through its routed experts. [T, H]."""
    (tokens, hidden), per_token = x.shape, routing.ids.shape[1]
    stacks = layer.gate, layer.up, layer.down
    experts = layer.gate.values.shape[0]

    if method.kind == "all":
        picked = routing.ids[:, :, None] == int_range(experts, x)  # [T, K, E]
        weights = torch.where(picked, routing.weights[:, :, None], 0.0).sum(1)
        outputs = swiglu(x.expand(experts, tokens, hidden), *stacks)  # [E, T, H]
        return (outputs.float() * weights.transpose(0, 1)[:, :, None]).sum(0).to(x.dtype)

    ids = routing.ids.reshape(-1)  # an expert for each (token, choice) pair
    if method.kind == "chosen":
        inputs = x[:, None].expand(tokens, per_token, hidden).reshape(-1, 1, hidden)
        outputs = swiglu(inputs, *(stack.select(ids) for stack in stacks))
    else:
        places, block_experts = _group(ids, experts, method.products, method.tokens)
        owners = int_range(tokens, x)[:, None].expand(tokens, per_token).reshape(-1)
        # A place that no pair takes reads token 0, and its result is never collected.
        sources = primitives.scatter(ids.new_zeros(method.products * method.tokens), places, owners)
        inputs = x.index_select(0, sources).reshape(method.products, method.tokens, hidden)
        outputs = swiglu(inputs, *(stack.select(block_experts) for stack in stacks))
        outputs = outputs.reshape(-1, hidden).index_select(0, places)
    outputs = outputs.reshape(tokens, per_token, hidden).float()
    return (outputs * routing.weights[:, :, None]).sum(1).to(x.dtype)


def _group(ids: Tensor, experts: int, blocks: int, size: int) -> tuple[Tensor, Tensor]:
    """Give each pair a place in a block of its own expert: places [T K], and experts [blocks]."""
    picked = (ids[:, None] == int_range(experts, ids)).float()  # [T K, E]
    arrivals = _running_sum(picked)  # counts, which float32 holds exactly
    block_starts = int_range(blocks, ids).float()[:, None] * size  # [blocks, 1]
    reserved = (block_starts < arrivals[-1:]).float().sum(0) * size  # [E], in whole blocks
    ends = _running_sum(reserved)
    places = (picked * (ends - reserved + arrivals - 1)).sum(-1)
    block_experts = (block_starts >= ends).float().sum(-1).clamp(max=experts - 1)
    return places.to(torch.int32), block_experts.to(torch.int32)


def _running_sum(x: Tensor) -> Tensor:
    """Inclusive sums along the first axis by doubling; `cumsum` lowers to quadratic work."""
    shift = 1
    while shift < x.shape[0]:
        x = torch.cat([x[:shift], x[shift:] + x[:-shift]])
        shift *= 2
    return x
