"""Tokenizers built from bare vocabularies, against the programs that they came from."""

import shutil

import pytest
import sentencepiece
from hypothesis import example, given
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from neuron_mixtral.checkpoint.opening import open_checkpoint
from neuron_mixtral.checkpoint.tokenizer_files import mistral_tokenizer
from neuron_mixtral.text.stream import Detokenizer
from tests import models
from tests.gguf_files import write_gguf

REFERENCE = sentencepiece.SentencePieceProcessor(str(models.SENTENCEPIECE))


@pytest.fixture(scope="module")
def from_gguf(talker, tmp_path_factory):
    path = write_gguf(talker.path, tmp_path_factory.mktemp("gguf") / "m.gguf")
    return open_checkpoint(path).tokenizer()


@given(text=models.TEXTS)
@example(text=" " * 37 + "if x:\n\t\treturn   1")
def test_a_gguf_vocabulary_encodes_as_sentencepiece_does(from_gguf, text):
    text = f"a{text}" if text.startswith(" ") else text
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


@pytest.mark.parametrize("file", [models.SENTENCEPIECE, models.SENTENCEPIECE_V3], ids=["v1", "v3"])
def test_native_chats_encode_as_mistrals_own_library_does(tmp_path, file):
    shutil.copy(file, tmp_path / f"tokenizer.model{file.suffix}")
    roles = "system", "user", "assistant", "user"
    messages = [{"role": role, "content": f"Turn  of the\n{role}."} for role in roles]
    ours, theirs = mistral_tokenizer(tmp_path), MistralTokenizer.from_file(str(file))
    for chat in (messages, messages[:2], messages[1:]):
        expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=chat))
        assert ours.encode_chat(chat, 1000) == expected.tokens
