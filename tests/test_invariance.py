"""An answer depends on its own prompt and settings, and on nothing else."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from neuron_mixtral import SamplingParams
from tests import models

PROMPTS = models.prompts(1, 7, 30, 12, 45)
PARAMS = [
    SamplingParams(max_new_tokens=14, logprobs=True, seed=index, **settings)
    for index, settings in enumerate(
        [
            {},
            {"temperature": 0.9},
            {"top_k": 20, "top_p": 0.9},
            {"temperature": 1.3, "min_p": 0.05, "repetition_penalty": 1.2},
            {"do_sample": True},
        ]
    )
]


def solo(saved, **options):
    answers = []
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        with saved.load(batch_size=1, **options) as model:
            answers.append(model.generate(prompt, params=params))
    return answers


@pytest.mark.parametrize("backend", ["torch", "sim"])
@pytest.mark.parametrize(
    "options", [{}, {"batching": "static"}, {"chunk_size": 3}, {"chunk_size": 1, "batch_size": 5}]
)
def test_neighbours_slots_chunks_and_backends_change_nothing(windowed, backend, options):
    expected = [done.token_ids for done in solo(windowed)]
    assert expected[0] == windowed.greedy(PROMPTS[0], 14)
    with windowed.load(backend=backend, **options) as model:
        for order in ([0, 1, 2, 3, 4], [4, 2, 0, 3, 1]):
            done = model.generate([PROMPTS[i] for i in order], params=[PARAMS[i] for i in order])
            assert [each.token_ids for each in done] == [expected[i] for i in order]


def test_the_cpu_kernels_are_invariant_to_the_bit_in_bfloat16(windowed):
    with windowed.load(dtype="bfloat16", chunk_size=5) as model:
        assert model.generate(PROMPTS, params=PARAMS) == solo(windowed, dtype="bfloat16")


def test_threads_that_arrive_at_any_time_get_their_solo_answers(mixtral):
    expected = solo(mixtral)
    with mixtral.load(batch_size=2) as model, ThreadPoolExecutor(7) as pool:
        done = pool.map(lambda i: model.generate(PROMPTS[i % 5], params=PARAMS[i % 5]), range(20))
        assert list(done) == expected * 4


@pytest.mark.parametrize("backend", ["torch", "sim"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_tensors_give_each_row_its_solo_answer(windowed, backend, side):
    def padded(row, fill):
        padding = [fill] * (45 - len(row))
        return padding + row if side == "left" else row + padding

    ids = torch.tensor([padded(prompt, 5) for prompt in PROMPTS])
    mask = torch.tensor([padded([1] * len(prompt), 0) for prompt in PROMPTS])
    with windowed.load(backend=backend, batching="static") as model:
        output = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=6)
    assert torch.equal(output[:, :45], ids)
    assert output[:, 45:].tolist() == [windowed.greedy(prompt, 6) for prompt in PROMPTS]


def test_rows_that_end_early_are_padded_as_transformers_pads_them(mixtral):
    ids = torch.tensor(models.prompts(6, 6))
    stop = mixtral.greedy(ids[0].tolist(), 2)[-1]
    expected = mixtral.reference.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=8,
        eos_token_id=stop,
        pad_token_id=0,
    )
    with mixtral.load() as model:
        output = model.generate(ids, max_new_tokens=8, stop_token_ids=[stop], pad_token_id=0)
    assert output.tolist() == expected.tolist()
    assert output[0, -1] == 0


@pytest.mark.parametrize("backend", ["torch", "sim"])
@pytest.mark.parametrize("checkpoint", ["mixtral", "windowed"])
def test_a_next_turn_computes_only_its_new_tokens(request, checkpoint, backend):
    saved = request.getfixturevalue(checkpoint)
    with saved.load(backend=backend, page_size=2) as model:
        first = model.generate(PROMPTS[2], max_new_tokens=5)
        model.generate(PROMPTS[1], max_new_tokens=2)  # another conversation
        before = model.stats()["computed_tokens"]
        turn = PROMPTS[2] + first.token_ids + [9, 8, 7]
        saved.assert_matches(model.generate(turn, max_new_tokens=1, logprobs=True))
        # The last answer's final token, and the new three.
        assert model.stats()["computed_tokens"] - before == 4
        # Going back is safe too: a window may have let these pages go.
        saved.assert_matches(model.generate(turn[:20], max_new_tokens=3, logprobs=True))


PROCESSES = """
import os, sys, threading
from neuron_mixtral import NeuronMixtral
from neuron_mixtral import NeuronMixtralError
model = NeuronMixtral.from_pretrained(sys.argv[1], backend="torch", dtype="float32")
if os.fork() == 0:
    try:
        model.generate([3])
    except NeuronMixtralError as fault:
        print(fault, flush=True)
    os._exit(0)
os.wait()
def later():
    threading.main_thread().join()
    print(model.generate([3], max_new_tokens=2).token_ids)
threading.Thread(target=later).start()
"""


def test_a_forked_child_is_refused_and_a_thread_may_outlive_the_main_one(mixtral):
    output = subprocess.check_output(
        [sys.executable, "-c", PROCESSES, mixtral.path], text=True, timeout=300
    )
    refusal, tokens = output.splitlines()
    assert "after a fork" in refusal
    assert tokens == str(mixtral.greedy([3], 2))


def test_closing_ends_calls_that_are_waiting(mixtral):
    model = mixtral.load(batch_size=1, max_length=4000)
    stream = model.stream([1], max_new_tokens=None)
    next(stream)
    threading.Thread(target=model.close).start()
    with pytest.raises(Exception, match="has been closed"):
        list(stream)
    with pytest.raises(Exception, match="has been closed"):
        model.generate([1])
