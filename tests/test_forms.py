"""One model in every checkpoint form, against transformers on the original."""

import json
import shutil
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from neuron_mixtral import NeuronMixtralError
from neuron_mixtral.checkpoint.gguf_header import read_header
from neuron_mixtral.checkpoint.opening import open_checkpoint
from tests import commands, models
from tests.gguf_files import pair_rows, write_gguf

NATIVE_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "block_sparse_moe": "feed_forward",
    **{f"self_attn.{role}_proj": f"attention.w{role}" for role in "qkvo"},
}


def classic(saved):
    return load_file(saved.path / "model.safetensors")


def with_config(saved, folder):
    shutil.copy(saved.path / "config.json", folder)
    return folder


def fused(saved, folder):
    tensors = {name: tensor.contiguous() for name, tensor in saved.reference.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return with_config(saved, folder)


def pickled(saved, folder):
    tensors = classic(saved) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    torch.save(tensors, folder / "pytorch_model.bin")
    return with_config(saved, folder)


def pickled_shards(saved, folder):
    tensors = classic(saved)
    homes = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for home in set(homes.values()):  # one of them in the format before torch 1.6
        part = {name: tensor for name, tensor in tensors.items() if homes[name] == home}
        torch.save(part, folder / home, _use_new_zipfile_serialization="0" in home)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    return with_config(saved, folder)


def native(saved, folder):
    tensors = {}
    for name, tensor in classic(saved).items():
        heads = 4 if "q_proj" in name else 2 if "k_proj" in name else None
        for hub, own in NATIVE_NAMES.items():
            name = name.replace(hub, own)
        tensors[name] = pair_rows(tensor, heads).contiguous() if heads else tensor
    save_file(tensors, folder / "consolidated.safetensors")
    params = {"dim": 64, "n_layers": 2, "head_dim": 16, "hidden_dim": 88, "n_heads": 4}
    params |= {"n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": 211}
    params["moe"] = {"num_experts": 8, "num_experts_per_tok": 2}
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def native_pickled(saved, folder):
    path = native(saved, folder) / "consolidated.safetensors"
    torch.save(load_file(path), folder / "consolidated.00.pth")
    path.unlink()
    return folder


def gguf_merged(saved, folder):
    return write_gguf(saved.path, folder / "m.gguf")


def gguf_by_expert(saved, folder):
    return write_gguf(saved.path, folder / "m.gguf", merged=False)


def gguf_split(saved, folder):
    write_gguf(saved.path, folder / "m.gguf", split=9)
    return folder


def assert_same_logits(saved, source, **options):
    with replace(saved, path=source).load(**options) as model:
        prompt = models.prompts(20, vocab_size=saved.reference.config.vocab_size)[0]
        saved.assert_matches(
            model.generate(prompt, max_new_tokens=3, top_logprobs=211, ignore_eos=True)
        )


@pytest.mark.parametrize(
    "form",
    [
        fused,
        pickled,
        pickled_shards,
        native,
        native_pickled,
        gguf_merged,
        gguf_by_expert,
        gguf_split,
    ],
)
def test_every_form_gives_the_same_logits(mixtral, tmp_path, form):
    source = form(mixtral, tmp_path)
    assert_same_logits(mixtral, source)
    assert (
        open_checkpoint(source).config.graph_differences(open_checkpoint(mixtral.path).config) == []
    )


def test_a_gguf_compiles_and_runs_on_several_ranks(mixtral, tmp_path):
    source = gguf_by_expert(mixtral, tmp_path)
    artifact = commands.compile_small(source, tmp_path / "a", "--hlo-only", "--tp-degree", "2")
    assert_same_logits(mixtral, artifact, backend="sim")


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", Type.Q4_0), ("llama", Type.Q5_1), ("qwen2", Type.Q8_0), ("llama", Type.BF16)],
    ids=str,
)
def test_transformers_reads_a_quantised_gguf_as_we_do(tmp_path, family, kind):
    from transformers import AutoModelForCausalLM

    saved = models.random_model(tmp_path / "saved", family, intermediate_size=96)
    path = write_gguf(saved.path, tmp_path / "m.gguf", kind)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf", dtype=torch.float32)
    assert_same_logits(models.Saved(path, theirs.eval()), path)
    assert (theirs.lm_head.weight - saved.reference.lm_head.weight).abs().max() < 0.1


def small_8x22b(folder, ffn_size=2048):
    """An eighth of its widths, with its vocabulary and its six heads to a KV head."""
    shape = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 2}
    shape |= {"intermediate_size": ffn_size, "vocab_size": 32768, "num_hidden_layers": 1}
    saved = models.random_model(folder, eos_token_id=2, spread=0.03, **shape)
    models.add_mixtral_tokenizer(folder, models.SENTENCEPIECE_V3)
    return saved


@pytest.fixture(scope="module")
def like_8x22b(tmp_path_factory):
    return small_8x22b(tmp_path_factory.mktemp("8x22b"), ffn_size=256)  # quick to quantise


def test_a_split_quantised_8x22b_streams_and_ends_with_no_eos(tmp_path):
    saved = small_8x22b(tmp_path / "saved")
    path = write_gguf(saved.path, tmp_path / "m.gguf", Type.Q8_0, split=5)
    assert path.name == "m-00001-of-00003.gguf"
    with replace(saved, path=path).load() as model:
        messages = [{"role": "user", "content": "Hi"}]
        stream = model.stream(messages, max_new_tokens=None, logit_bias={2: -100}, logprobs=True)
        first, *rest = stream
        prompt = model.chat(messages, max_new_tokens=1).prompt_token_ids
    assert prompt[0] == 1 and {3, 4} <= set(prompt)
    expected = saved.logits(prompt)[-1].log_softmax(-1)
    assert first.logprob == pytest.approx(float(expected.max()), abs=0.1)
    assert first.logprob == pytest.approx(float(expected[first.token_id]), abs=0.1)
    assert (len(prompt) + 1 + len(rest), rest[-1].finish_reason) == (96, "length")


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS"])
def test_llama_cpp_quantises_a_mixtral_and_agrees_on_it(like_8x22b, tmp_path, monkeypatch, kind):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    whole, path = write_gguf(like_8x22b.path, tmp_path / "f.gguf", Type.F16), tmp_path / "q.gguf"
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(bytes(whole), bytes(path), settings) == 0
    plain = llama_cpp.llama_model_default_params()
    plain.use_extra_bufts = False  # its AMX weight layout crashes
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_model_default_params", lambda: plain)
    theirs = llama_cpp.Llama(str(path), logits_all=True, verbose=False)
    text = "Grüße  from 2 llamas \U0001f999\n\n    and [INST]more"
    theirs.eval(prompt := theirs.tokenize(text.encode(), special=True))
    with replace(like_8x22b, path=path).load() as model:
        done = model.generate(text, max_new_tokens=1, top_logprobs=500)
    assert done.prompt_token_ids == prompt
    expected = torch.from_numpy(theirs.scores[len(prompt) - 1]).log_softmax(-1)
    errors = [abs(float(expected[id_]) - value) for id_, value in done.top_logprobs[0].items()]
    assert np.median(errors) < 0.05  # llama.cpp rounds its activations to 8 bits


def _retype(number):
    def damage(path):
        # In a tensor's record, the name is followed by a count, two sizes, and the type.
        data, name = bytearray(path.read_bytes()), b"blk.0.attn_q.weight"
        struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 16, number)
        path.write_bytes(data)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-100]), r"m.gguf \([\d,]+ bytes\) is truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:300]), "is truncated"),
        (lambda p: p.write_bytes(b""), r"\(0 bytes\) is truncated"),
        (lambda p: p.write_text("<html>Not found</html>"), "is not GGUF"),
        (_retype(199), "unknown quantisation type .*199"),
        (_retype(Type.I16), "attn_q.weight has quantisation type I16"),
    ],
)
def test_a_damaged_gguf_is_named(mixtral, tmp_path, damage, message):
    damage(path := gguf_merged(mixtral, tmp_path))
    with pytest.raises(NeuronMixtralError, match=message):
        replace(mixtral, path=path).load()


def test_a_header_is_read_as_the_gguf_package_reads_it(talker, tmp_path):
    path = write_gguf(talker.path, tmp_path / "m.gguf", edit=lambda w: w.add_custom_alignment(128))
    (metadata, places), theirs = read_header(path), gguf.GGUFReader(path)
    fields = {name: field for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert metadata == {name: field.contents() for name, field in fields.items()}
    expected = {each.name: (each.data_offset, each.n_bytes) for each in theirs.tensors}
    assert {name: (place.offset, place.size) for name, place in places.items()} == expected


def test_a_gguf_tensor_of_the_wrong_shape_is_named(mixtral, tmp_path):
    path = write_gguf(
        mixtral.path, tmp_path / "m.gguf", edit=lambda w: w.add_feed_forward_length(80)
    )
    with pytest.raises(NeuronMixtralError, match=r"ffn_gate_exps.weight has shape \[8, 88, 64\]"):
        replace(mixtral, path=path).load()


def test_a_missing_or_renamed_part_is_named(mixtral, tmp_path):
    first, second, _ = sorted(gguf_split(mixtral, tmp_path).iterdir())
    renamed = second.rename(tmp_path / "other.gguf")
    with pytest.raises(NeuronMixtralError, match=f"1 of 3 parts are missing .*{second.name}"):
        open_checkpoint(first)
    with pytest.raises(NeuronMixtralError, match="is part 2 of 3"):
        open_checkpoint(renamed)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code_and_a_truncated_one_is_named(mixtral, tmp_path):
    path = pickled(mixtral, tmp_path) / "pytorch_model.bin"
    for damage in (
        lambda: path.write_bytes(path.read_bytes()[:-100]),
        lambda: torch.save({"x": Touch(tmp_path / "ran")}, path),
    ):
        damage()
        with pytest.raises(NeuronMixtralError, match=r"pytorch_model.bin .* is truncated or"):
            replace(mixtral, path=tmp_path).load()
    assert not (tmp_path / "ran").exists()
