"""Trained models, with their own tokenizers and chat templates."""

import pytest

from tests import models

pytestmark = pytest.mark.slow
QUESTIONS = ["Hi", "What is the capital of France?", "List three primes, and say why each is one."]


@pytest.fixture(scope="module")
def granite():
    return models.trained_model(models.GRANITE)


@pytest.mark.parametrize("batching", ["continuous", "static"])
@pytest.mark.parametrize("backend", ["torch", "sim"])
def test_granite_matches_transformers(granite, backend, batching):
    options = {"batch_size": 2, "max_length": 32, "chunk_size": 8}
    with granite.load(backend=backend, batching=batching, **options) as model:
        answers = model.generate(QUESTIONS, max_new_tokens=4, logprobs=True)
    for done in answers:
        granite.assert_matches(done)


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
