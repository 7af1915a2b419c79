"""The CPU kernels. Activations are float32; weights are read as stored (see `simd`).

Scales are [panels, PANEL] for int8 weights and empty otherwise.
"""

import numpy as np
from numba import njit, prange

from neuron_mixtral.backends.cpu.simd import PANEL, TILE, narrow, power_of_two, tile

Array = np.ndarray
f32 = np.float32

# Sums may be reordered to vectorise, but NaN must still show.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "cache": True}
_serial = njit(nogil=True, **_OPTIONS)
_threaded = njit(nogil=True, parallel=True, **_OPTIONS)


@njit(error_model="numpy", cache=True)
def _exp(x: f32) -> f32:
    """exp to float32 precision, with no library call to keep a loop from vectorising."""
    x = f32(-87) if x < f32(-87) else f32(87) if x > f32(87) else x
    doublings = np.floor(x * f32(1.44269504) + f32(0.5))
    r = x - doublings * f32(0.693359375) + doublings * f32(2.12194440e-4)  # ln 2, in two parts
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * power_of_two(np.int32(doublings))


@_serial
def _address(panels: Array, at: int) -> np.int64:
    return np.int64(panels.ctypes.data) + np.int64(at) * panels.strides[0]


@_serial
def _product(
    out: Array,
    column: int,
    x: Array,
    first: int,
    last: int,
    panels: Array,
    scales: Array,
    at: int,
    following: np.int64,
) -> None:
    """Rows `first` to `last` of x, times panel `at`, into the same rows of `out` from `column`."""
    tiles = (last - first + TILE - 1) // TILE
    size = (last - first + tiles - 1) // tiles  # even, as a tile of few tokens is bound by loads
    depth = panels.shape[1]
    tile(out, first, column, x, first, size, panels, at, depth, following)
    for row in range(first + size, last, size):  # the panel is in the cache by now
        tile(out, row, column, x, row, min(size, last - row), panels, at, depth, None)
    if len(scales):
        for row in range(first, last):
            results = out[row, column : column + PANEL]
            for i in range(PANEL):
                results[i] *= scales[at, i]


@_threaded
def linear(x: Array, panels: Array, scales: Array) -> Array:
    """[T, in] to [T, out], with `out` rounded up to whole panels."""
    out = np.empty((len(x), len(panels) * PANEL), f32)
    for panel in prange(len(panels)):
        _product(
            out, panel * PANEL, x, 0, len(x), panels, scales, panel, _address(panels, panel + 1)
        )
    return out


@_serial
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    out = np.empty_like(x)
    for token in range(len(x)):
        total = f32(0)
        for i in range(len(weight)):
            total += x[token, i] * x[token, i]
        scale = f32(1 / np.sqrt(total / len(weight) + eps))
        for i in range(len(weight)):
            out[token, i] = x[token, i] * scale * weight[i]
    return out


@_serial
def _route(logits: Array, experts: int, per_token: int) -> tuple[Array, Array, Array]:
    """Sort the (token, choice) pairs by expert: each pair's place and weight [T, K], and each
    expert's first place [E + 1]. Overwrites the logits."""
    places = np.empty((len(logits), per_token), np.int64)
    weights = np.empty((len(logits), per_token), f32)
    starts = np.zeros(experts + 1, np.int64)
    for token in range(len(logits)):
        for choice in range(per_token):
            expert = np.argmax(logits[token, :experts])
            places[token, choice], weights[token, choice] = expert, logits[token, expert]
            logits[token, expert] = -np.inf
            starts[expert + 1] += 1
        peak, total = weights[token, 0], f32(0)
        for choice in range(per_token):
            weights[token, choice] = _exp(weights[token, choice] - peak)
            total += weights[token, choice]
        for choice in range(per_token):
            weights[token, choice] /= total
    starts = np.cumsum(starts)
    taken = starts.copy()
    for token in range(len(logits)):
        for choice in range(per_token):
            expert = places[token, choice]
            places[token, choice] = taken[expert]
            taken[expert] += 1
    return places, weights, starts


@_serial
def _group(x: Array, places: Array, starts: Array) -> tuple[Array, Array]:
    """The tokens in their places [T K, H], and the experts that have any."""
    grouped = np.empty((places.size, x.shape[1]), f32)
    for token in range(len(x)):
        for place in places[token]:
            for i in range(x.shape[1]):
                grouped[place, i] = x[token, i]
    return grouped, np.nonzero(starts[1:] - starts[:-1])[0]


@_serial
def _swiglu(gates: Array, ups: Array, column: int, first: int, last: int) -> None:
    for row in range(first, last):
        gate, up = gates[row, column : column + PANEL], ups[row, column : column + PANEL]
        for i in range(PANEL):
            gate[i] = gate[i] * up[i] / (f32(1) + _exp(-gate[i]))


@_serial
def _combine(outputs: Array, places: Array, weights: Array, width: int) -> Array:
    mixed = np.zeros((len(places), width), f32)
    for token in range(len(places)):
        for choice in range(places.shape[1]):
            output, weight = outputs[places[token, choice]], weights[token, choice]
            for i in range(width):
                mixed[token, i] += weight * output[i]
    return mixed


@_serial
def _task(task: int, chosen: Array, starts: Array, panels: int) -> tuple[int, int, int, int, int]:
    """A task's column and rows, then its panel and the next task's.

    Every thread takes the same panels of every expert, so uneven routing costs no balance.
    """
    panel, expert = task // len(chosen), chosen[task % len(chosen)]
    then = chosen[(task + 1) % len(chosen)] * panels + (task + 1) // len(chosen)
    return panel * PANEL, starts[expert], starts[expert + 1], expert * panels + panel, then


@_threaded
def mix_experts(
    x: Array,  # [T, H]
    logits: Array,  # [T, at least E]
    experts: int,
    per_token: int,
    gate: Array,  # each stack holds one expert's panels after another's
    gate_scales: Array,
    up: Array,
    up_scales: Array,
    down: Array,
    down_scales: Array,
) -> Array:
    """Reads each chosen expert once, and no other. [T, H]."""
    places, weights, starts = _route(logits, experts, per_token)
    grouped, chosen = _group(x, places, starts)
    inner, outer = len(gate) // experts, len(down) // experts
    gates = np.empty((len(grouped), inner * PANEL), f32)
    ups = np.empty((len(grouped), inner * PANEL), f32)
    for task in prange(inner * len(chosen)):
        column, first, last, at, then = _task(np.int64(task), chosen, starts, inner)
        _product(gates, column, grouped, first, last, gate, gate_scales, at, _address(up, at))
        _product(ups, column, grouped, first, last, up, up_scales, at, _address(gate, then))
        _swiglu(gates, ups, column, first, last)
    outputs = np.empty((len(grouped), outer * PANEL), f32)
    for task in prange(outer * len(chosen)):
        column, first, last, at, then = _task(np.int64(task), chosen, starts, outer)
        _product(outputs, column, gates, first, last, down, down_scales, at, _address(down, then))
    return _combine(outputs, places, weights, x.shape[1])


@_serial
def _rotate(out: Array, x: Array, angles: Array, scale: f32) -> None:
    half = len(angles) // 2
    for i in range(half):
        cos, sin = angles[i] * scale, angles[half + i] * scale
        out[i], out[half + i] = x[i] * cos - x[half + i] * sin, x[half + i] * cos + x[i] * sin


@_serial
def _softmax(scores: Array) -> None:
    peak, total = scores[0], f32(0)
    for i in range(len(scores)):
        peak = max(peak, scores[i])
    for i in range(len(scores)):
        scores[i] = _exp(scores[i] - peak)
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total


@_serial
def _attend_head(
    out: Array,  # [T, heads, D]
    qkv: Array,  # [T, heads + 2 kv_heads, D]
    rotary: Array,  # [T, D]
    cells: Array,  # [T] where each token is cached
    visible: Array,  # [T] the cells, counted from 0, that it sees
    first: int,
    last: int,
    kv_head: int,
    keys: Array,  # [R / PANEL, D, PANEL]
    values: Array,  # [D / PANEL, R, PANEL]
    scale: f32,
) -> None:
    """One KV head of one row. Tokens go in turn, each written to the ring before it looks."""
    heads, head_dim = out.shape[1:]
    kv_heads = (qkv.shape[1] - heads) // 2
    group = heads // kv_heads
    key, queries = np.empty(head_dim, f32), np.empty((group, head_dim), f32)
    scores = np.empty((group, visible[last - 1] + PANEL), f32)
    mixed = np.empty((group, len(values) * PANEL), f32)
    for token in range(first, last):
        cell, count = cells[token], visible[token]
        _rotate(key, qkv[token, heads + kv_head], rotary[token], f32(1))
        value = qkv[token, heads + kv_heads + kv_head]
        for i in range(head_dim):
            keys[cell // PANEL, i, cell % PANEL] = narrow(key[i], keys)
            values[i // PANEL, cell, i % PANEL] = narrow(value[i], values)
        for head in range(group):
            _rotate(queries[head], qkv[token, kv_head * group + head], rotary[token], scale)
        for head in range(0, group, TILE):
            size = min(TILE, group - head)
            for panel in range((count + PANEL - 1) // PANEL):
                tile(scores, head, panel * PANEL, queries, head, size, keys, panel, head_dim, None)
            for member in range(head, head + size):
                _softmax(scores[member, :count])
            for panel in range(len(values)):
                tile(mixed, head, panel * PANEL, scores, head, size, values, panel, count, None)
        for head in range(group):
            for i in range(head_dim):
                out[token, kv_head * group + head, i] = mixed[head, i]


@_threaded
def attend(
    qkv: Array,  # [T, heads + 2 kv_heads, D]
    rotary: Array,
    cells: Array,
    visible: Array,
    bounds: Array,  # [B + 1] each row's first token
    slots: Array,  # [B]
    keys: Array,  # [slots, kv_heads, ...]
    values: Array,
    scale: float,
) -> Array:
    """[T, heads, D]."""
    kv_heads, rows = keys.shape[1], len(slots)
    out = np.empty((len(qkv), qkv.shape[1] - 2 * kv_heads, qkv.shape[2]), f32)
    for task in prange(kv_heads * rows):
        head, row = np.int64(task) // rows, np.int64(task) % rows
        first, last, slot = bounds[row], bounds[row + 1], slots[row]
        ring_keys, ring_values = keys[slot, head], values[slot, head]
        _attend_head(
            out, qkv, rotary, cells, visible, first, last, head, ring_keys, ring_values, f32(scale)
        )
    return out
