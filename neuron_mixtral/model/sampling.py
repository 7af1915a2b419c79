"""Sampling inside the graph: no sort, no random numbers, and no limit on candidates."""

from typing import Any

import torch
from torch import Tensor

from neuron_mixtral.core.step import Draw
from neuron_mixtral.model.attention import int_range

# Logits are laid out as this many lanes, a NeuronCore's partition count, so that reductions over
# the vocabulary can use the whole core even for a single row.
LANES = 128
ABSENT = -1e30
# exp(-UNDERFLOW) is 0 in float32, so lower scaled logits cannot be drawn.
UNDERFLOW = 104.0
BISECTIONS = 32


def sample(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """Draw from logits [B, V]: the tokens [B], and their log-probabilities under the model.

    `settings` [B, 5] has each row's `Draw`.
    The filters apply in transformers' order: temperature, top-k, top-p, min-p.
    """
    batch, vocab = logits.shape
    draws: Any = Draw._make(settings[:, :, None, None].unbind(1))  # each field is [B, 1, 1]
    padding = logits.new_full((batch, -vocab % LANES), ABSENT)
    x = (torch.cat([logits, padding], dim=-1) if vocab % LANES else logits).reshape(
        batch, LANES, -1
    )
    x = x - x.amax((1, 2), keepdim=True)  # [B, LANES, V / LANES], with the best token at 0
    index = int_range(x.shape[2], x) + int_range(LANES, x)[:, None] * x.shape[2]

    temperature = draws.temperature.clamp(min=1e-6)
    lowest = torch.where(index < vocab, x, 0.0).amin((1, 2), keepdim=True)
    floor = torch.maximum(lowest, -UNDERFLOW * temperature)
    mass = (x / temperature).clamp(min=-2 * UNDERFLOW).exp()  # relative to the best token's

    cut = _threshold(x, torch.ones_like(x), draws.top_k, floor)
    mass = torch.where((x >= cut) | (draws.top_k == 0), mass, 0.0)
    cut = _threshold(x, mass, draws.top_p * _total(mass), floor)
    mass = torch.where(((x >= cut) | (draws.top_p == 1)) & (mass >= draws.min_p), mass, 0.0)

    greedy = torch.where(x == 0, index, vocab - 1).amin((1, 2), keepdim=True)
    tokens = torch.where(draws.temperature > 0, _invert_cdf(mass, draws.uniform), greedy)
    logprobs = _total(torch.where(index == tokens, x, 0.0)) - _total(x.exp()).log()
    return tokens.reshape(batch), logprobs.reshape(batch)


def _total(x: Tensor) -> Tensor:
    return x.sum((1, 2), keepdim=True)


def _threshold(x: Tensor, weights: Tensor, needed: Tensor, floor: Tensor) -> Tensor:
    """The highest t in [floor, 0] at which the weights of `x >= t` sum to `needed` or more.

    Found by bisection, so logits closer than `floor / 2**32` count as tied.
    """
    low, span = floor, -floor
    for _ in range(BISECTIONS):
        span = span * 0.5
        middle = (low + span).clamp(max=0.0)
        low = torch.where(_total(torch.where(x >= middle, weights, 0.0)) >= needed, middle, low)
    return low


def _invert_cdf(mass: Tensor, uniform: Tensor) -> Tensor:
    """The token at `uniform` of the way through `mass` in id order: a lane, then a place in it."""
    lane_mass = mass.sum(2)
    lane, passed = _locate(lane_mass, (uniform * _total(mass))[:, 0])
    in_lane = int_range(LANES, mass)[:, None] == lane[:, :, None]
    place, _ = _locate(torch.where(in_lane, mass, 0.0).sum(1), passed)
    return (lane * mass.shape[2] + place)[:, :, None]


def _locate(mass: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The entry of mass [B, N] that covers `target` [B, 1], and how far into it that is.

    It is the last entry with mass that starts at or before the target, so rounding can never
    pick a token that was filtered out.
    """
    index = int_range(mass.shape[1], mass)
    before = torch.einsum("bi,ij->bj", mass, (index[:, None] < index).float())
    found = torch.where((before <= target) & (mass > 0), index, 0).amax(-1, keepdim=True)
    return found, target - torch.where(index == found, before, 0.0).sum(-1, keepdim=True)
