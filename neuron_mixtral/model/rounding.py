"""Rounds groups of weights to four bits with the least squared error.

Compiled by Numba: in torch, the search takes ten times as long, and minutes for Mixtral.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numba import njit
from torch import Tensor

Array = np.ndarray
f32 = np.float32
_SIZE = 32  # of a group; a constant, so that its loops are whole vectors
_PIECE = 2**14  # groups that a thread widens to float32 at a time
# The steps that a group's range is first divided into. Above 15 the ends are clipped.
_TRIALS = (f32(14.6), f32(15.2), f32(15.8), f32(16.4))
_compiled = njit(
    nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"}
)


def to_four_bits(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[N, 32] as `codecs.Int4` stores it: bytes [N, 16], float16 scales [N], and zeros [N]."""
    count = len(groups)
    values, zero = np.empty((count, _SIZE // 2), np.uint8), np.empty(count, np.uint8)
    scale = np.empty(count, np.float16)

    def piece(start: int) -> None:
        part = slice(start, start + _PIECE)
        wide = _widened(groups[part])
        scale[part] = np.maximum(_fit(wide, zero[part]), 2.0**-24)
        _round(wide, scale[part].astype(f32), zero[part], values[part])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(piece, range(0, count, _PIECE)))
    return torch.from_numpy(values), torch.from_numpy(scale), torch.from_numpy(zero)


def _widened(groups: Tensor) -> Array:
    """Not by torch, which would start a team of threads for each of ours."""
    if groups.dtype == torch.bfloat16:
        return np.left_shift(groups.view(torch.uint16).numpy(), 16, dtype=np.uint32).view(f32)
    return np.ascontiguousarray(groups.numpy(), f32)


@_compiled
def _nearest(x: f32) -> f32:
    x = x if x > f32(0) else f32(0)
    return np.rint(x if x < f32(15) else f32(15))


@_compiled
def _fit(groups: Array, eighths: Array) -> Array:
    """Each group's scale, and into `eighths` its zero.

    A trial rounds to a grid, and then fits the grid to those q by least squares. The last trial
    goes on from the best of the others.
    """
    scales, w = np.empty(len(groups), f32), np.empty(_SIZE, f32)
    bits = groups.view(np.int32)
    for n in range(len(groups)):
        # The extremes, and 0. As integers they vectorise: positive floats sort as signed ones,
        # and negative floats come last among unsigned ones.
        top, bottom, total = np.int32(0), np.uint32(0), f32(0)
        for i in range(_SIZE):
            top, bottom = max(top, bits[n, i]), max(bottom, np.uint32(bits[n, i]))
            total += groups[n, i]
        high, low = np.int32(top).view(f32), min(np.uint32(bottom).view(f32), f32(0))
        span, mean = max(high - low, f32(1e-7)), total / f32(_SIZE)
        for i in range(_SIZE):
            w[i] = (groups[n, i] - mean) * (f32(1) / span)
        # A grid is q = w * steps + centre. Its gain is the variance that it explains.
        middle, offset = (mean - (low + high) * f32(0.5)) / span, mean / span
        steps, centre, gain = f32(15), (mean - low) / span * f32(15), f32(0)
        for trial in range(len(_TRIALS) + 1):
            slope, shift = steps, centre
            if trial < len(_TRIALS):
                slope, shift = _TRIALS[trial], middle * _TRIALS[trial] + f32(7.5)
            sums = squares = products = f32(0)
            for i in range(_SIZE):
                q = _nearest(w[i] * slope + shift)
                sums, squares, products = sums + q, squares + q * q, products + q * w[i]
            average = sums / f32(_SIZE)
            fitted = (squares - sums * average) / products
            if fitted > 1 and products / fitted > gain and 0 <= average - offset * fitted < 31:
                steps, centre, gain = fitted, average, products / fitted
        scales[n] = span / steps + total * f32(0)  # so that NaN is not hidden
        eighths[n] = np.rint(max(centre - offset * steps, f32(0)) * f32(8))
    return scales


@_compiled
def _round(groups: Array, scales: Array, eighths: Array, values: Array) -> None:
    for n in range(len(groups)):
        inverse, zero = f32(1) / scales[n], f32(eighths[n]) / f32(8)
        for i in range(_SIZE // 2):
            low = _nearest(groups[n, i] * inverse + zero)
            high = _nearest(groups[n, _SIZE // 2 + i] * inverse + zero)
            values[n, i] = np.int32(low + high * f32(16))
