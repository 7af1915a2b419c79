"""Each step graph's modelled cost, beside the least that its step needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from neuron_mixtral.compile.cost import Cost, graph_cost
from neuron_mixtral.core.graph import Graph
from neuron_mixtral.core.step import Bucket
from neuron_mixtral.model.sharding import QUANTIZED, Layout, role_of
from neuron_mixtral.planning.memory import weight_bytes_read

_TRANSFERRED = "rows", "draws", "tokens", "logprobs"


@dataclass(frozen=True)
class StepCost:
    """For one rank."""

    cost: Cost
    needed_bytes: int
    needed_operations: int


def step_costs(layout: Layout, graphs: Mapping[Bucket, Graph]) -> dict[Bucket, StepCost]:
    return {
        bucket: StepCost(
            graph_cost(graph, _TRANSFERRED), _bytes(layout, bucket), _operations(layout, bucket)
        )
        for bucket, graph in graphs.items()
    }


def _bytes(layout: Layout, bucket: Bucket) -> int:
    """Each weight that the tokens can choose, and each row's context, once."""
    cell = layout.cache_bytes // (layout.settings.slots * (layout.ring + 1))
    weights = weight_bytes_read(layout, bucket.batch * bucket.width)
    return weights + bucket.batch * bucket.context * cell


def _operations(layout: Layout, bucket: Bucket) -> int:
    """Chosen experts only. A decoding row sees its whole context, and a chunk only itself."""
    config, tokens, products = layout.config, bucket.batch * bucket.width, 0
    for name, spec in layout.weight_specs().items():
        if role_of(name) in (*QUANTIZED, "router") and not name.endswith(".scale"):
            used = math.prod(spec.shape[-2:]) * (config.experts_per_token if spec.shape[2:] else 1)
            products += used * (bucket.batch if name == "head" else tokens)
    pairs = bucket.context if bucket.width == 1 else bucket.width * (bucket.width + 1) // 2
    return 2 * products + 4 * config.layers * layout.heads * config.head_dim * bucket.batch * pairs
