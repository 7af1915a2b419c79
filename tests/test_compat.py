"""Programs written for transformers-neuronx, against transformers."""

import pytest
import torch

from neuron_mixtral import NeuronMixtralError
from neuron_mixtral.compat import (
    ContinuousBatchingConfig,
    MistralForSampling,
    MixtralForSampling,
    NeuronConfig,
    QuantizationConfig,
)
from tests import models

PROMPTS = models.prompts(30, 1, 7)
LEFT = torch.tensor([[0] * (30 - len(prompt)) + prompt for prompt in PROMPTS])
OFFSETS = torch.tensor([0, 29, 23])


def load(saved, continuous=False, **options):
    shared = ContinuousBatchingConfig(batch_size_for_shared_caches=3) if continuous else None
    small = {
        "batch_size": 3,
        "n_positions": 48,
        "neuron_config": NeuronConfig(continuous_batching=shared),
    }
    model = MixtralForSampling.from_pretrained(saved.path, **small | options)
    model.to_neuron()
    return model


def assert_logits(saved, logits, sequences):
    expected = torch.stack([saved.logits(tokens)[-1] for tokens in sequences])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["auto", "sim"])
def test_decoding_after_a_ragged_prefill_with_a_window(windowed, backend):
    model, slots = load(windowed, continuous=True, backend=backend, tp_degree=2), [2, 0, 1]
    ids = torch.tensor([prompt + [0] * (30 - len(prompt)) for prompt in PROMPTS])
    cache_ids = torch.tensor([[*range(len(p)), *[0] * (30 - len(p))] for p in PROMPTS])
    logits, sequences = model(ids, cache_ids, torch.tensor(slots)), [list(p) for p in PROMPTS]
    assert_logits(windowed, logits, sequences)

    def decode(rows):
        for row in rows:
            sequences[row].append(len(sequences[row]) + 50)
        logits = model.forward(
            torch.tensor([sequences[row][-1:] for row in rows]),
            cache_ids=torch.tensor([[len(sequences[row]) - 1] for row in rows]),
            start_ids=torch.tensor([slots[row] for row in rows]),
        )
        assert_logits(windowed, logits, [sequences[row] for row in rows])

    for rows in ([0, 1, 2], [2, 0], [1], [0, 1, 2]):  # a row that is left out keeps its cache
        decode(rows)
    sequences[0] = [9, 8, 7]
    model(torch.tensor([sequences[0]]), torch.arange(3)[None], torch.tensor([slots[0]]))
    decode([0, 1, 2])


@pytest.mark.parametrize("backend", ["auto", "sim"])
def test_a_left_padded_static_batch(windowed, backend):
    model = load(windowed, backend=backend, tp_degree=2)
    assert_logits(windowed, model(LEFT, None, OFFSETS), PROMPTS)
    logits = model(torch.full((3, 1), 5), torch.tensor([30], dtype=torch.int32), OFFSETS)
    assert_logits(windowed, logits, [[*prompt, 5] for prompt in PROMPTS])
    sampled = model.sample(LEFT, 40, start_ids=OFFSETS, top_k=1)
    assert sampled.tolist() == [
        row + windowed.greedy(prompt, 10)
        for row, prompt in zip(LEFT.tolist(), PROMPTS, strict=True)
    ]


def test_sample_fills_with_eos_streams_and_follows_torchs_seed(mixtral):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    model, streamer = load(mixtral), Streamer()
    eos = mixtral.greedy(PROMPTS[0], 2)[-1]
    out = model.sample(LEFT, 36, OFFSETS, top_k=1, eos_token_override=eos, streamer=streamer)
    assert out[0, 31:].tolist() == [eos] * 5
    assert out[2, 30:].tolist() == mixtral.greedy(PROMPTS[2], 6)
    assert streamer.pop() == "end" and torch.equal(torch.cat(streamer, dim=1), out[:, 30:])

    def sample(seed):
        torch.manual_seed(seed)
        stop = [lambda ids, _: ids.shape[1] == 34]
        return model.sample(LEFT, 48, OFFSETS, top_k=3, stopping_criteria_list=stop).tolist()

    assert sample(1) == sample(1) != sample(2)
    assert len(sample(3)[0]) == 34
    assert sample(3)[1][30] in mixtral.logits(PROMPTS[1])[-1].topk(3).indices


@pytest.mark.parametrize("backend", ["auto", "neuron"])
def test_save_and_load(sdk, windowed, tmp_path, monkeypatch, backend):
    options = {"batch_size": 3, "n_positions": 48, "tp_degree": 2, "backend": backend}
    load(windowed, **options).save(tmp_path / "saved")
    compiles = len(sdk())
    model = MistralForSampling.from_pretrained(windowed.path, cache_dir=tmp_path / "new", **options)
    with pytest.raises(NeuronMixtralError, match="not written by this library"):
        model.load(tmp_path)
    model.load(tmp_path / "saved")
    model.to_neuron()
    assert_logits(windowed, model(LEFT, start_ids=OFFSETS), PROMPTS)
    assert len(sdk()) == compiles


def test_calls_that_the_cache_cannot_answer_are_refused(windowed):
    model, token = load(windowed), torch.full((3, 1), 5)
    model(LEFT, None, OFFSETS)
    for arguments, message in [
        ((token, [31], OFFSETS), "holds 30 tokens, so cannot go on at 31"),
        ((token, [30], None), "start_ids is 0 for row 1, but was 29"),
        ((LEFT, None, OFFSETS + 1), "leaves it no token"),
        ((token * 100,), "token id 500"),
        ((torch.ones(4, 2).long(),), "slot 3 does not exist"),
        ((torch.ones(1, 49).long(),), "more than n_positions"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(*arguments)
    assert_logits(windowed, model(token, [30], OFFSETS), [[*prompt, 5] for prompt in PROMPTS])
    model.reset()
    with pytest.raises(ValueError, match="holds 0 tokens"):
        model(token, [31], [0, 0, 0])
    with pytest.raises(ValueError, match="batch size 2 is not one of"):
        model.sample(LEFT[:2], 40)


def test_a_row_can_go_back_only_as_far_as_its_pages_reach(windowed):
    model, [prompt] = load(windowed, batch_size=1, n_positions=900), models.prompts(800)
    model(torch.tensor([prompt]))
    with pytest.raises(ValueError, match="cannot go back to 10"):
        model(torch.tensor([[5]]), [10])
    assert_logits(windowed, model(torch.tensor([[5]]), [760]), [[*prompt[:760], 5]])


def test_options_are_honoured_warned_of_or_refused(mixtral):
    with pytest.warns(UserWarning, match="fuse_qkv only tuned"):
        config = NeuronConfig(fuse_qkv=True, quant=QuantizationConfig("s8", "f32"))
    with pytest.warns(UserWarning, match="context_length_estimate only tuned"):
        model = load(mixtral, neuron_config=config, context_length_estimate=[16])
    assert_logits(models.rounded_to_int8(mixtral), model(LEFT, None, OFFSETS), PROMPTS)
    for make, message in [
        (lambda: NeuronConfig(output_all_logits=True), "output_all_logits=True would change"),
        (lambda: NeuronConfig(fuse_kqv=True), "unknown option 'fuse_kqv'"),
        (lambda: QuantizationConfig("f8e4m3fn"), "quant_dtype='f8e4m3fn' would change"),
        (lambda: load(mixtral, amp="f16-u8-f16"), "amp must be one of"),
        (lambda: load(mixtral, continuous=True, batch_size=2), "must equal the largest"),
    ]:
        with pytest.raises(NeuronMixtralError, match=message):
            make()
