"""From a checkpoint's tensors to the tensors that a backend holds, one at a time."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.core import progress
from neuron_mixtral.core.graph import TensorSpec
from neuron_mixtral.model.rotary import rotary_table
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.model.weights import sources_of

# A stored tensor's name, and a function that gives one rank's part of it, perhaps as a view.
Shards = Iterator[tuple[str, Callable[[int], Tensor]]]


def stream_shards(
    layout: Layout, read: Callable[[str], Tensor], skipped: Collection[str] = ()
) -> Shards:
    """Every weight but the `skipped`, given `read` for the names in `checkpoint_shapes`."""

    def whole(name: str) -> Tensor:
        if name == "rotary":
            return rotary_table(layout.config, layout.settings.positions)
        tensors = [read(source) for source in sources_of(name, layout.table[name])]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    wanted = [(name, weight) for name, weight in layout.table.items() if name not in skipped]
    for name, weight in progress.track(wanted, "Loading weights", len(wanted)):
        # Encoded before sharding, so that the values do not depend on the number of ranks.
        encoded = weight.codec.encode(name, whole(name))
        for suffix, part in weight.codec.parts(len(weight.shape)).items():
            yield name + suffix, partial(layout.shard, weight, part, encoded.pop(suffix))


def numpy_dtype(spec: TensorSpec) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if spec.dtype == "bfloat16" else spec.dtype)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Contiguous, and the same memory if the tensor is."""
    tensor = tensor.contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
