"""Both generations of Qwen, rotary scalings, int8 and CUDA."""

import base64
import json
from dataclasses import replace
from unittest import mock

import pytest
import tiktoken
import torch
from hypothesis import given
from safetensors.torch import save_file

from neuron_mixtral import NeuronMixtralError
from neuron_mixtral.checkpoint.opening import open_checkpoint
from neuron_mixtral.loading import source
from tests import models
from tests.test_parity import assert_parity

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
RANKS = 3000
# From Qwen's own tokenizer code, which is the definition.
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(
    ("family", "overrides", "backend"),
    [
        ("qwen2", {"sliding_window": 4, "tie_word_embeddings": True}, {}),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0}, {}),
        ("qwen2", {}, {"backend": "sim", "tp_degree": 4}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}}, {}),
    ],
)
def test_a_family_matches_transformers(tmp_path, family, overrides, backend):
    saved = models.random_model(tmp_path, family, **overrides)
    assert_parity(saved, saved.load(**backend), (3, 60))


def test_a_window_on_some_layers_is_refused(tmp_path):
    saved = models.random_model(tmp_path, "qwen2", use_sliding_window=True, max_window_layers=1)
    with pytest.raises(NeuronMixtralError, match="only some of the layers"):
        saved.load()


@pytest.fixture(scope="module")
def encoding():
    """A real tiktoken vocabulary: the start of the one in mistral-common."""
    vocabulary = json.loads((models.SENTENCEPIECE.parent / "tekken_240718.json").read_text())[
        "vocab"
    ]
    ranks = {base64.b64decode(token["token_bytes"]): token["rank"] for token in vocabulary[:RANKS]}
    names = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
    special = {name: RANKS + index for index, name in enumerate(names)}
    return tiktoken.Encoding(
        "q", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )


@pytest.fixture(scope="module")
def first_qwen(tmp_path_factory, encoding):
    """transformers has no first Qwen, but its Qwen2 is the same function under other names."""
    shape = {"num_key_value_heads": 4, "vocab_size": RANKS + 208}
    saved = models.random_model(tmp_path_factory.mktemp("qwen2"), "qwen2", **shape)
    model, folder = saved.reference, tmp_path_factory.mktemp("qwen")
    tensors = {
        "transformer.wte.weight": model.model.embed_tokens.weight,
        "transformer.ln_f.weight": model.model.norm.weight,
        "lm_head.weight": model.lm_head.weight,
    }
    for index, layer in enumerate(model.model.layers):
        qkv = [getattr(layer.self_attn, f"{role}_proj") for role in "qkv"]
        own = {
            "ln_1.weight": layer.input_layernorm.weight,
            "ln_2.weight": layer.post_attention_layernorm.weight,
            "attn.c_attn.weight": torch.cat([part.weight for part in qkv]),
            "attn.c_attn.bias": torch.cat([part.bias for part in qkv]),
            "attn.c_proj.weight": layer.self_attn.o_proj.weight,
            "mlp.w1.weight": layer.mlp.up_proj.weight,
            "mlp.w2.weight": layer.mlp.gate_proj.weight,
            "mlp.c_proj.weight": layer.mlp.down_proj.weight,
        }
        tensors |= {f"transformer.h.{index}.{name}": tensor for name, tensor in own.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "qwen",
        "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
        "vocab_size": RANKS + 208,
        "hidden_size": 64,
        "intermediate_size": 176,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "kv_channels": 16,
        "layer_norm_epsilon": 1e-6,
        "rotary_emb_base": 10000,
        "max_position_embeddings": 32768,
        "seq_length": 8192,
        "use_dynamic_ntk": True,
    }
    models.config_only(folder, config)
    (folder / "configuration_qwen.py").write_text("raise SystemExit('remote code ran')")
    ranks = encoding._mergeable_ranks.items()
    (folder / "qwen.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks)
    )
    return replace(saved, path=folder)


@pytest.mark.parametrize("backend", ["torch", "sim"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_first_qwen_generates(first_qwen, encoding, backend, quantize):
    text = "Once upon a time, a little"
    with first_qwen.load(backend=backend, quantize=quantize) as model:
        done = model.generate(text, max_new_tokens=40, logprobs=True, ignore_eos=True)
    assert done.prompt_token_ids == encoding.encode(text)
    (models.rounded_to_int8(first_qwen) if quantize else first_qwen).assert_matches(done)
    assert done.text == encoding.decode([id_ for id_ in done.token_ids if id_ < RANKS])


def test_the_first_qwen_chats_and_knows_its_limit(first_qwen, encoding):
    with first_qwen.load() as model:
        done = model.chat([{"role": "user", "content": "Hi"}], logit_bias={RANKS + 2: 100})
    assert encoding.decode(done.prompt_token_ids).endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert (done.prompt_token_ids[0], done.finish_reason) == (RANKS + 1, "eos")
    with pytest.raises(NeuronMixtralError, match=r"above 8192, where .* dynamic rotary scaling"):
        first_qwen.load(max_length=32768)


def test_its_vocabulary_encodes_as_tiktoken_does(first_qwen, encoding):
    tokenizer = open_checkpoint(first_qwen.path).tokenizer()

    @given(text=models.TEXTS)
    def check(text):
        assert tokenizer.encode(text, 1000) == encoding.encode(text)

    check()


@pytest.mark.parametrize("options", [{}, {"backend": "sim"}, {"backend": "sim", "tp_degree": 3}])
def test_int8_equals_transformers_on_rounded_weights(windowed, options):
    model = windowed.load(quantize="int8", **options)
    assert_parity(models.rounded_to_int8(windowed), model, (1, 9, 30))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_cuda(windowed, quantize):
    reference = models.rounded_to_int8(windowed) if quantize else windowed
    assert_parity(reference, windowed.load(device="cuda", quantize=quantize))


def test_a_gpu_that_torch_cannot_use_is_named_before_any_weight_is_read(mixtral, monkeypatch):
    monkeypatch.setattr(source, "open_checkpoint", mock.Mock(side_effect=AssertionError))
    with pytest.raises(NeuronMixtralError, match=r"cannot use cuda:99(.|\n)*torch on the cpu, sim"):
        mixtral.load(device="cuda:99")
