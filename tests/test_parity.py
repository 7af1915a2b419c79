"""Every backend and batching against transformers."""

import pytest
import torch

from neuron_mixtral import SamplingParams, window_start
from tests import models

# With a window of 8 and chunks of 16: one token, around the window, wider than a chunk, and many
# times the window.
LENGTHS = 1, 5, 7, 8, 9, 17, 30, 70


def assert_parity(saved, model, lengths=LENGTHS):
    prompts = models.prompts(*lengths, vocab_size=saved.reference.config.vocab_size)
    # Answers of different lengths, so that rows sit at different positions and slots are reused.
    # Every other one has its logits read back, and the rest are sampled in the graph.
    params = [
        SamplingParams(max_new_tokens=6 + 5 * (i % 4), logprobs=True, top_logprobs=50 * (i % 2))
        for i in range(len(prompts))
    ]
    with model:
        for done, each in zip(model.generate(prompts, params=params), params, strict=True):
            assert len(done.token_ids) == each.max_new_tokens
            saved.assert_matches(done)


@pytest.mark.parametrize("batching", ["continuous", "static"])
@pytest.mark.parametrize("checkpoint", ["mixtral", "windowed"])
def test_log_probabilities_match(request, checkpoint, backend, batching):
    saved = request.getfixturevalue(checkpoint)
    assert_parity(saved, saved.load(backend=backend, batching=batching))


def test_several_batch_and_context_buckets(mixtral):
    assert_parity(mixtral, mixtral.load(backend="sim", batch_size=[1, 2, 4], max_length=[24, 96]))


@pytest.mark.parametrize("window", [1, 20])
def test_window_override(tmp_path, mixtral, backend, window):
    saved = models.random_model(tmp_path, sliding_window=window)
    assert_parity(saved, mixtral.load(backend=backend, sliding_window=window), (1, 19, 20, 21, 70))


def test_window_can_be_turned_off(mixtral, windowed):
    assert_parity(mixtral, windowed.load(sliding_window=0))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mistral", {"sliding_window": 8, "head_dim": 24}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
        ("mixtral", {"num_experts_per_tok": 3, "num_attention_heads": 8, "num_key_value_heads": 1}),
        (
            "granitemoe",
            {
                "num_local_experts": 12,
                "num_experts_per_tok": 4,
                "attention_multiplier": 0.1,
                "embedding_multiplier": 3.0,
                "residual_multiplier": 0.4,
                "logits_scaling": 2.0,
            },
        ),
    ],
)
def test_families(tmp_path, backend, family, overrides):
    saved = models.random_model(tmp_path, family, **overrides)
    assert_parity(saved, saved.load(backend=backend), (3, 20))


def test_sizes_beyond_one_cpu_panel(tmp_path):
    saved = models.random_model(tmp_path, head_dim=80, hidden_size=72, sliding_window=70)
    assert_parity(saved, saved.load(max_length=200, chunk_size=100), (63, 64, 65, 150))


@pytest.mark.parametrize("ranks", [2, 8, 12, 24])
def test_tensor_parallelism(tmp_path, ranks):
    shape = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 8}  # as in 8x7B
    saved = models.random_model(tmp_path, sliding_window=8, **shape)
    with saved.load(backend="sim", tp_degree=ranks, page_size=4, cache_tokens=24) as model:
        assert_parity(saved, model, (30, 1, 2, 3, 9))
        assert model.stats()["preemptions"] > 0


def test_ranks_that_do_not_divide_the_kv_heads(tmp_path):
    saved = models.random_model(tmp_path, num_attention_heads=9, num_key_value_heads=3, head_dim=8)
    assert_parity(saved, saved.load(backend="sim", tp_degree=2), (2, 20))


def test_long_chunks_group_tokens_into_blocks(mixtral):
    model = mixtral.load(backend="sim", batch_size=1, max_length=1100, chunk_size=512)
    assert_parity(mixtral, model, (1000, 300))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_err_no_more_than_transformers_does(mixtral, backend, dtype):
    prompts = models.prompts(*range(2, 40))
    exact = torch.stack([mixtral.logits(prompt)[-1] for prompt in prompts]).log_softmax(-1)
    reference = type(mixtral.reference).from_pretrained(mixtral.path, dtype=getattr(torch, dtype))
    theirs = torch.stack([models.Saved("", reference).logits(prompt)[-1] for prompt in prompts])
    with mixtral.load(backend=backend, dtype=dtype) as model:
        done = model.generate(prompts, max_new_tokens=1, top_logprobs=211)
    ours = torch.tensor([[each.top_logprobs[0][id_] for id_ in range(211)] for each in done])
    # Medians, since a near-tie in the router makes a rare large error on either side.
    assert (ours - exact).abs().median() < 1.5 * (theirs.log_softmax(-1) - exact).abs().median()


def test_window_start_is_elementwise():
    positions = torch.tensor([[0, 3, 4], [5, 100, 2]], dtype=torch.int32)
    assert window_start(positions, 4).tolist() == [[0, 0, 1], [2, 97, 0]]
    assert window_start(positions, 4).dtype == torch.int32
    assert window_start(positions, None).tolist() == [[0, 0, 0], [0, 0, 0]]
    assert window_start(torch.tensor(9), 1).item() == 9
    assert [window_start(p, 4) for p in (0, 3, 4, 10)] == [0, 0, 1, 7]
    assert window_start(10, None) == 0
    with pytest.raises(ValueError, match="window must be at least 1"):
        window_start(3, 0)
