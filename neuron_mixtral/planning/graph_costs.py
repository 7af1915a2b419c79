"""Each lowered graph's modelled cost, beside the least that its step needs."""

from dataclasses import dataclass

from neuron_mixtral.compile.cost import Cost, Work, graph_cost, graph_work
from neuron_mixtral.core.graph import Graph
from neuron_mixtral.core.step import Bucket
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning.price import needed_operations, weight_bytes_read


@dataclass(frozen=True)
class StepCost:
    """For one rank."""

    cost: Cost
    work: Work
    needed_bytes: int
    needed_operations: int


def step_cost(layout: Layout, bucket: Bucket, graph: Graph, cells_read: int) -> StepCost:
    """A step needs each weight that its tokens can choose, and each cell that it reads, once.

    It needs the arithmetic of chosen experts only, with a chunk that sees nothing but itself.
    """
    stored = {name for name in graph.inputs if name.partition(".")[0] in ("layers", *layout.table)}
    transferred = {*graph.inputs, *graph.outputs} - stored - {"logits", "hidden"}
    width = bucket.prompt.width
    pairs = (cells_read - bucket.prompt.context) + width * (width + 1) // 2
    return StepCost(
        graph_cost(graph, transferred),
        graph_work(graph, stored),
        weight_bytes_read(layout, bucket.tokens) + cells_read * layout.cell_bytes,
        round(needed_operations(layout, bucket.tokens, bucket.rows, pairs)),
    )
