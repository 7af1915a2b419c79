"""Runs steps through compiled graphs. `neuron` and `sim` share all of this."""

from collections.abc import Callable, Mapping
from itertools import compress

import numpy as np

from neuron_mixtral.backends.device import Device
from neuron_mixtral.backends.weights import Shards, to_numpy
from neuron_mixtral.core import progress
from neuron_mixtral.core.graph import Graph
from neuron_mixtral.core.step import PENDING, Bucket, Sampled, Step
from neuron_mixtral.model.program import (
    HEADER,
    in_slot_order,
    pack_draws,
    pack_rows,
    transfer_specs,
)
from neuron_mixtral.model.sharding import Layout


class CompiledRunner:
    """Weights and cache stay on the device, shared by every bucket."""

    def __init__(
        self, layout: Layout, device: Device, graphs: Mapping[Bucket, Graph], shards: Shards
    ) -> None:
        self.buckets: list[Bucket] | None = list(graphs)
        self.overlaps = device.overlaps
        self._device, self._slots = device, layout.settings.slots
        self._last_places: dict[int, int] = {}  # each slot's row in the last step
        self._wait_for_last: Callable[[], list[np.ndarray]] | None = None

        # Graphs come before weights, so that a bad one is found in seconds rather than minutes.
        cache = layout.cache_specs()
        shared = layout.weight_specs() | cache
        for name, spec in shared.items():
            device.allocate(name, spec, zeroed=name in cache)  # masking does not remove a NaN
        for bucket, graph in progress.track(graphs.items(), "Loading graphs", len(graphs)):
            buffers = {name: name for name in shared}
            for name, spec in transfer_specs(bucket, layout.config.vocab_size).items():
                buffers[name] = f"{bucket}/{name}"
                device.allocate(buffers[name], spec, zeroed=False)
            device.load(graph, buffers)
        for name, shard in shards:
            device.write(name, lambda rank: to_numpy(shard(rank)))  # noqa: B023 (used at once)
        for bucket in graphs:
            self.launch(Step([], bucket))()  # a step of idle rows touches only scratch cells

    def launch(self, step: Step) -> Callable[[], list[Sampled | np.ndarray]]:
        bucket, rows, device = step.bucket, step.rows, self._device
        assert bucket is not None
        name = str(bucket)
        by_slot = in_slot_order(bucket, self._slots)
        places = [row.slot if by_slot else index for index, row in enumerate(rows)]
        packed = pack_rows(rows, places, bucket.batch, bucket.width)
        feeds = {f"{name}/rows": packed, f"{name}/draws": pack_draws(rows, places, bucket.batch)}
        fetches = [f"{name}/tokens", f"{name}/logprobs"]
        pending = [row.tokens[0] == PENDING for row in rows]
        targets = np.array(list(compress(places, pending)), int)
        sources = np.array([self._last_places[row.slot] for row in compress(rows, pending)], int)
        self._last_places = {row.slot: place for row, place in zip(rows, places, strict=True)}

        # The device is idle from the end of this wait, so all that can come before it does.
        if self._wait_for_last:
            packed[targets, HEADER] = self._wait_for_last()[0][sources]
        wait = self._wait_for_last = device.execute(name, feeds, fetches)

        def collect() -> list[Sampled | np.ndarray]:
            tokens, logprobs = (array.tolist() for array in wait())
            return [
                device.read_row(f"{name}/logits", place)
                if row.wants_logits
                else Sampled(tokens[place], logprobs[place])
                for place, row in zip(places, rows, strict=True)
            ]

        return collect

    def close(self) -> None:
        self._device.close()
