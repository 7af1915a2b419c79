"""The old library's (input_ids, cache_ids, start_ids), as rows of our step."""

from typing import Any

import torch

from neuron_mixtral.core.step import Row
from neuron_mixtral.errors import RequestError


def left_padded(
    ids: list[list[int]], cache_ids: Any, start_ids: Any
) -> tuple[list[Row], list[int]]:
    """The rows, and each one's padding. `start_ids` is the cache id of a row's first real token.

    The padding is never computed, which is why it cannot put a NaN in the cache. Positions count
    from the first real token; rotary attention depends only on their differences.
    """
    width = len(ids[0])
    columns = _integers("cache_ids", cache_ids, list(range(width)))
    if not columns or columns != list(range(columns[0], columns[0] + width)):
        raise RequestError(f"with left padding, cache_ids must be {width} consecutive numbers")
    offsets = _per_row(_integers("start_ids", start_ids, [0] * len(ids)), len(ids))
    rows = []
    for slot, (tokens, offset) in enumerate(zip(ids, offsets, strict=True)):
        if offset > columns[-1]:
            raise RequestError(f"start_ids is {offset} for row {slot}, which leaves it no token")
        real = tokens[max(0, offset - columns[0]) :]
        rows.append(Row(slot, max(0, columns[0] - offset), real))
    return rows, offsets


def right_padded(ids: list[list[int]], cache_ids: Any, start_ids: Any) -> list[Row]:
    """`start_ids` is each row's slot, and a row's highest cache id marks its last real token."""
    count, width = len(ids), len(ids[0])
    flat = _integers("cache_ids", cache_ids, list(range(width)))
    flat = flat * count if len(flat) == width else flat
    if len(flat) != count * width:
        raise RequestError(f"cache_ids has {len(flat)} values for input_ids of [{count}, {width}]")
    slots = _per_row(_integers("start_ids", start_ids, list(range(count))), count)
    if len(set(slots)) < count:
        raise RequestError(f"start_ids names each row's slot here, so cannot repeat: {slots}")
    rows = []
    for index, (slot, tokens) in enumerate(zip(slots, ids, strict=True)):
        own = flat[index * width : (index + 1) * width]
        length = max(own) - own[0] + 1
        if own[:length] != list(range(own[0], own[0] + length)):
            raise RequestError(f"the cache_ids of row {index} must count up, then pad with 0")
        rows.append(Row(slot, own[0], tokens[:length]))
    return rows


def _integers(name: str, value: Any, default: list[int]) -> list[int]:
    if value is None:
        return default
    tensor = torch.as_tensor(value)
    if tensor.is_floating_point() or (tensor < 0).any():
        raise RequestError(f"{name} must hold integers that are not negative")
    return tensor.long().flatten().tolist()


def _per_row(values: list[int], count: int) -> list[int]:
    if len(values) != count:
        raise RequestError(f"start_ids has {len(values)} values for {count} rows")
    return values
