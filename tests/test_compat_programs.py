"""The calls that AWS's published Mistral and Mixtral programs make, against transformers."""

import time
from unittest import mock

import pytest
import torch
import transformers

from neuron_mixtral import NeuronMixtralError
from neuron_mixtral.compat import (
    GQA,
    ContinuousBatchingConfig,
    HuggingFaceGenerationModelAdapter,
    Layout,
    MaxTimeCriteria,
    MistralForSampling,
    MixtralForSampling,
    NeuronAutoModelForCausalLM,
    NeuronConfig,
    StoppingCriteria,
    StoppingCriteriaList,
)
from tests import models

PROMPTS = models.prompts(11, 4)
IDS = torch.tensor([[0] * (11 - len(prompt)) + prompt for prompt in PROMPTS])
MASK = (IDS != 0).long()


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return models.random_model(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=8)


def running(saved, **options):
    model = NeuronAutoModelForCausalLM.from_pretrained(saved.path, n_positions=48, **options)
    model.to_neuron()
    return model


def adapted(saved, **options):
    config = transformers.AutoConfig.from_pretrained(saved.path)
    return HuggingFaceGenerationModelAdapter(config, running(saved, **options))


def test_the_auto_class_follows_the_checkpoint(mistral, mixtral):
    for saved, kind in ((mistral, MistralForSampling), (mixtral, MixtralForSampling)):
        with pytest.warns(UserWarning, match="only tuned"):
            config = NeuronConfig(
                group_query_attention=GQA.SHARD_OVER_HEADS, attention_layout=Layout.BSH
            )
        model = running(saved, tp_degree=8, neuron_config=config)
        assert type(model) is kind
        with torch.inference_mode():
            sampled = model.sample(IDS[:1], sequence_length=20, start_ids=None, top_k=1)
        assert sampled.tolist() == [PROMPTS[0] + saved.greedy(PROMPTS[0], 9)]


def test_sampling_ends_when_any_criterion_says_so(mistral):
    class Thirteen(StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return input_ids.shape[1] == 13

    model, greedy = running(mistral), PROMPTS[0] + mistral.greedy(PROMPTS[0], 9)
    for criteria, length in [
        ([], 20),
        ([MaxTimeCriteria(3600), Thirteen()], 13),
        ([Thirteen(), MaxTimeCriteria(60, initial_timestamp=time.time() - 61)], 12),
        ([transformers.MaxLengthCriteria(15)], 15),
    ]:
        stops = StoppingCriteriaList(criteria)
        sampled = model.sample(IDS[:1], 20, top_k=1, stopping_criteria_list=stops)
        assert sampled.tolist() == [greedy[:length]]


@pytest.mark.parametrize("continuous", [None, ContinuousBatchingConfig(max_num_seqs=6)])
def test_the_adapter_generates_as_transformers_does(windowed, continuous):
    config = NeuronConfig(continuous_batching=continuous)
    model = adapted(windowed, batch_size=6, neuron_config=config)
    given = {"input_ids": IDS, "attention_mask": MASK, "max_length": 20, "pad_token_id": 0}
    for settings in [
        {},
        {"do_sample": True, "temperature": 0.7, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "eos_token_id": windowed.greedy(PROMPTS[1], 1), "use_cache": 1},
        {"num_beams": 3},
    ]:
        torch.manual_seed(0)
        expected = windowed.reference.generate(**given, **settings)
        torch.manual_seed(0)
        with torch.inference_mode():
            model.reset_generation()
            assert model.generate(**given, **settings).tolist() == expected.tolist(), settings


def test_the_adapter_computes_each_token_once(mistral):
    model = adapted(mistral)
    stepper = model.model._running()
    with mock.patch.object(stepper, "logits", wraps=stepper.logits) as logits:
        first = model.generate(IDS[:1], max_new_tokens=4)
    assert [len(call.args[0][0].tokens) for call in logits.call_args_list] == [11, 1, 1, 1]

    # Between two calls, others may use the model's cache.
    [found] = model(IDS[1:], torch.arange(11), torch.tensor([7]))
    torch.testing.assert_close(found[0], mistral.logits(PROMPTS[1])[-1:], atol=1e-3, rtol=0)
    second = model.generate(first, max_new_tokens=3)
    assert second.tolist() == [PROMPTS[0] + mistral.greedy(PROMPTS[0], 7)]


def test_the_adapter_refuses_what_it_cannot_do(mistral):
    model = adapted(mistral)
    for settings, message in [
        ({"num_beams": 2}, "batch_size is 1"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"attention_mask": torch.zeros(1, 11)}, "leaves row 0 no token"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.generate(IDS[:1], max_new_tokens=2, **settings)
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)assisted .*cache"):
        model.generate(IDS[:1], max_new_tokens=2, prompt_lookup_num_tokens=2)
    with pytest.raises(NeuronMixtralError, match="model must come from"):
        HuggingFaceGenerationModelAdapter(model.config, mistral.reference)
