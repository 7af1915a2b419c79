"""Runs steps through compiled graphs. `neuron` and `sim` share all of this."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from neuron_mixtral.backends import packing
from neuron_mixtral.backends.device import Device
from neuron_mixtral.backends.program import FEEDS, FETCHES
from neuron_mixtral.backends.weights import Shards, stream_shards, to_numpy
from neuron_mixtral.core import progress
from neuron_mixtral.core.graph import Graph, TensorSpec
from neuron_mixtral.core.step import PENDING, Bucket, Sampled, Step
from neuron_mixtral.model.sharding import Layout

# The tensors that are neither weights nor cache. "rows" is format 1's name for "step".
TRANSFERS = {*FEEDS, "rows", *FETCHES, "logits"}


class Packed(NamedTuple):
    bucket: Bucket  # the graph to run
    feeds: dict[str, np.ndarray]
    places: list[int]  # of each of the step's rows, in the graph's results
    first_tokens: np.ndarray  # a view of `feeds`: each decoding row's token, by its place


class Wire(Protocol):
    """What an artifact format fixes about its graphs' tensors."""

    def specs(self, bucket: Bucket) -> Mapping[str, TensorSpec]:
        """Every input and output of a graph."""
        ...

    def shards(self, read: Callable[[str], Tensor]) -> Shards:
        """The weights, from a checkpoint's tensors."""
        ...

    def pack(self, step: Step) -> Packed: ...

    def idle(self, bucket: Bucket) -> Packed:
        """A step with no rows, which touches only scratch cells."""
        ...


class PagedWire:
    """Format 2, and so the graphs that are lowered now."""

    def __init__(self, layout: Layout, graphs: Mapping[Bucket, Graph]) -> None:
        self._layout, self._graphs = layout, graphs

    def specs(self, bucket: Bucket) -> Mapping[str, TensorSpec]:
        return self._graphs[bucket].specs

    def shards(self, read: Callable[[str], Tensor]) -> Shards:
        return stream_shards(self._layout, read)

    def pack(self, step: Step) -> Packed:
        bucket = step.bucket
        assert bucket is not None
        packed = packing.pack_step(step, bucket, self._layout.settings)
        places = packing.places(step, bucket, self._layout.settings)
        feeds = {"step": packed, "draws": packing.pack_draws(step.rows, places, bucket.rows)}
        return Packed(bucket, feeds, places, packed[: bucket.decode.batch])

    def idle(self, bucket: Bucket) -> Packed:
        return self.pack(Step([], [], bucket))


class CompiledRunner:
    """Weights and cache stay on the device, shared by every graph."""

    def __init__(
        self, wire: Wire, device: Device, graphs: Mapping[Bucket, Graph], shards: Shards
    ) -> None:
        self.overlaps = device.overlaps
        self._wire, self._device = wire, device
        self._last_places: dict[int, int] = {}  # by row id, in the last step
        self._wait_for_last: Callable[[], list[np.ndarray]] | None = None
        self._buffers: dict[Bucket, dict[str, str]] = {}

        # Graphs come before weights, so that a bad one is found in seconds rather than minutes.
        allocated = set()
        for bucket, graph in progress.track(graphs.items(), "Loading graphs", len(graphs)):
            buffers = self._buffers[bucket] = {}
            for name, spec in wire.specs(bucket).items():
                # Graphs share a buffer wherever their shapes agree: logits take tens of megabytes.
                is_transfer = name in TRANSFERS
                buffer = buffers[name] = (
                    "-".join([name, *map(str, spec.shape)]) if is_transfer else name
                )
                if buffer not in allocated:
                    is_cache = name in graph.outputs and not is_transfer
                    device.allocate(buffer, spec, zeroed=is_cache)  # a mask does not remove a NaN
                    allocated.add(buffer)
            device.load(graph, buffers)
        for name, shard in shards:
            device.write(name, lambda rank: to_numpy(shard(rank)))  # noqa: B023 (used at once)
        for bucket in graphs:
            self._execute(wire.idle(bucket))()

    def launch(self, step: Step) -> Callable[[], list[Sampled | np.ndarray]]:
        packed, rows = self._wire.pack(step), step.rows
        placed = list(zip(packed.places, rows, strict=True))
        pending = [(place, row.id) for place, row in placed if row.tokens[0] == PENDING]
        targets = np.array([place for place, _ in pending], int)
        sources = np.array([self._last_places[id_] for _, id_ in pending], int)
        self._last_places = {row.id: place for place, row in placed}

        # The device is idle from the end of this wait, so all that can come before it does.
        if self._wait_for_last:
            packed.first_tokens[targets] = self._wait_for_last()[0][sources]
        wait = self._wait_for_last = self._execute(packed)

        def collect() -> list[Sampled | np.ndarray]:
            tokens, logprobs = (array.tolist() for array in wait())
            logits = self._buffers[packed.bucket]["logits"]
            return [
                self._device.read_row(logits, place)
                if row.wants_logits
                else Sampled(tokens[place], logprobs[place])
                for place, row in placed
            ]

        return collect

    def _execute(self, packed: Packed) -> Callable[[], list[np.ndarray]]:
        buffers = self._buffers[packed.bucket]
        feeds = {buffers[name]: array for name, array in packed.feeds.items()}
        return self._device.execute(str(packed.bucket), feeds, [buffers[n] for n in FETCHES])

    def close(self) -> None:
        self._device.close()
