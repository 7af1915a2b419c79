"""The smallest graphs that use each operation that the decoder relies on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from neuron_mixtral.core.graph import Primitives, TensorSpec

Tensors = Mapping[str, Tensor]
ROWS, WIDTH = 48, 32

_SPECS = {
    "table": TensorSpec((ROWS, WIDTH), "float32"),
    "x": TensorSpec((6, WIDTH), "float32"),
    "narrow": TensorSpec((ROWS, WIDTH), "int8"),
    "ids": TensorSpec((6,), "int32"),
}


def random_inputs(seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {
        "table": torch.randn(ROWS, WIDTH, generator=generator),
        "x": torch.randn(6, WIDTH, generator=generator),
        "narrow": torch.randint(-127, 128, (ROWS, WIDTH), generator=generator, dtype=torch.int8),
        "ids": torch.randperm(ROWS, generator=generator)[:6].int(),
    }


def _computed(ids: Tensor) -> Tensor:
    """Distinct rows that only the graph knows, as a ring's cells are."""
    return torch.fmod(ids + (ROWS - 5), ROWS)


def _arithmetic(_: Primitives, t: Tensors) -> dict[str, Tensor]:
    product = torch.einsum("ti,oi->to", t["x"], t["table"]) * 0.25
    return {
        "softmax": torch.where(product > -1, product, -30000.0).softmax(-1),
        "norm": torch.rsqrt((t["x"] * t["x"]).sum(-1)) * product.amax(-1).abs().log(),
        "silu": torch.nn.functional.silu(product),
        "int8": torch.einsum("ti,oi->to", t["x"], t["narrow"].float()) * (1 / 127),
        "remainder": torch.fmod(t["ids"] * 4099 + 1, 4097),
    }


def _double(_: Primitives, t: Tensors) -> dict[str, Tensor]:
    return {"before": t["table"].sum(0), "table": t["table"] * 2}


def _shift(_: Primitives, t: Tensors) -> dict[str, Tensor]:
    return {"before": t["table"].sum(0), "table": t["table"] + t["x"][:1]}


def _scatter(primitives: Primitives, t: Tensors) -> dict[str, Tensor]:
    before = t["table"].sum(1)
    return {"before": before, "table": primitives.scatter(t["table"], _computed(t["ids"]), t["x"])}


def _gather(_: Primitives, t: Tensors) -> dict[str, Tensor]:
    stack = t["table"].reshape(8, -1, WIDTH).index_select(0, torch.fmod(t["ids"], 8))
    return {
        "rows": t["table"].index_select(0, _computed(t["ids"])),
        "products": torch.einsum("ni,noi->no", t["x"], stack),
    }


def _dynamic_slice(primitives: Primitives, t: Tensors) -> dict[str, Tensor]:
    return {"rows": primitives.slice_at(t["table"], torch.fmod(t["ids"][0], 6) * 8, 8)}


def _collectives(primitives: Primitives, t: Tensors) -> dict[str, Tensor]:
    return {"sum": primitives.all_reduce(t["x"]), "joined": primitives.all_gather(t["x"])}


_FUNCTIONS: dict[str, Callable[[Primitives, Tensors], dict[str, Tensor]]] = {
    "arithmetic": _arithmetic,
    "double": _double,
    "shift": _shift,
    "scatter": _scatter,
    "gather": _gather,
    "dynamic-slice": _dynamic_slice,
    "collectives": _collectives,
}


@dataclass(frozen=True)
class Probe:
    """A `graph.Program`."""

    name: str
    ranks: int = 1

    def inputs(self) -> dict[str, TensorSpec]:
        return _SPECS

    def __call__(self, primitives: Primitives, tensors: Tensors) -> dict[str, Tensor]:
        return _FUNCTIONS[self.name](primitives, tensors)


class CpuPrimitives(NamedTuple):
    """What the primitives mean, in plain torch. A collective joins the "x" of every rank."""

    ranks: list[dict[str, Tensor]]

    def scatter(self, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return table.index_copy(0, index.long(), rows)

    def slice_at(self, table: Tensor, start: Tensor, size: int) -> Tensor:
        return table[int(start) : int(start) + size]

    def all_reduce(self, x: Tensor) -> Tensor:
        return torch.stack([rank["x"] for rank in self.ranks]).sum(0)

    def all_gather(self, x: Tensor) -> Tensor:
        return torch.cat([rank["x"] for rank in self.ranks], dim=-1)
