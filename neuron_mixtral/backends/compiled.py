"""Runs steps through compiled graphs. `neuron` and `sim` share all of this."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from neuron_mixtral.backends import packing, pick_program
from neuron_mixtral.backends.device import Device
from neuron_mixtral.backends.picking import DevicePicker, HostPicker, Picker
from neuron_mixtral.backends.program import FEEDS, FETCHES
from neuron_mixtral.backends.residents import Residents
from neuron_mixtral.backends.weights import Read, Shards, stream_shards, to_numpy
from neuron_mixtral.core import progress
from neuron_mixtral.core.graph import Graph, TensorSpec
from neuron_mixtral.core.step import PENDING, Bucket, Query, Row, Sampled, Step
from neuron_mixtral.model.adapters import SUFFIXES, table_specs
from neuron_mixtral.model.sharding import Layout

# The tensors that are neither weights nor state. "rows" is format 1's name for "step".
TRANSFERS = {*FEEDS, "rows", *FETCHES, "logits", *pick_program.FEEDS, *pick_program.FETCHES}


class Packed(NamedTuple):
    bucket: Bucket  # the graph to run
    feeds: dict[str, np.ndarray]
    places: list[int]  # of each of the step's rows, in the graph's results
    first_tokens: np.ndarray  # a view of `feeds`: each decoding row's token, by its place
    token_places: Sequence[int] = ()  # of each row's first token, among the graph's


class Wire(Protocol):
    """What an artifact format fixes about its graphs' tensors."""

    def specs(self, bucket: Bucket) -> Mapping[str, TensorSpec]:
        """Every input and output of a graph."""
        ...

    def shards(self, read: Read) -> Shards:
        """The weights, from a checkpoint's tensors."""
        ...

    def pack(self, step: Step) -> Packed: ...

    def idle(self, bucket: Bucket) -> Packed:
        """A step with no rows, which touches only scratch cells."""
        ...

    def residents(self, device: Device) -> Residents | None:
        """None where no places are reserved for adapters."""
        ...


class PagedWire:
    """Format 2, and so the graphs that are lowered now."""

    def __init__(self, layout: Layout, graphs: Mapping[Bucket, Graph]) -> None:
        self._layout, self._graphs = layout, graphs

    def specs(self, bucket: Bucket) -> Mapping[str, TensorSpec]:
        return self._graphs[bucket].specs

    def shards(self, read: Read) -> Shards:
        return stream_shards(self._layout, read)

    def pack(self, step: Step) -> Packed:
        bucket = step.bucket
        assert bucket is not None
        packed = packing.pack_step(step, bucket, self._layout.settings)
        places = packing.places(step, bucket, self._layout.settings)
        feeds = {"step": packed, "draws": packing.pack_draws(step.rows, places, bucket.rows)}
        firsts = packing.token_places(step, bucket, places)
        return Packed(bucket, feeds, places, packed[: bucket.decode.batch], firsts)

    def idle(self, bucket: Bucket) -> Packed:
        return self.pack(Step([], [], bucket))

    def residents(self, device: Device) -> Residents | None:
        places, specs = self._layout.settings.max_adapters, table_specs(self._layout)

        def write(name: str, place: int, shard: Callable[[int], Tensor]) -> None:
            """A stack has the place once for each expert."""
            count = math.prod(specs[name].shape[:-2])
            indices = range(place, count * places, places)
            device.write_parts(name, indices, lambda rank: to_numpy(shard(rank)).reshape(count, -1))

        return Residents(self._layout, write) if places else None


class _Running:
    """A step that has been started."""

    def __init__(
        self, device: Device, buffers: Mapping[str, str], packed: Packed, rows: list[Row]
    ) -> None:
        self._device, self._buffers, self._packed, self._rows = device, buffers, packed, rows
        self.places = {row.id: place for row, place in zip(rows, packed.places, strict=True)}
        self.queries: list[Query] = []
        self.answers: Callable[[], list[Sampled]] = list

    def start(self) -> None:
        buffers, packed = self._buffers, self._packed
        feeds = {buffers[name]: array for name, array in packed.feeds.items()}
        self.wait = self._device.execute(str(packed.bucket), feeds, [buffers[n] for n in FETCHES])

    def results(self, picker: Picker) -> list[Sampled | np.ndarray]:
        tokens, logprobs = (array.tolist() for array in self.wait())
        places, rows = self._packed.places, enumerate(self._rows)
        results: list[Sampled | np.ndarray] = [Sampled(tokens[at], logprobs[at]) for at in places]
        wanted = [Query(index, len(row.tokens) - 1) for index, row in rows if row.wants_logits]
        for query, logits in zip(wanted, picker.logits(self, wanted), strict=True):
            # Only the step knows if an earlier token of the row was not finite.
            results[query.row] = logits + 0 * logprobs[places[query.row]]
        return results

    def tokens(self) -> np.ndarray:
        """By place, once the step and its queries have ended."""
        tokens = self.wait()[0].copy()
        for query, sampled in zip(self.queries, self.answers(), strict=True):
            if query.given is None:
                tokens[self._packed.places[query.row]] = sampled.token
        return tokens

    def hidden_place(self, query: Query) -> int:
        return self._packed.token_places[query.row] + query.offset

    def logits(self, row: int) -> np.ndarray:
        return self._device.read_row(self._buffers["logits"], self._packed.places[row])


class CompiledRunner:
    """Weights and cache stay on the device, shared by every graph."""

    draws = True

    def __init__(
        self,
        wire: Wire,
        device: Device,
        graphs: Mapping[Bucket, Graph],
        shards: Shards,
        picks: Mapping[int, Graph] | None = None,  # by their rows
    ) -> None:
        self.overlaps = device.overlaps
        self._wire, self._device, self._residents = wire, device, wire.residents(device)
        self._buffers: dict[str, dict[str, str]] = {}
        self._allocated: set[str] = set()

        # Graphs come before weights, so that a bad one is found in seconds rather than minutes.
        listed = [(graph, wire.specs(bucket)) for bucket, graph in graphs.items()]
        listed += [(graph, graph.specs) for graph in (picks or {}).values()]
        for graph, specs in progress.track(listed, "Loading graphs", len(listed)):
            self._load(graph, specs)
        for name, shard in shards:
            device.write(name, lambda rank: to_numpy(shard(rank)))  # noqa: B023 (used at once)
        for bucket in graphs:
            self._latest = self._prepared(wire.idle(bucket), [])
            self._latest.start()
            self._latest.wait()
        self._picker: Picker = HostPicker()
        if picks:
            self._picker = picker = DevicePicker(device, picks, self._buffers)
            if not device.is_lazy:
                picker.warm_up()

    def launch(self, step: Step) -> Callable[[], list[Sampled | np.ndarray]]:
        packed, rows, last = self._wire.pack(step), step.rows, self._latest
        running = self._prepared(packed, rows)
        pending = [row.id for row in step.decoding if row.tokens[0] == PENDING]
        targets = np.array([running.places[id_] for id_ in pending], int)
        sources = np.array([last.places[id_] for id_ in pending], int)
        # The device is idle from the end of this wait, so all that can come before it does.
        packed.first_tokens[targets] = last.tokens()[sources]
        if self._residents:
            self._residents.bring_in(rows)
        running.start()
        self._latest = running
        return partial(running.results, self._picker)

    def pick(self, queries: list[Query]) -> Callable[[], list[Sampled]]:
        running = self._latest
        wait, run = running.wait, self._picker.prepare(running, queries)

        @cache
        def answers() -> list[Sampled]:
            wait()
            return run()

        running.queries, running.answers = queries, answers
        return answers

    def close(self) -> None:
        self._device.close()

    def _prepared(self, packed: Packed, rows: list[Row]) -> _Running:
        return _Running(self._device, self._buffers[str(packed.bucket)], packed, rows)

    def _load(self, graph: Graph, specs: Mapping[str, TensorSpec]) -> None:
        buffers = self._buffers[graph.name] = {}
        for name, spec in specs.items():
            # Graphs share a buffer wherever their shapes agree: logits take tens of megabytes.
            is_transfer = name in TRANSFERS
            buffer = buffers[name] = (
                "-".join([name, *map(str, spec.shape)]) if is_transfer else name
            )
            if buffer not in self._allocated:
                is_state = (name in graph.outputs and not is_transfer) or name.endswith(SUFFIXES)
                self._device.allocate(buffer, spec, zeroed=is_state)  # a mask does not remove a NaN
                self._allocated.add(buffer)
        self._device.load(graph, buffers)
