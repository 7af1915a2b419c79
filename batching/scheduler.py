"""Turns waiting and running sequences into steps.

Scheduling needs only lengths, so it can run while the previous step is still on the device.
"""

from collections import OrderedDict
from typing import NamedTuple

from neuron_mixtral.batching.admission import Admission
from neuron_mixtral.batching.buckets import fit
from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.batching.slots import Slots
from neuron_mixtral.core.step import PENDING, Bucket, Row, Step


class Work(NamedTuple):
    sequence: Sequence
    num_tokens: int


class Scheduler:
    def __init__(
        self, admission: Admission, slots: Slots, chunk_size: int, buckets: list[Bucket] | None
    ) -> None:
        self.admission, self.slots = admission, slots
        self.chunk_size, self.buckets = chunk_size, buckets
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # a queue with O(1) removal
        self.running: list[Sequence] = []  # in order of arrival
        self.reused_tokens = 0
        self._decoders_turn = False

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def finish(self, sequence: Sequence, keep_prefix: bool = True) -> None:
        """Remove a sequence, wherever it is. A second call does nothing."""
        if sequence.finished:
            return
        sequence.finished = True
        if sequence.slot is None:
            del self.waiting[sequence]
            return
        self.running.remove(sequence)
        held = (
            sequence.tokens[: sequence.num_computed]
            if keep_prefix and sequence.params.cache_salt is None
            else []
        )
        self.slots.release(sequence.slot, held)

    def schedule(self) -> tuple[list[Sequence | None], Step | None]:
        """The next step, and for each row the sequence that gets a token from it, if any."""
        receivers: list[Sequence | None] = []
        rows = []
        for sequence, num_tokens in self._plan():
            assert sequence.slot is not None
            start, end = sequence.num_computed, sequence.num_computed + num_tokens
            is_last = end == sequence.num_expected
            sequence.num_computed = end
            sequence.num_awaited += is_last
            tokens = sequence.tokens[start:end] or [PENDING]
            wants_logits = is_last and sequence.wants_logits(end)
            rows.append(Row(sequence.slot, start, tokens, sequence.draw(end), wants_logits))
            receivers.append(sequence if is_last else None)
        if not rows:
            return [], None
        bucket = None if self.buckets is None else fit(self.buckets, rows, self.slots.ring)
        return receivers, Step(rows, bucket)

    def _plan(self) -> list[Work]:
        self._admit()
        backlogs = [Work(sequence, sequence.backlog) for sequence in self.running]
        decoding = [work for work in backlogs if work.num_tokens == 1]
        chunks = self._chunks([work for work in backlogs if work.num_tokens > 1])
        if chunks and not self.admission.interleaves:
            return chunks
        if self.buckets is None:
            return decoding + chunks
        # A graph runs one chunk or one decode batch, so they take turns and neither starves.
        take_chunks = bool(chunks) and not (decoding and self._decoders_turn)
        self._decoders_turn = take_chunks
        return chunks if take_chunks else decoding

    def _admit(self) -> None:
        room = self.admission.room(len(self.running), self.slots.count)
        for _ in range(min(room, len(self.waiting))):
            sequence, _ = self.waiting.popitem(last=False)
            sequence.slot, sequence.num_computed = self.slots.acquire(
                sequence.tokens if sequence.params.cache_salt is None else []
            )
            self.reused_tokens += sequence.num_computed
            self.running.append(sequence)

    def _chunks(self, prompts: list[Work]) -> list[Work]:
        """At most `chunk_size` prompt tokens, oldest request first. A graph takes one row."""
        chunks, budget = [], self.chunk_size
        for sequence, backlog in prompts if self.buckets is None else prompts[:1]:
            if budget:
                chunks.append(Work(sequence, min(backlog, budget)))
                budget -= chunks[-1].num_tokens
        return chunks
