"""The tokenizers that transformers reads only with remote code, or without their chat format."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from neuron_mixtral.errors import CheckpointError
from neuron_mixtral.text import pretrained, vocabularies
from neuron_mixtral.text.files import read_text
from neuron_mixtral.text.tokenizer import Tokenizer
from neuron_mixtral.text.vocabularies import Kind

QWEN_SPECIAL = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    *(f"<|extra_{n}|>" for n in range(205)),
)
_CHATML = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
# Mistral's format up to v3. It has no system role, so `ChatTemplate` folds that into a user turn.
# In v1, [INST] is plain text with spaces around it. Later it is a control token.
_MISTRAL = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate between user and assistant') }}{% endif %}"
    "{% if m.role == 'user' %}{{ USER }}{% else %}{{ ASSISTANT + eos_token }}{% endif %}"
    "{% endfor %}"
)
_MISTRAL_V1 = _MISTRAL.replace("USER", "' [INST] ' + m.content + ' [/INST]'").replace(
    "ASSISTANT", "(m.content and ' ' + m.content)"
)
_MISTRAL_V3 = _MISTRAL.replace(
    "USER", "'[INST]' + (m.content and ' ' + m.content) + '[/INST]'"
).replace("ASSISTANT", "(' ' + m.content).rstrip(' ')")
_MISTRAL_SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as fault:  # protobuf and tokenizers raise kinds of their own
        raise CheckpointError(f"cannot load the tokenizer in {path}: {fault}") from fault


def qwen_tokenizer(path: Path) -> Tokenizer:
    """From qwen.tiktoken, which has a token in base64 and its rank on each line."""
    text = read_text(path)
    with reading(path):
        lines = [line.split() for line in text.splitlines() if line.strip()]
        tokens = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        pieces = vocabularies.printable([tokens[rank] for rank in range(len(tokens))])
        kinds = [Kind.NORMAL] * len(pieces) + [Kind.CONTROL] * len(QWEN_SPECIAL)
        backend = vocabularies.byte_level([*pieces, *QWEN_SPECIAL], kinds, None, "qwen2")
    template = pretrained.read_templates(path.parent) or _CHATML
    return Tokenizer(backend, {"eos_token": "<|im_end|>"}, template)


def mistral_tokenizer(folder: Path) -> Tokenizer | None:
    """From the tokenizer.model, or tokenizer.model.v3 and so on, beside Mistral's own weights."""
    path = max(folder.glob("tokenizer.model*"), default=None)
    if path is None:
        return None
    with reading(path):
        schema: Any = sentencepiece_model_pb2
        model = schema.ModelProto.FromString(path.read_bytes())
        rows = [(each.piece, each.type, each.score) for each in model.pieces]
        pieces, kinds, scores = zip(*rows, strict=True)
        backend = vocabularies.sentencepiece(pieces, kinds, scores)
        vocabularies.frame_texts(backend, pieces.index("<s>"))
    usual = _MISTRAL_V3 if "[INST]" in pieces else _MISTRAL_V1
    # Later versions have a system token, and a format of their own.
    template = pretrained.read_templates(folder) or (None if "[SYSTEM_PROMPT]" in pieces else usual)
    return Tokenizer(backend, _MISTRAL_SPECIAL, template)
