"""Grouped-query attention over a ring cache, in static shapes.

A slot has R cells and one scratch cell for padding. Position p lives in cell p mod R. With
R = 4, a row that starts at position 6 finds

    cell       0  1  2  3  scratch
    position   4  5  2  3  -

and with a window of 4 its first token sees positions 3, 4, 5 and itself. What a cell holds follows
from the row's start alone, so a reused slot needs no clearing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from neuron_mixtral.core.graph import Primitives
from neuron_mixtral.model.window import window_start

# Finite, because infinities in a softmax give NaN on Neuron.
MASKED = -30000.0


class Rows(NamedTuple):
    """A step's rows, as int32 tensors."""

    tokens: Tensor  # [B, Q], right-padded
    start: Tensor  # [B] tokens already cached
    length: Tensor  # [B] real tokens; 0 in an idle row
    slot: Tensor  # [B]


class Addresses(NamedTuple):
    """Where a step's tokens look and write. The same for every layer."""

    positions: Tensor  # [T], 0 for padding
    sees_cached: Tensor  # [B, 1, Q, C]
    sees_fresh: Tensor  # [B, 1, Q, Q]
    write_cells: Tensor  # [T], into the cache's first axis


def int_range(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def address(rows: Rows, window: int | None, ring: int, context: int) -> Addresses:
    """Derive masks and cache cells from positions. Needs `context >= min(start, ring)`."""
    column = int_range(rows.tokens.shape[1], rows.start)[None]  # [1, Q]
    start, length = rows.start[:, None], rows.length[:, None]
    positions = start + column  # [B, Q]
    first = window_start(positions, window)[:, :, None]

    # fmod is a single instruction, and adding `ring` keeps its operand from being negative.
    age = torch.fmod(start - 1 + ring - int_range(context, start)[None], ring)
    held = (start - 1 - age)[:, None, :]  # [B, 1, C]; negative where nothing is held yet
    fresh = positions[:, None, :]
    sees_fresh = (fresh >= first) & (fresh <= positions[:, :, None])

    real = column < length
    kept = real & (column >= length - ring)  # a chunk wider than the ring keeps its end
    cells = torch.where(kept, torch.fmod(positions, ring), ring) + rows.slot[:, None] * (ring + 1)
    return Addresses(
        positions=torch.where(real, positions, 0).reshape(-1),
        sees_cached=(held >= first)[:, None],
        sees_fresh=sees_fresh[:, None],
        write_cells=cells.reshape(-1),
    )


def read_ring(
    cache: Tensor,  # [slots (R + 1), kv_heads, D]
    starts: Sequence[Tensor] | None,  # each row's first cell; None if row i is slot i
    ring: int,
    context: int,
    primitives: Primitives,
) -> Tensor:
    """The first C cells of each row's ring: [B, C, kv_heads, D]."""
    if starts is None:
        return cache.reshape(-1, ring + 1, *cache.shape[1:])[:, :context]
    rings = [primitives.slice_at(cache, start, context) for start in starts]
    return rings[0][None] if len(rings) == 1 else torch.stack(rings)


def attend(
    queries: Tensor,  # [B, Q, heads, D]
    cached: tuple[Tensor, Tensor],  # keys and values, [B, C, kv_heads, D]
    fresh: tuple[Tensor, Tensor],  # keys and values, [B, Q, kv_heads, D]
    addresses: Addresses,
    scale: float,
) -> Tensor:
    """One softmax over the cached and the fresh keys, without joining them. [B, Q, heads, D]."""
    batch, width, heads, head_dim = queries.shape
    # The query heads of a group become extra rows, so no KV head is ever repeated.
    grouped = batch, fresh[0].shape[2], -1
    queries = queries.transpose(1, 2).reshape(*grouped, head_dim)

    def score(keys: Tensor, visible: Tensor) -> Tensor:
        scores = torch.einsum("bkqd,bckd->bkqc", queries, keys).float() * scale
        return torch.where(visible, scores.reshape(batch, heads, width, -1), MASKED)

    def mix(weights: Tensor, values: Tensor) -> Tensor:
        weights = weights.to(values.dtype).reshape(*grouped, values.shape[1])
        return torch.einsum("bkqc,bckd->bkqd", weights, values)

    old, new = score(cached[0], addresses.sees_cached), score(fresh[0], addresses.sees_fresh)
    peak = torch.maximum(old.amax(-1, keepdim=True), new.amax(-1, keepdim=True))
    old, new = (old - peak).exp(), (new - peak).exp()
    total = old.sum(-1, keepdim=True) + new.sum(-1, keepdim=True)
    mixed = mix(old / total, cached[1]) + mix(new / total, fresh[1])
    return mixed.reshape(batch, heads, width, head_dim).transpose(1, 2)
