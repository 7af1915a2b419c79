"""Answers `Query`s about a compiled step: by its pick graphs, or from logits that are read back."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from neuron_mixtral.backends import host_sampling
from neuron_mixtral.backends.device import Call, Device
from neuron_mixtral.backends.pick_program import ALTERNATIVES, FEEDS, FETCHES, Floats, Integers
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


class DevicePicker:
    """Each `History` has a seat in the device's tables, and then costs one entry a step."""

    def __init__(self, device: Device, graphs: Mapping[int, Graph], buffers: Buffers) -> None:
        self._device, self._graphs, self._buffers = device, dict(sorted(graphs.items())), buffers
        self._tables = next(iter(graphs.values())).specs
        self._no_seat = self._tables["seen"].shape[0] - 1
        # By serial, least recently used first: the seat, and the length that it is up to.
        self._seats: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def warm_up(self) -> None:
        self._device.follow([self._call(graph, [], [], False) for graph in self._graphs.values()])()

    def prepare(self, step: Ran, queries: list[Query]) -> Callable[[], list[Sampled]]:
        reads_logits = any(query.alternatives > ALTERNATIVES for query in queries)
        wait = self._start(step, queries, reads_logits)
        return lambda: [_answer(query, *row) for query, row in zip(queries, wait(), strict=True)]

    def logits(self, step: Ran, queries: list[Query]) -> list[np.ndarray]:
        return [logits for *_, logits in self._start(step, queries, True)()] if queries else []

    def _start(
        self, step: Ran, queries: list[Query], reads_logits: bool
    ) -> Callable[[], list[Any]]:
        """The result gives each query's row of every fetch."""
        most, calls = max(self._graphs), []
        for start in range(0, len(queries), most):
            part = queries[start : start + most]
            graph = next(graph for rows, graph in self._graphs.items() if rows >= len(part))
            calls.append(self._call(graph, part, [*map(step.hidden_place, part)], reads_logits))
        wait = self._device.follow(calls)
        return lambda: [
            row
            for tokens, logprobs, *logits in wait()
            for row in zip(tokens.tolist(), logprobs.tolist(), *logits, strict=True)
        ]

    def _call(
        self, graph: Graph, queries: list[Query], places: list[int], reads_logits: bool
    ) -> Call:
        integers, floats = (np.empty(graph.specs[n].shape, graph.specs[n].dtype) for n in FEEDS)
        head, masks = np.split(integers, [len(Integers._fields)], axis=1)
        head[:], masks[:] = Integers(0, self._no_seat, -1, -1), 0xFFFF
        floats[:] = *Floats(0, 1, 1), *Draw()
        rows: list[tuple[str, int, np.ndarray]] = []
        for row, (query, place) in enumerate(zip(queries, places, strict=True)):
            seat, latest, offset, penalty = self._no_seat, -1, 0.0, 1.0
            if history := query.history:
                seat, latest = self._seat(history, rows), history.latest
                offset, penalty = history.offsets[latest], history.params.repetition_penalty
            head[row] = Integers(place, seat, latest, -1 if query.given is None else query.given)
            floats[row] = *Floats(offset, penalty, query.typical_p), *query.draw
            if query.allowed is not None:
                masks[row] = query.allowed.view(np.uint16)
        buffers, fetched = self._buffers[graph.name], [*FETCHES, *["logits"] * reads_logits]
        feeds = {buffers[name]: each for name, each in zip(FEEDS, (integers, floats), strict=True)}
        return Call(graph.name, feeds, {buffers[name]: len(queries) or 1 for name in fetched}, rows)

    def _seat(self, history: History, rows: list[tuple[str, int, np.ndarray]]) -> int:
        """A seat that lacks no more than the latest token, which the graph adds. If it lacks more,
        what to write is added to `rows`."""
        seat, length = self._seats.pop(history.serial, (len(self._seats), -2))
        if seat == self._no_seat:
            seat, _ = self._seats.popitem(last=False)[1]
        if history.length - length > 1:
            for name, row in ("seen", history.seen), ("offsets", history.offsets):
                rows.append((name, seat, row.astype(numpy_dtype(self._tables[name]))))
        self._seats[history.serial] = seat, history.length
        return seat


def _answer(query: Query, tokens: list[int], logprobs: list[float], *logits: np.ndarray) -> Sampled:
    if (count := query.alternatives) > ALTERNATIVES:
        return host_sampling.answer(query._replace(given=tokens[0]), *logits)
    alternatives = dict(zip(tokens[1 : 1 + count], logprobs[1:], strict=False)) if count else None
    return Sampled(tokens[0], logprobs[0], alternatives)
