"""Runs rows whose positions a caller chose, and keeps them to what the cache really holds."""

import numpy as np

from neuron_mixtral.batching.buckets import fit
from neuron_mixtral.batching.slots import can_resume
from neuron_mixtral.core.step import Row, Step
from neuron_mixtral.errors import RequestError
from neuron_mixtral.loading.loader import Loaded


class Stepper:
    def __init__(self, loaded: Loaded) -> None:
        self._runner, self._layout = loaded.runner, loaded.layout
        self.reset()

    def reset(self) -> None:
        """Masks come from positions, so forgetting the lengths empties the cache."""
        slots = self._layout.settings.slots
        self._lengths, self._reached, self._offsets = [0] * slots, [0] * slots, [0] * slots

    def logits(self, rows: list[Row], offsets: list[int]) -> np.ndarray:
        """[rows, V] after each row's last token. `offsets` is each row's left padding."""
        for row, offset in zip(rows, offsets, strict=True):
            self._check(row, offset)
        found = self._step([row for row in rows if len(row.tokens) == 1])
        chunk = self._layout.settings.chunk_size
        for (slot, start, tokens, *_), offset in zip(rows, offsets, strict=True):
            for at in range(0, len(tokens), chunk) if len(tokens) > 1 else ():
                found |= self._step([Row(slot, start + at, tokens[at : at + chunk])])
            self._lengths[slot], self._offsets[slot] = start + len(tokens), offset
            self._reached[slot] = max(self._reached[slot] if start else 0, start + len(tokens))
        return np.stack([found[row.slot] for row in rows])

    def _step(self, rows: list[Row]) -> dict[int, np.ndarray]:
        if not rows:
            return {}
        rows, buckets = [row._replace(wants_logits=True) for row in rows], self._runner.buckets
        bucket = None if buckets is None else fit(buckets, rows, self._layout.ring)
        results = self._runner.launch(Step(rows, bucket))()
        return {row.slot: np.asarray(each) for row, each in zip(rows, results, strict=True)}

    def _check(self, row: Row, offset: int) -> None:
        config, settings, slot = self._layout.config, self._layout.settings, row.slot
        if slot >= settings.slots:
            raise RequestError(f"slot {slot} does not exist: batch_size is {settings.slots}")
        if wrong := [id_ for id_ in row.tokens if not 0 <= id_ < config.vocab_size]:
            raise RequestError(f"token id {wrong[0]} is outside the {config.vocab_size} tokens")
        if (end := row.start + len(row.tokens)) > settings.positions:
            raise RequestError(f"{end} tokens are more than n_positions, {settings.positions}")
        if row.start == 0:
            return
        if offset != self._offsets[slot]:
            raise RequestError(
                f"start_ids is {offset} for row {slot}, but was {self._offsets[slot]} at first"
            )
        if row.start > self._lengths[slot]:
            raise RequestError(
                f"slot {slot} holds {self._lengths[slot]} tokens, so cannot go on at {row.start}"
            )
        if not can_resume(row.start, self._reached[slot], self._layout.ring, config.sliding_window):
            raise RequestError(
                f"slot {slot} cannot go back to {row.start}: its window has moved on"
            )
