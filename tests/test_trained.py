"""Trained models. They share one file, and so one process, so that no two are in memory at once."""

import gc
from contextlib import nullcontext

import openai
import pydantic
import pytest
import torch

from neuron_mixtral import Completion, NeuronMixtral
from tests import commands, models, quality
from tests.adapters import ATTENTION
from tests.servers import LocalServer, Server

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


def test_granite_serves_an_agent():
    class Person(pydantic.BaseModel):
        name: str
        age: int

    class Weather(pydantic.BaseModel):
        city: str

    with (
        NeuronMixtral.from_pretrained(models.GRANITE, backend="torch", max_length=512) as model,
        LocalServer(model) as server,
    ):
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions
        asked = {"model": "any", "temperature": 0, "max_tokens": 40}
        messages = [{"role": "user", "content": "Ada is 36."}]
        [choice] = chat.parse(messages=messages, response_format=Person, **asked).choices
        assert choice.message.parsed == Person(name="Ada", age=36)

        def streamed(**body):
            with chat.stream(**body) as stream:
                return stream.get_final_completion()

        asked["tools"] = [openai.pydantic_function_tool(Weather, name="weather")]
        for create in (chat.parse, streamed):
            messages = [{"role": "user", "content": "What is the weather in Paris?"}]
            [choice] = create(messages=messages, **asked).choices
            [call] = choice.message.tool_calls
            assert call.function.parsed_arguments == Weather(city="Paris")
            assert choice.finish_reason == "tool_calls"
            result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}
            [choice] = create(messages=[*messages, choice.message, result], **asked).choices
            assert "17" in choice.message.content and choice.finish_reason == "stop"


def test_an_adapter_trained_on_smollm_answers_through_serve_as_under_peft(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoTokenizer

    tokenizer, base = (
        AutoTokenizer.from_pretrained(models.SMOLLM),
        models.trained_model(models.SMOLLM),
    )
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Who are you?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    taught = tokenizer.encode("A purple teapot")
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=32, target_modules=ATTENTION, layers_to_transform=[28, 29])
    tuned = get_peft_model(base.reference, config)
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], 1e-2)
    for _ in range(8):
        logits = tuned(torch.tensor([prompt + taught[:-1]]), logits_to_keep=len(taught)).logits
        torch.nn.functional.cross_entropy(logits[0], torch.tensor(taught)).backward()
        optimizer.step()
        optimizer.zero_grad()
    tuned.save_pretrained(tmp_path)

    flags = "--backend", "torch", *commands.SMALL, "--adapter", f"teapot={tmp_path}"
    with Server(models.SMOLLM, *flags) as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions
        asked = {
            "messages": messages,
            "temperature": 0,
            "max_tokens": len(taught),
            "logprobs": True,
        }
        ours, plain = (chat.create(model=m, **asked).choices[0] for m in ("teapot", models.SMOLLM))
    assert ours.message.content == "A purple teapot" != plain.message.content
    for choice, context in (ours, nullcontext), (plain, tuned.disable_adapter):
        entries = choice.logprobs.content
        tokens = [tokenizer.encode(entry.token)[0] for entry in entries]
        done = Completion("", tokens, "length", prompt, [entry.logprob for entry in entries])
        with context():
            models.Saved(tmp_path, tuned).assert_matches(done)
