"""From a checkpoint's tensors to the tensors that a backend holds, one at a time."""

from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.core import progress
from neuron_mixtral.core.graph import TensorSpec
from neuron_mixtral.errors import CheckpointError
from neuron_mixtral.model.rotary import rotary_table
from neuron_mixtral.model.sharding import Layout, role_of

# A tensor's name in `Layout.weight_specs`, and a function that gives one rank's part of it.
Shards = Iterator[tuple[str, Callable[[int], Tensor]]]


def stream_shards(layout: Layout, read: Callable[[str], Tensor]) -> Shards:
    """Every weight, given `read` for the names in `ModelConfig.tensor_shapes`."""
    specs = layout.weight_specs()
    names = [name for name in specs if not name.endswith(".scale")]

    def sharded(name: str, whole: Tensor) -> tuple[str, Callable[[int], Tensor]]:
        return name, lambda rank: layout.shard(name, whole, rank).contiguous()

    for name in progress.track(names, "Loading weights", len(names)):
        whole = _whole(layout, name, read)
        if specs[name].dtype == "int8":
            # Before sharding, so that the values do not depend on the number of ranks.
            whole, scale = quantize(whole)
            yield sharded(f"{name}.scale", scale)
        else:
            whole = _cast(name, whole, specs[name].dtype)
        yield sharded(name, whole)


def _whole(layout: Layout, name: str, read: Callable[[str], Tensor]) -> Tensor:
    if name == "rotary":
        return rotary_table(layout.config, layout.settings.positions)
    if role_of(name) in ("qkv", "qkv_bias"):
        return torch.cat([read(name.replace("qkv", part)) for part in "qkv"])
    return read(name)


def _cast(name: str, whole: Tensor, dtype: str) -> Tensor:
    cast = whole.to(getattr(torch, dtype))
    if dtype == "float16" and whole.dtype != torch.float16 and cast.isinf().any():
        raise CheckpointError(f"{name} has values too large for float16; use bfloat16")
    return cast


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 with a scale for each output channel: `weight ≈ values * scale[..., None]`."""
    rows = weight.reshape(-1, weight.shape[-1])
    values, scale = torch.empty_like(rows, dtype=torch.int8), torch.empty(len(rows))
    buffer = torch.empty(1024, rows.shape[1])  # a part at a time, so no float32 copy is ever whole
    for start in range(0, len(rows), len(buffer)):
        part = slice(start, start + len(buffer))
        wide = buffer[: len(rows[part])].copy_(rows[part])
        scale[part] = torch.maximum(wide.amax(-1), -wide.amin(-1)).clamp(min=1e-30) / 127
        values[part] = wide.div_(scale[part, None]).round_()
    return values.reshape(weight.shape), scale.reshape(weight.shape[:-1])


def numpy_dtype(spec: TensorSpec) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if spec.dtype == "bfloat16" else spec.dtype)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A view of the same memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
