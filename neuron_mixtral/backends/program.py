"""The step as a `graph.Program`, and the layout of the two inputs that change each time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from neuron_mixtral.core.graph import Primitives, TensorSpec
from neuron_mixtral.core.step import Bucket, Draw
from neuron_mixtral.model.attention import Pages
from neuron_mixtral.model.experts import Method
from neuron_mixtral.model.ops import Inputs, StaticOps
from neuron_mixtral.model.sampling import sample
from neuron_mixtral.model.sharding import Layout

FEEDS, FETCHES = ("step", "draws"), ("tokens", "logprobs")  # what crosses at every step


def field_sizes(bucket: Bucket, page_size: int) -> list[int]:
    """Each transfer has a fixed cost, so all of `Inputs` lie end to end in the tensor "step"."""
    pages = [lane.context // page_size for lane in bucket for _ in Pages._fields]
    return [*[bucket.tokens] * 3, bucket.prompt.width, bucket.prompt.batch, *pages]


def unpack(packed: Any, bucket: Bucket, page_size: int) -> Inputs:
    """Views of a tensor's fields, or of an array's."""
    fields, at = [], 0
    for size in field_sizes(bucket, page_size):
        fields.append(packed[at : at + size])
        at += size
    tokens, positions, cells, owners, last = fields[:5]
    return Inputs(tokens, positions, cells, owners, last, Pages(*fields[5:9]), Pages(*fields[9:]))


@dataclass(frozen=True)
class StepProgram:
    layout: Layout
    bucket: Bucket
    method: Method

    @staticmethod
    def of(layout: Layout, bucket: Bucket, method: Method) -> "StepProgram":
        """Forget the settings that only choose buckets and methods, so that they change no key."""
        settings = layout.settings
        own = replace(
            settings,
            batch_size=(1,),
            max_length=(settings.positions,),
            chunk_size=1,
            experts="routed",
        )
        return StepProgram(Layout(layout.config, own), bucket, method)

    @property
    def name(self) -> str:
        return str(self.bucket)

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    def inputs(self) -> dict[str, TensorSpec]:
        size = sum(field_sizes(self.bucket, self.layout.settings.page_size))
        draws = self.bucket.rows, len(Draw._fields)
        feeds = {"step": TensorSpec((size,), "int32"), "draws": TensorSpec(draws, "float32")}
        return feeds | self.layout.cache_specs() | self.layout.weight_specs()

    def __call__(self, primitives: Primitives, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs = unpack(tensors["step"], self.bucket, self.layout.settings.page_size)
        ops = StaticOps(self.layout, primitives, tensors, inputs, self.method)
        logits = ops.run()
        tokens, logprobs = sample(logits, tensors["draws"])
        return {"tokens": tokens, "logprobs": logprobs, "logits": logits, **ops.new_cache}
