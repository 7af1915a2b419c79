"""The scheduler and engine, over a runner whose answers depend on every cache address."""

import math
import random
import zlib

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from neuron_mixtral.batching.admission import ADMISSIONS
from neuron_mixtral.batching.buckets import bucket_list
from neuron_mixtral.batching.slots import Slots
from neuron_mixtral.core.settings import Settings
from neuron_mixtral.core.step import PENDING, Sampled
from neuron_mixtral.model import attention
from neuron_mixtral.model.program import pack_rows, unpack_rows
from tests.standins.runner import EOS, InstantRunner, drain, make_engine, submit


def next_token(visible):
    return zlib.crc32(bytes(visible)) % 11


def solo_answer(prompt, count, window, max_length):
    tokens = list(prompt)
    while len(tokens) < min(len(prompt) + count, max_length):
        tokens.append(next_token(tokens[-(window or max_length) :]))
        if tokens[-1] == EOS:
            break
    return tokens[len(prompt) :]


class HashRunner:
    """Caches (position, token) through the model's own addressing, and hashes what a row sees."""

    def __init__(self, shape, window, compiled, overlaps):
        self.window, self.ring = window, min(window or shape.positions, shape.positions)
        self.buckets = bucket_list(shape, self.ring) if compiled else None
        self.overlaps = overlaps
        self.cells = [(-1, 255)] * (shape.slots * (self.ring + 1))

    def launch(self, step):
        rows = [
            row._replace(tokens=[self.drawn[row.slot].token]) if row.tokens == [PENDING] else row
            for row in step.rows
        ]
        assert len({row.slot for row in rows}) == len(rows)
        widest = max(len(row.tokens) for row in rows)
        batch, width, context = step.bucket or (len(rows), widest, self.ring)
        packed = torch.from_numpy(pack_rows(rows, range(len(rows)), batch, width))
        addresses = attention.address(unpack_rows(packed), self.window, self.ring, context)
        results = []
        for index, row in enumerate(rows):
            last, base = len(row.tokens) - 1, row.slot * (self.ring + 1)
            cached = addresses.sees_cached[index, 0, last].nonzero().flatten().tolist()
            fresh = addresses.sees_fresh[index, 0, last].nonzero().flatten().tolist()
            seen = [self.cells[base + cell] for cell in cached]
            seen += [(row.start + column, row.tokens[column]) for column in fresh]
            results.append(Sampled(next_token(token for _, token in sorted(seen)), -1.0))
        positions, tokens = addresses.positions.tolist(), unpack_rows(packed).tokens.flatten()
        for cell, *entry in zip(
            addresses.write_cells.tolist(), positions, tokens.tolist(), strict=True
        ):
            assert 0 <= cell < len(self.cells)
            self.cells[cell] = tuple(entry)
        self.drawn = {row.slot: result for row, result in zip(rows, results, strict=True)}
        return lambda: results


class Traffic(RuleBasedStateMachine):
    @initialize(
        batching=st.sampled_from(list(ADMISSIONS)),
        window=st.sampled_from([None, 1, 4, 7]),
        chunk_size=st.sampled_from([1, 3, 9]),
        compiled=st.booleans(),
        overlaps=st.booleans(),
    )
    def start(self, batching, window, chunk_size, compiled, overlaps):
        shape = Settings(batch_size=(1, 3), max_length=(6, 40), chunk_size=chunk_size)
        self.engine = make_engine(HashRunner(shape, window, compiled, overlaps), shape, batching)
        self.window, self.live, self.history = window, {}, [[]]

    @rule(
        data=st.data(),
        tail=st.lists(st.integers(0, 10), min_size=1, max_size=25),
        count=st.integers(1, 12),
    )
    def submit(self, data, tail, count):
        earlier = data.draw(st.sampled_from(self.history))  # so that prefixes are shared
        prompt = (earlier[: len(earlier) - data.draw(st.integers(0, 3))] + tail)[:39]
        request = submit(self.engine, prompt, count, 40)
        self.live[request] = solo_answer(prompt, count, self.window, 40)

    @rule(times=st.integers(1, 8))
    def step(self, times):
        for _ in range(times):
            for request, piece in self.engine.step():
                expected = self.live[request]  # so nothing comes after an end or a cancel
                assert piece.token_id == expected.pop(0)
                assert (piece.finish_reason is None) == bool(expected)
                if not expected:
                    del self.live[request]
                    self.history.append(request.sequence.tokens)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        request = list(self.live)[data.draw(st.integers(0, len(self.live) - 1))]
        self.engine.cancel(request)
        del self.live[request]
        self.history.append(request.sequence.tokens)

    @invariant()
    def every_slot_is_free_or_has_one_owner(self):
        scheduler = self.engine.scheduler
        owned = [sequence.slot for sequence in scheduler.running]
        assert sorted([*owned, *scheduler.slots.free]) == [0, 1, 2]
        assert {*scheduler.running, *scheduler.waiting} == {r.sequence for r in self.live}

    def teardown(self):
        if hasattr(self, "engine"):
            self.step(45 * (len(self.live) + 1))
            assert not self.live
            assert not self.engine.busy
            assert len(self.engine.scheduler.slots.free) == 3


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=150, stateful_step_count=25)


def test_a_long_prompt_does_not_starve_decoding_rows():
    shape = Settings(batch_size=(2,), max_length=(512,), chunk_size=8)
    engine = make_engine(runner := InstantRunner(shape), shape)
    submit(engine, [1], 100)
    submit(engine, [2] * 200, 1)
    drain(engine)
    assert [step.bucket.width for step in runner.steps[:50]] == [8, 1] * 25


def test_a_cancel_before_the_first_step_does_not_hide_what_a_ring_has_lost():
    slots, prompt = Slots(1, ring=32, window=32), list(range(33))
    slots.release(slots.acquire(prompt)[0], prompt)
    assert slots.acquire(prompt) == (0, 32)
    slots.release(0, prompt[:32])
    assert slots.acquire([*prompt[:20], 99]) == (0, 0)  # position 32 took position 0's cell


def test_chats_that_share_an_opening_keep_their_own_slots():
    slots = Slots(4, ring=1000, window=None)
    chats = [[0] * 24 + [1] * 50, [0] * 24 + [2] * 50]
    for turn in range(4):
        for chat in chats:
            slot, reused = slots.acquire([*chat, 3])
            assert reused == (len(chat) if turn else 0)
            chat += [3, 4]
            slots.release(slot, chat[:])
    slots = Slots(4, ring=1000, window=None)
    slots.release(slots.acquire([0])[0], [0] * 500 + [1] * 20)
    assert slots.acquire([0] * 500 + [2] * 20) == (0, 500)


def test_a_static_batch_runs_until_its_last_row_ends():
    shape = Settings(batch_size=(2,), max_length=(64,))
    engine = make_engine(runner := InstantRunner(shape), shape, "static")
    for prompt, count in (([1], 1), ([2], 4), ([3], 1)):
        submit(engine, prompt, count)
    drain(engine)
    assert [len(step.rows) for step in runner.steps] == [2, 1, 1, 1, 1]
    assert runner.steps[-1].rows[0].tokens == [3]


def test_continuous_batching_takes_half_the_steps_of_static():
    generator, shape = random.Random(0), Settings(batch_size=(8,), max_length=(4096,))
    counts = [math.ceil(generator.lognormvariate(math.log(32), 1)) for _ in range(256)]
    steps = {}
    for batching in ADMISSIONS:
        engine = make_engine(InstantRunner(shape), shape, batching)
        for index, count in enumerate(counts):
            submit(engine, [index + 1] * 20, count, 4096)
        steps[batching] = drain(engine)
    assert steps["continuous"] <= steps["static"] / 2


@pytest.mark.parametrize("load", [1, 4])
def test_tokens_a_step_stay_level_under_load(load):
    shape = Settings(batch_size=(8,), max_length=(512,))
    engine = make_engine(InstantRunner(shape), shape)
    for index in range(8 * load):
        submit(engine, [index + 1] * 5, 200)
    assert 8 * load * 200 / drain(engine) > 7
