"""Trained models. They share one file, and so one process, so that no two are in memory at once."""

import gc

import pytest

from neuron_mixtral import NeuronMixtral
from tests import models, quality

pytestmark = pytest.mark.slow
QUESTIONS = ["Hi", "What is the capital of France?", "List three primes, and say why each is one."]


@pytest.fixture(autouse=True)
def _free_the_last_model():
    yield
    gc.collect()


@pytest.mark.parametrize("batching", ["continuous", "static"])
@pytest.mark.parametrize("backend", ["torch", "sim"])
def test_granite_matches_transformers(backend, batching):
    options = {"batch_size": 2, "max_length": 32, "chunk_size": 8, "dtype": "float32"}
    with NeuronMixtral.from_pretrained(
        models.GRANITE, backend=backend, batching=batching, **options
    ) as model:
        answers = model.generate(QUESTIONS, max_new_tokens=4, logprobs=True)
    granite = models.trained_model(models.GRANITE)  # only now, as each copy takes over 5 GB
    for done in answers:
        granite.assert_matches(done)


def test_int8_keeps_granites_perplexity_in_half_the_memory():
    wide, narrow = (quality.measure(models.GRANITE, quantize) for quantize in (None, "int8"))
    assert len(wide.likeliest) > 3000
    assert wide.perplexity < 40  # so that the two do not agree on nonsense
    assert narrow.perplexity == pytest.approx(wide.perplexity, rel=0.01)
    assert narrow.weight_bytes < 0.53 * wide.weight_bytes


def test_dense_chat_matches_transformers():
    from transformers import AutoTokenizer

    smollm = models.trained_model(models.SMOLLM)
    tokenizer = AutoTokenizer.from_pretrained(models.SMOLLM)
    messages = [{"role": "user", "content": QUESTIONS[1]}]
    with smollm.load() as model:
        done = model.chat(messages, max_new_tokens=40, logprobs=True)
    smollm.assert_matches(done)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    assert done.prompt_token_ids == prompt["input_ids"]
    assert done.text == tokenizer.decode(done.token_ids, skip_special_tokens=True)
    assert "Paris" in done.text
    assert done.finish_reason == "eos"
