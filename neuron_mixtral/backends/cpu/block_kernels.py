"""The CPU kernels for weights in blocks.

A matrix is a list of panels [panels, 2]: each one's address, and that of the code that multiplies
by it. So it may lie anywhere, in several formats, and these kernels are compiled once for all.
"""

import numpy as np
from numba import prange

from neuron_mixtral.backends.cpu import kernels
from neuron_mixtral.backends.cpu.block_products import RECORD, run_product, write_record
from neuron_mixtral.backends.cpu.kernels import Array, f32, serial, threaded
from neuron_mixtral.backends.cpu.lanes import ROWS

_WORDS = RECORD // 4


@serial
def _place(array: Array, row: int, column: int) -> np.int64:
    return np.int64(array.ctypes.data) + row * array.strides[0] + 4 * column


@serial
def _inputs(x: Array, is_exact: bool) -> Array:
    """Tokens as the products read them."""
    if is_exact:
        return x
    records = np.empty((len(x), x.shape[1] // 32 * _WORDS), f32)
    for token in range(len(x)):
        _round(records, x, token, token + 1, 0, x.shape[1])
    return records


@serial
def _round(records: Array, x: Array, first: int, last: int, column: int, end: int) -> None:
    for token in range(first, last):
        for group in range(column // 32, end // 32):
            write_record(_place(x, token, 32 * group), _place(records, token, _WORDS * group))


@serial
def _product(
    out: Array,
    column: int,
    x: Array,
    first: int,
    last: int,
    depth: int,
    panels: Array,
    at: int,
    following: np.int64,
) -> None:
    """Rows `first` to `last` of x, times panel `at`, into the same rows of `out` from `column`."""
    tokens, results = _place(x, first, 0), _place(out, first, column)
    panel, code, count = panels[at, 0], panels[at, 1], last - first
    run_product(code, panel, following, depth, tokens, x.strides[0], count, results, out.strides[0])


@serial
def _address(panels: Array, at: int) -> np.int64:
    return panels[min(at, len(panels) - 1), 0]


@threaded
def linear(x: Array, panels: Array, is_exact: bool) -> Array:
    """[T, in] to [T, ROWS panels]."""
    inputs, out = _inputs(x, is_exact), np.empty((len(x), len(panels) * ROWS), f32)
    count, depth = x.shape
    for task in prange(len(panels)):
        at = np.int64(task)
        _product(out, at * ROWS, inputs, 0, count, depth, panels, at, _address(panels, at + 1))
    return out


@serial
def _grouped(x: Array, places: Array, starts: Array, order: Array, is_exact: bool) -> Array:
    """Each pair's token at its place, with its inputs in its expert's `order` if there is one."""
    if not len(order):
        return kernels.spread(_inputs(x, is_exact), places)
    plain = kernels.spread(x, places)
    ordered = np.empty_like(plain)
    for expert in range(len(order)):
        for place in range(starts[expert], starts[expert + 1]):
            for i in range(x.shape[1]):
                ordered[place, i] = plain[place, order[expert, i]]
    return _inputs(ordered, is_exact)


@threaded
def mix_experts(
    x: Array,  # [T, H]
    ids: Array,  # [T, K]
    weights: Array,  # [T, K]
    experts: int,
    gate: Array,  # each stack lists one expert's panels after another's
    gate_order: Array,  # [E, H], or empty
    up: Array,
    up_order: Array,
    down: Array,
    is_exact: bool,
) -> Array:
    """As `kernels.mix_experts`. A panel of results is one group of the inputs of `down`."""
    places, starts, chosen = kernels.sort_by_expert(ids, experts)
    to_gate = _grouped(x, places, starts, gate_order, is_exact)
    to_up = _grouped(x, places, starts, up_order, is_exact) if len(up_order) else to_gate
    inner, outer, hidden = len(gate) // experts, len(down) // experts, x.shape[1]
    gates = np.empty((places.size, inner * ROWS), f32)
    ups = np.empty((places.size, inner * ROWS), f32)
    to_down = gates if is_exact else np.empty((places.size, inner * _WORDS), f32)
    for task in prange(inner * len(chosen)):
        panel, first, last, at, then = kernels.task_of(np.int64(task), chosen, starts, inner)
        column = panel * ROWS
        _product(gates, column, to_gate, first, last, hidden, gate, at, _address(up, at))
        _product(ups, column, to_up, first, last, hidden, up, at, _address(gate, then))
        kernels.swiglu(gates, ups, column, ROWS, first, last)
        if not is_exact:
            _round(to_down, gates, first, last, column, column + ROWS)
    outputs = np.empty((places.size, outer * ROWS), f32)
    for task in prange(outer * len(chosen)):
        panel, first, last, at, then = kernels.task_of(np.int64(task), chosen, starts, outer)
        following = _address(down, then)
        _product(outputs, panel * ROWS, to_down, first, last, inner * ROWS, down, at, following)
    return kernels.combine(outputs, places, weights, hidden)
