"""The step as a `graph.Program`, and the packing of its two inputs that change each time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from neuron_mixtral.core.graph import Primitives, TensorSpec
from neuron_mixtral.core.step import Bucket, Draw, Row
from neuron_mixtral.model.attention import Rows
from neuron_mixtral.model.ops import StaticOps
from neuron_mixtral.model.sampling import Draws, sample
from neuron_mixtral.model.sharding import Layout

# Each transfer to a device has a fixed cost, so a row's integers travel in one tensor:
# start, length, slot, then the tokens.
HEADER = 3


def pack_rows(rows: Sequence[Row], places: Sequence[int], batch: int, width: int) -> np.ndarray:
    """[B, HEADER + Q], with `rows[i]` at `places[i]`. The other rows are idle."""
    table = [[0] * (HEADER + width)] * batch
    for place, (slot, start, tokens, _, _) in zip(places, rows, strict=True):
        table[place] = [start, len(tokens), slot, *tokens, *[0] * (width - len(tokens))]
    return np.array(table, np.int32)


def unpack_rows(packed: Tensor) -> Rows:
    return Rows(packed[:, HEADER:], start=packed[:, 0], length=packed[:, 1], slot=packed[:, 2])


def pack_draws(rows: Sequence[Row], places: Sequence[int], batch: int) -> np.ndarray:
    table = [Draw()] * batch
    for place, row in zip(places, rows, strict=True):
        table[place] = row.draw
    return np.array([value for draw in table for value in draw], np.float32).reshape(batch, -1)


def in_slot_order(bucket: Bucket, slots: int) -> bool:
    """Whether row i must be slot i, which lets the graph read the cache by a static slice."""
    return bucket.batch == slots


def transfer_specs(bucket: Bucket, vocab_size: int) -> dict[str, TensorSpec]:
    """What the host writes before a step (the first two) and may read after it."""
    return {
        "rows": TensorSpec((bucket.batch, HEADER + bucket.width), "int32"),
        "draws": TensorSpec((bucket.batch, len(Draw._fields)), "float32"),
        "tokens": TensorSpec((bucket.batch,), "int32"),
        "logprobs": TensorSpec((bucket.batch,), "float32"),
        "logits": TensorSpec((bucket.batch, vocab_size), "float32"),
    }


@dataclass(frozen=True)
class StepProgram:
    layout: Layout
    bucket: Bucket

    @staticmethod
    def of(layout: Layout, bucket: Bucket) -> "StepProgram":
        """Forget the settings that only choose other buckets, so that they change no cache key."""
        settings = layout.settings
        own = replace(
            settings, batch_size=(settings.slots,), max_length=(settings.positions,), chunk_size=1
        )
        return StepProgram(Layout(layout.config, own), bucket)

    @property
    def name(self) -> str:
        return str(self.bucket)

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    def inputs(self) -> dict[str, TensorSpec]:
        transfers = transfer_specs(self.bucket, self.layout.config.vocab_size)
        return {
            "rows": transfers["rows"],
            "draws": transfers["draws"],
            **self.layout.cache_specs(),
            **self.layout.weight_specs(),
        }

    def __call__(self, primitives: Primitives, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        ops = StaticOps(
            self.layout,
            primitives,
            tensors,
            unpack_rows(tensors["rows"]),
            self.bucket.context,
            in_slot_order(self.bucket, self.layout.settings.slots),
        )
        logits = ops.run()
        draws = Draws(*(tensors["draws"][:, i, None, None] for i in range(len(Draws._fields))))
        tokens, logprobs = sample(logits, draws)
        return {"tokens": tokens, "logprobs": logprobs, "logits": logits, **ops.new_cache}
