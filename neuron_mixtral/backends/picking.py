"""Answers `Query`s about a compiled step: by its pick graphs, or from logits that are read back."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from neuron_mixtral.backends import host_sampling
from neuron_mixtral.backends.device import Device
from neuron_mixtral.backends.pick_program import FEEDS, FETCHES, Floats, Integers
from neuron_mixtral.backends.weights import numpy_dtype
from neuron_mixtral.core.graph import Graph
from neuron_mixtral.core.history import History
from neuron_mixtral.core.step import Draw, Query, Sampled

Buffers = Mapping[str, Mapping[str, str]]  # by graph, and then by the name of a tensor


class Ran(Protocol):
    """Where a step left its results."""

    def hidden_place(self, query: Query) -> int: ...

    def logits(self, row: int) -> np.ndarray: ...


class Picker(Protocol):
    def prepare(self, step: Ran, queries: list[Query]) -> Callable[[], list[Sampled]]:
        """Called while the step runs. What it returns is called once, when the step has ended."""
        ...

    def logits(self, step: Ran, queries: list[Query]) -> list[np.ndarray]:
        """Once the step has ended."""
        ...


class HostPicker:
    """Where there are no pick graphs. It can answer only for a row's last token."""

    def prepare(self, step: Ran, queries: list[Query]) -> Callable[[], list[Sampled]]:
        return lambda: [host_sampling.answer(each, step.logits(each.row)) for each in queries]

    def logits(self, step: Ran, queries: list[Query]) -> list[np.ndarray]:
        return [step.logits(each.row) for each in queries]


class _Batch(NamedTuple):
    """One run of a pick graph."""

    graph: Graph
    queries: list[Query]
    feeds: list[np.ndarray]
    writes: list[tuple[str, int, np.ndarray]]  # seats to fill first, while the device is idle


class DevicePicker:
    """Each `History` has a seat in the device's tables, and then costs one entry a step."""

    def __init__(self, device: Device, graphs: Mapping[int, Graph], buffers: Buffers) -> None:
        self._device, self._graphs, self._buffers = device, dict(sorted(graphs.items())), buffers
        self._tables = next(iter(graphs.values())).specs
        self._no_seat = self._tables["seen"].shape[0] - 1
        # By serial, least recently used first: the seat, and the length that it is up to.
        self._seats: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def warm_up(self) -> None:
        for graph in self._graphs.values():
            self._run(self._batch(graph, [], []))

    def prepare(self, step: Ran, queries: list[Query]) -> Callable[[], list[Sampled]]:
        batches = self._batches(step, queries)
        return lambda: [sampled for batch in batches for sampled in self._run(batch)]

    def logits(self, step: Ran, queries: list[Query]) -> list[np.ndarray]:
        found = []
        for batch in self._batches(step, queries):
            found += [self._logits(batch, row) for row in range(len(self._run(batch)))]
        return found

    def _batches(self, step: Ran, queries: list[Query]) -> list[_Batch]:
        most, batches = max(self._graphs), []
        for start in range(0, len(queries), most):
            part = queries[start : start + most]
            graph = next(graph for rows, graph in self._graphs.items() if rows >= len(part))
            batches.append(self._batch(graph, part, [step.hidden_place(each) for each in part]))
        return batches

    def _batch(self, graph: Graph, queries: list[Query], places: list[int]) -> _Batch:
        integers, floats = (np.empty(graph.specs[n].shape, graph.specs[n].dtype) for n in FEEDS)
        head, masks = np.split(integers, [len(Integers._fields)], axis=1)
        head[:], masks[:] = Integers(0, self._no_seat, -1, -1), 0xFFFF
        floats[:] = *Floats(0, 1, 1), *Draw()
        batch = _Batch(graph, queries, [integers, floats], [])
        for row, (query, place) in enumerate(zip(queries, places, strict=True)):
            seat, latest, offset, penalty = self._no_seat, -1, 0.0, 1.0
            if history := query.history:
                seat, latest = self._seat(history, batch), history.latest
                offset, penalty = history.offsets[latest], history.params.repetition_penalty
            head[row] = Integers(place, seat, latest, -1 if query.given is None else query.given)
            floats[row] = *Floats(offset, penalty, query.typical_p), *query.draw
            if query.allowed is not None:
                masks[row] = query.allowed.view(np.uint16)
        return batch

    def _seat(self, history: History, batch: _Batch) -> int:
        """A seat that lacks no more than the latest token, which the graph adds."""
        seat, length = self._seats.pop(history.serial, (len(self._seats), -2))
        if seat == self._no_seat:
            seat, _ = self._seats.popitem(last=False)[1]
        if history.length - length > 1:
            for name, row in ("seen", history.seen), ("offsets", history.offsets):
                batch.writes.append((name, seat, row.astype(numpy_dtype(self._tables[name]))))
        self._seats[history.serial] = seat, history.length
        return seat

    def _logits(self, batch: _Batch, row: int) -> np.ndarray:
        return self._device.read_row(self._buffers[batch.graph.name]["logits"], row)

    def _run(self, batch: _Batch) -> list[Sampled]:
        graph, queries, feeds, writes = batch
        for name, seat, entries in writes:
            self._device.write_parts(name, [seat], lambda _: entries[None])  # noqa: B023 (used at once)
        buffers = self._buffers[graph.name]
        named = {buffers[name]: array for name, array in zip(FEEDS, feeds, strict=True)}
        wait = self._device.execute(graph.name, named, [buffers[name] for name in FETCHES])
        tokens, logprobs = (array[: len(queries)].tolist() for array in wait())
        found = []
        for row, query in enumerate(queries):
            (token, *best), (logprob, *theirs) = tokens[row], logprobs[row]
            if (count := query.alternatives) > len(best):
                logits = self._logits(batch, row)
                found.append(host_sampling.answer(query._replace(given=token), logits))
            else:
                alternatives = dict(zip(best[:count], theirs, strict=False)) if count else None
                found.append(Sampled(token, logprob, alternatives))
        return found
