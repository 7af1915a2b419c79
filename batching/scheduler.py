"""Turns waiting and running sequences into steps.

Scheduling needs only lengths, so it can run while the previous step is still on the device.

A sequence waits for a seat, of which there are `batch_size`, and then for pages. When pages run
out, the newest gives its pages up, keeps its seat, and is computed again later.
"""

import itertools
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from types import MappingProxyType
from typing import NamedTuple

from neuron_mixtral.batching.adapter_places import AdapterPlaces
from neuron_mixtral.batching.admission import Admission
from neuron_mixtral.batching.lanes import Choice, Graphs, Prompt
from neuron_mixtral.batching.pages import Pool
from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.settings import Settings, ceil_div
from neuron_mixtral.core.step import PENDING, Bucket, Row, Step

# With a queue behind them, prompts wait up to this many steps for others to fill their graph.
PATIENCE = 4
_SHORT = 256  # tokens, which a step computes in about the time that it reads the weights
_by_arrival, _pages = attrgetter("id"), attrgetter("pages")


@dataclass
class Counters:
    steps: int = 0
    computed_tokens: int = 0
    padding_tokens: int = 0  # places in a graph that held no token
    cached_tokens: int = 0  # of prompts, found in shared pages
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted


class Plan(NamedTuple):
    """A step's work. Its sequences have their pages, and have not yet moved on."""

    decoding: list[Sequence]
    chunks: list[tuple[Sequence, int]]  # each with its count of tokens
    bucket: Bucket | None
    # Guesses at decoding sequences' next tokens. With any, all rows go in the prompt lane.
    drafts: Mapping[Sequence, list[int]] = MappingProxyType({})


class Scheduler:
    def __init__(
        self,
        admission: Admission,
        pool: Pool,
        settings: Settings,
        prices: Mapping[Bucket, float] | None,  # None where the backend runs exact shapes
    ) -> None:
        self.admission, self.pool, self.seats = admission, pool, settings.max_running
        self.counters, self.adapters = Counters(), AdapterPlaces(settings.max_adapters)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # a queue with O(1) removal
        self.unplaced: OrderedDict[Sequence, None] = OrderedDict()  # waiting for their adapters
        self.seated: list[Sequence] = []  # with no pages yet. Both lists are in order of arrival
        self.running: list[Sequence] = []
        self._graphs, self._pads = Graphs(prices, settings), prices is not None
        # A decode lane lists a shared page once for each owner.
        self._most_references = self._graphs.most_cells // pool.page_size
        self._ids = itertools.count()
        self._oldest_leads = False
        self._decoders_were_left = False
        self._steps_without_prompts = 0

    def add(self, sequence: Sequence) -> None:
        sequence.id = next(self._ids)
        if self.pool.longest:  # the last token is never cached
            sequence.max_tokens = min(sequence.max_tokens, self.pool.longest + 1)
        self.waiting[sequence] = None

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence, wherever it is. A second call does nothing."""
        if sequence.finished:
            return
        sequence.finished = True
        self.adapters.release(sequence)
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.unplaced:
            del self.unplaced[sequence]
        elif sequence.admitted_at is None:
            self.seated.remove(sequence)
        else:
            self.running.remove(sequence)
            self.pool.release(sequence)

    def retract(self, step: int) -> list[Sequence]:
        """A step wrote pages that are not to be trusted. Sequences that may have taken those
        begin again, and are returned: what steps in flight give them is to be thrown away."""
        misled = [s for s in self.running if s.admitted_at is not None and s.admitted_at > step]
        for sequence in misled:
            self._take_pages_back(sequence)
            sequence.num_awaited = 0
        self.pool.forget_since(step)
        return misled

    def schedule(
        self, add_drafts: Callable[[Plan], Plan] | None = None
    ) -> tuple[list[Sequence], Step | None]:
        """The next step, and the sequence of each of its rows."""
        if (plan := self.plan()) is None:
            return [], None
        if add_drafts and not plan.chunks:
            plan = add_drafts(plan)
        if plan.drafts:
            rows = [self._drafting_row(each, plan.drafts.get(each, [])) for each in plan.decoding]
            step = Step([], rows, plan.bucket)
        else:
            decoding = [self._row(sequence, 1) for sequence in plan.decoding]
            step = Step(decoding, [self._row(*chunk) for chunk in plan.chunks], plan.bucket)
        self.launch(plan)
        return plan.decoding + [sequence for sequence, _ in plan.chunks], step

    def accept_draft(self, sequence: Sequence) -> None:
        """Its newest token was drafted, and so is computed already. Another is on its way."""
        sequence.num_computed, sequence.num_awaited = sequence.num_computed + 1, 1
        self.pool.advance(sequence)
        self.counters.accepted_tokens += 1
        self.counters.computed_tokens += 1
        self.counters.padding_tokens -= self._pads

    def plan(self) -> Plan | None:
        self.pool.begin_step(self.counters.steps)
        self._make_room()
        self._admit()
        decoding, prompts = [], []
        for sequence in self.running:
            if (backlog := sequence.backlog) == 1:
                decoding.append(sequence)
            elif backlog:
                prompts.append(sequence)
        if prompts and not self.admission.interleaves:
            decoding = []
        if not decoding and not prompts:
            return None
        choice, chunks = self._choose(decoding, prompts), []
        for index, count in choice.chunks.items():
            sequence = prompts[index]
            self.pool.extend(sequence, sequence.num_computed + count)  # beyond its window
            chunks.append((sequence, min(count, sequence.num_covered - sequence.num_computed)))
        return Plan(
            decoding if choice.decodes else [], chunks, choice.bucket if self._pads else None
        )

    def launch(self, plan: Plan) -> None:
        """Count a plan's tokens as computed."""
        for sequence, count in itertools.chain(
            zip(plan.decoding, itertools.repeat(1)), plan.chunks
        ):
            end = sequence.num_computed = sequence.num_computed + count
            sequence.num_awaited += end == len(sequence.tokens) + sequence.num_awaited
            if end >= sequence.next_advance:
                self.pool.advance(sequence)
        tokens = len(plan.decoding) + sum(count for _, count in plan.chunks)
        self.counters.steps += 1
        for sequence, _ in plan.chunks:
            sequence.active_at = self.counters.steps
        self.counters.computed_tokens += tokens
        self.counters.padding_tokens += plan.bucket.tokens - tokens if plan.bucket else 0

    def _row(self, sequence: Sequence, count: int) -> Row:
        start = sequence.num_computed
        end = start + count
        pages = sequence.pages[: ceil_div(end, self.pool.page_size) - sequence.first_page]
        tokens = sequence.tokens[start:end] or [PENDING]
        first, draw = sequence.first_page, sequence.draw(end)
        return Row(sequence.id, start, tokens, pages, first, draw, False, sequence.placed)

    def _drafting_row(self, sequence: Sequence, drafts: list[int]) -> Row:
        """With those of the drafts that free pages have room for."""
        self.pool.extend(sequence, len(sequence.tokens) + len(drafts))
        drafts = drafts[: sequence.num_covered - len(sequence.tokens)]
        self.counters.drafted_tokens += len(drafts)
        row = self._row(sequence, 1 + len(drafts))
        return row._replace(tokens=row.tokens + drafts)

    def _make_room(self) -> None:
        """See that every running sequence has a cell for its next token, oldest first."""
        for sequence in [s for s in self.running if s.num_computed == s.num_covered]:
            while sequence.admitted_at is not None and sequence.backlog:
                self.pool.extend(sequence, sequence.num_computed + 1)
                if sequence.num_covered > sequence.num_computed:
                    break
                self._preempt_newest()
        while self.pool.references > self._most_references:
            self._preempt_newest()

    def _seat(self) -> None:
        """One whose adapter finds no place stands aside. Until it has one, no other takes any."""
        room = self.admission.room(len(self.running) + len(self.seated), self.seats)
        while room > 0:
            if self.unplaced and self.adapters.take(next(iter(self.unplaced))):
                sequence, _ = self.unplaced.popitem(last=False)
            elif self.waiting:
                sequence, _ = self.waiting.popitem(last=False)
                if sequence.adapter and (self.unplaced or not self.adapters.take(sequence)):
                    self.unplaced[sequence] = None
                    continue
            else:
                return
            insort(self.seated, sequence, key=_by_arrival)
            room -= 1

    def _admit(self) -> None:
        if self.waiting or self.unplaced:
            self._seat()
        if not self.seated:
            return
        # Half the sequences that will outgrow their pages get one kept back, or the newcomer would
        # be preempted at once.
        spare = sum(s.num_covered < s.max_tokens - 1 for s in self.running) // 2
        for sequence in list(self.seated):
            is_oldest = not self.running or sequence.id < self.running[0].id
            if sequence.num_awaited:  # preempted with a token on its way
                break
            if not is_oldest and self._awaits_pages(sequence):
                continue
            while not self.pool.admit(sequence, 0 if is_oldest else spare, self._most_references):
                if not is_oldest:
                    return
                self._preempt_newest()
            self.seated.remove(sequence)
            insort(self.running, sequence, key=_by_arrival)
            sequence.admitted_at = sequence.active_at = self.counters.steps
            if sequence.num_cached is None:
                sequence.num_cached = sequence.num_computed
                self.counters.cached_tokens += sequence.num_cached

    def _awaits_pages(self, sequence: Sequence) -> bool:
        """Pages that another is about to compute. A short prompt waits only for one that moves."""
        if (other := self.pool.promiser(sequence)) is None:
            return False
        return len(sequence.tokens) > _SHORT or other.active_at == self.counters.steps

    def _preempt_newest(self) -> None:
        self.counters.preemptions += 1
        self._take_pages_back(self.running[-1])

    def _take_pages_back(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        sequence.num_computed, sequence.admitted_at = 0, None
        insort(self.seated, sequence, key=_by_arrival)

    def _choose(self, decoding: list[Sequence], sequences: list[Sequence]) -> Choice:
        size = self.pool.page_size
        load = len(decoding), size * sum(map(len, map(_pages, decoding)))
        backlogs = [sequence.backlog for sequence in sequences]
        if sequences and not (decoding and self._should_wait(sum(backlogs))):
            # The shortest go first, so none waits for a long one to end. Every other time the
            # oldest leads them, so it is never starved.
            oldest_leads = not self._oldest_leads
            order = sorted(range(oldest_leads, len(backlogs)), key=backlogs.__getitem__)
            prompts = []
            for place in ([0] * oldest_leads + order)[: self._graphs.most_prompts]:
                sequence = sequences[place]
                pages = ceil_div(sequence.num_computed, size) - sequence.first_page
                prompts.append(Prompt(place, backlogs[place], pages * size))
            choice = self._graphs.for_prompts(*load, prompts)
            # Where no graph takes both lanes, they take turns.
            if choice.decodes or not self._decoders_were_left:
                self._decoders_were_left = not choice.decodes
                self._oldest_leads, self._steps_without_prompts = oldest_leads, 0
                return choice
        self._decoders_were_left = False
        self._steps_without_prompts += bool(sequences)
        return self._graphs.for_decoding(*load)

    def _should_wait(self, backlog: int) -> bool:
        """A half-empty graph costs as much as a full one, and with a queue more is sure to come."""
        if not self._pads or not (self.waiting or self.seated):
            return False
        return backlog < self._graphs.widest and self._steps_without_prompts < PATIENCE
