"""Keeps a backend's adapter tables in step with the places that the scheduler gives out."""

from collections.abc import Callable, Iterable

from torch import Tensor

from neuron_mixtral.core.step import Row
from neuron_mixtral.model.adapters import place_contents
from neuron_mixtral.model.sharding import Layout

# Takes a table's name, a place, and a function from a rank to its part of that place.
Write = Callable[[str, int, Callable[[int], Tensor]], None]


class Residents:
    def __init__(self, layout: Layout, write: Write) -> None:
        self._layout, self._write = layout, write
        self._names: dict[int, str] = {}

    def bring_in(self, rows: Iterable[Row]) -> None:
        """No step may be running."""
        for row in rows:
            if row.adapter and self._names.get(row.adapter.place) != row.adapter.adapter.name:
                place, adapter = row.adapter
                for name, shard in place_contents(self._layout, adapter):
                    self._write(name, place, shard)
                self._names[place] = adapter.name


def in_tensors(tables: dict[str, Tensor]) -> Write:
    """For one rank, whose tables are tensors."""

    def write(name: str, place: int, shard: Callable[[int], Tensor]) -> None:
        width = (contents := shard(0)).shape[-2]
        tables[name][..., place * width : (place + 1) * width, :] = contents

    return write
