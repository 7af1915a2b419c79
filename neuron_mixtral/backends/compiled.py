"""Runs steps through compiled graphs. `neuron` and `sim` share all of this."""

from collections.abc import Callable, Mapping

import numpy as np

from neuron_mixtral import progress
from neuron_mixtral.backends.device import Device
from neuron_mixtral.backends.weights import Shards, to_numpy
from neuron_mixtral.graph import Graph
from neuron_mixtral.model.program import in_slot_order, pack_draws, pack_rows, transfer_specs
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.step import Bucket, Sampled, Step


class CompiledRunner:
    """Weights and cache stay on the device, shared by every bucket."""

    def __init__(
        self, layout: Layout, device: Device, graphs: Mapping[Bucket, Graph], shards: Shards
    ) -> None:
        self.buckets: list[Bucket] | None = list(graphs)
        self.overlaps = device.overlaps
        self._device, self._slots = device, layout.settings.slots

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
        feeds = {
            f"{name}/rows": pack_rows(rows, places, bucket.batch, bucket.width),
            f"{name}/draws": pack_draws(rows, places, bucket.batch),
        }
        wait = device.execute(name, feeds, [f"{name}/tokens", f"{name}/logprobs"])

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
