"""Tokenizers built from bare vocabularies, against the programs that they came from."""

import json
import os
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import sentencepiece
from hypothesis import example, given
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tokenizers import AddedToken

from neuron_mixtral.checkpoint.gguf_vocabulary import GgufVocabulary
from neuron_mixtral.checkpoint.opening import open_checkpoint
from neuron_mixtral.text import vocabularies
from neuron_mixtral.text.stream import Detokenizer
from neuron_mixtral.text.tokenizer import Tokenizer
from tests import models
from tests.gguf_files import write_gguf
from tests.test_chat import chat

REFERENCE = sentencepiece.SentencePieceProcessor(str(models.SENTENCEPIECE))


@pytest.fixture(scope="module")
def from_gguf(talker, tmp_path_factory):
    path = write_gguf(talker.path, tmp_path_factory.mktemp("gguf") / "m.gguf")
    return open_checkpoint(path).tokenizer()


@given(text=models.TEXTS)
@example(text=" " * 37 + "if x:\n\t\treturn   1")
def test_a_gguf_vocabulary_encodes_as_sentencepiece_does(from_gguf, text):
    ids = from_gguf.encode(text, 1000)
    assert ids == [1, *REFERENCE.encode(text)]
    stream = Detokenizer(from_gguf, [1], starts_text=False)
    assert "".join(map(stream.add, ids[1:])) == text


def test_a_gguf_chat_has_the_ids_of_its_hub_form(from_gguf, talker):
    hub = open_checkpoint(talker.path).tokenizer()
    chat = [{"role": role, "content": " Hi"} for role in ("user", "assistant", "user")]
    assert from_gguf.encode_chat(chat, 1000) == hub.encode_chat(chat, 1000)
    for text in ("<s> [INST] Hi [/INST]", "<s>[INST] Hi [/INST]"):
        assert from_gguf.encode(text, 1000) == [1, *REFERENCE.encode("[INST] Hi [/INST]")]


def metadata(*added, **fields):
    """Mixtral's vocabulary as GGUF holds it, and then some (piece, kind) pairs."""
    ids = range(REFERENCE.vocab_size())
    kinds = [2, 3, 3, *(6 if REFERENCE.is_byte(id_) else 1 for id_ in ids[3:])]
    usual = {
        "model": "llama",
        "tokens": [*map(REFERENCE.id_to_piece, ids), *(piece for piece, _ in added)],
        "token_type": [*kinds, *(kind for _, kind in added)],
        "scores": [*map(REFERENCE.get_score, ids), *[-1000.0] * len(added)],
    }
    own = {f"tokenizer.ggml.{key}": value for key, value in (usual | fields).items()}
    return {"general.architecture": "llama", **own}


def spell(tokenizer, *ids):
    return "".join(map(Detokenizer(tokenizer, [22557], starts_text=False).add, ids))


@pytest.mark.parametrize("scores", [[-1000.0] * 32000, None], ids=["equal", "absent"])
def test_a_vocabulary_without_scores_encodes_as_sentencepiece_does(scores):
    tokenizer = GgufVocabulary(metadata(scores=scores)).tokenizer()
    prose = (Path(__file__).parent / "data" / "prose.txt").read_text()
    for text in ("The capital", prose, Path(json.decoder.__file__).read_text()):
        assert tokenizer.encode(text, 10**5) == [1, *REFERENCE.encode(text)]


def test_leading_spaces_survive_an_artifact(from_gguf, tmp_path):
    from_gguf.save(tmp_path)
    assert Tokenizer.restore(tmp_path).encode("  a", 9) == [1, *REFERENCE.encode("  a")]


def test_the_flags_for_bos_eos_and_the_first_space_are_obeyed():
    flags = {"add_bos_token": False, "add_eos_token": True, "add_space_prefix": False}
    tokenizer = GgufVocabulary(metadata(**flags)).tokenizer()
    assert tokenizer.encode("Hello world", 9) == [*REFERENCE.piece_to_id(["Hello", "▁world"]), 2]


def test_a_chatml_file_ends_at_im_end_whatever_it_says_of_it(tmp_path):
    saved = models.random_model(tmp_path / "saved", vocab_size=32001)

    def add_vocabulary(writer):
        stored = metadata(("<|im_end|>", 1))
        writer.add_tokenizer_model("llama")
        writer.add_token_list(stored["tokenizer.ggml.tokens"])
        writer.add_token_types(stored["tokenizer.ggml.token_type"])
        writer.add_eos_token_id(2)

    path = write_gguf(saved.path, tmp_path / "m.gguf", edit=add_vocabulary)
    with replace(saved, path=path).load() as model:
        done = model.generate("<|im_end|>", logit_bias={32000: 100})
    assert (done.prompt_token_ids, done.text, done.finish_reason) == ([1, 32000], "", "eos")


def test_a_vocabularys_spelling_stays_out_of_the_text():
    added = ("▁Wordy", 4), (" Spaced", 4), ("[PAD32002]", 5), ("▁the", 1), ("</s>", 3)
    tokenizer = GgufVocabulary(metadata(*added)).tokenizer()
    assert [spell(tokenizer, 32000 + n) for n in range(5)] == [" Wordy", " Spaced", "", " the", ""]


def test_added_tokens_read_as_transformers_decodes_them(talker, tmp_path):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(talker.path)
    theirs.add_tokens(["▁Wordy", "a▁b"])
    theirs.save_pretrained(tmp_path)
    expected = theirs.decode([22557, 32000, 32001])
    assert "Hello" + spell(Tokenizer.load(tmp_path), 32000, 32001) == expected == "Hello Wordya b"


def test_added_tokens_of_a_byte_level_vocabulary_may_be_spelled_either_way():
    pieces = vocabularies.printable([bytes([byte]) for byte in range(256)])
    backend = vocabularies.byte_level(pieces, [1] * 256, [], "gpt-2")
    backend.add_tokens([AddedToken("ĠWord"), AddedToken("café"), AddedToken("a b")])
    assert spell(Tokenizer(backend, {}, None), 256, 257, 258) == " Wordcaféa b"


@pytest.mark.parametrize(
    ("split", "expected"),
    [("smaug-bpe", ["a", "b", "c", "12", "3", "4"]), ("llama-bpe", ["abc", "123", "4"])],
)
def test_smaug_cuts_words_as_llama_3_does_but_only_merges(split, expected):
    """llama.cpp gives both the same pattern, and `ignore_merges` and a BOS only to Llama 3."""
    pieces = [*"abc1234", "12", "34", "123", "abc", "<|begin_of_text|>"]
    fields = {"tokens": pieces, "token_type": [1] * 11 + [3], "merges": ["3 4", "1 2"]}
    stored = metadata(model="gpt2", pre=split, bos_token_id=11, **fields)
    found = [pieces[id_] for id_ in GgufVocabulary(stored).tokenizer().encode("abc1234", 99)]
    assert found == pieces[11:] * (split == "llama-bpe") + expected


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no llama.cpp checkout")
@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "refact", "starcoder", "command-r", "mpt"]
)
def test_llama_cpps_own_vocabulary_cases(name):
    path = f"{os.environ['LLAMA_CPP']}/models/ggml-vocab-{name}.gguf"
    stored = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    tokenizer = GgufVocabulary(stored | {"tokenizer.ggml.add_bos_token": False}).tokenizer()
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, row.split())) for row in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode(text, 1000) for text in texts] == expected


@pytest.fixture(scope="module", params=["v3", "v7"])
def tekken(request, tmp_path_factory):
    """The start of a real vocabulary, as we read it and as mistral-common does."""
    stored = json.loads(models.SENTENCEPIECE.with_name("tekken_240718.json").read_text())
    stored["config"] |= {"default_vocab_size": 4000, "version": request.param}
    folder = models.config_only(tmp_path_factory.mktemp("tekken"), models.REAL_8X7B)
    (folder / "tekken.json").write_text(json.dumps(stored | {"vocab": stored["vocab"][:3500]}))
    return open_checkpoint(folder).tokenizer(), MistralTokenizer.from_file(folder / "tekken.json")


@given(text=models.TEXTS)
def test_tekken_encodes_as_mistral_common_does(tekken, text):
    ours, theirs = tekken
    assert ours.encode(text, 1000) == theirs.instruct_tokenizer.tokenizer.encode(text, True, False)


@pytest.mark.parametrize("roles", ["u", "su", "suau", "uuaau"])
def test_tekken_chats_as_mistral_common_does(tekken, roles):
    (ours, theirs), messages = tekken, chat(roles, " Turn {} [INST] ")
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert ours.encode_chat(messages, 1000) == expected
