"""A checkpoint's tokenizer and chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from neuron_mixtral.errors import CheckpointError, RequestError
from neuron_mixtral.text import chat

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
# A longer text is refused unread if it cannot fit, since megabytes take seconds to encode.
_ALWAYS_ENCODED = 2**17


def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE's printable stand-in for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTES = byte_alphabet()


class Tokenizer:
    """Safe to use from several threads: nothing changes the backend after construction."""

    def __init__(
        self, backend: tokenizers.Tokenizer, special: Mapping[str, str], template: str | None
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend, self._special, self._template = backend, dict(special), template
        self.bos_id = backend.token_to_id(special["bos_token"]) if "bos_token" in special else None
        self.eos_id = backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
        self._added = backend.get_added_tokens_decoder()
        decoder = backend.decoder.__getstate__() if backend.decoder else b""
        self._byte_level = b'"ByteLevel"' in decoder
        self._longest_piece = max(map(len, backend.get_vocab()))
        self._bytes: dict[int, bytes] = {}
        # SentencePiece marks the start of a text with a space, which decoding takes off again.
        self.strips_first_space = not self._byte_level and self._decode_pieces("▁a") == "a"

    @staticmethod
    def load(folder: Path) -> "Tokenizer | None":
        """The tokenizer that transformers would use, or None if the folder has none."""
        if not any(
            (folder / n).exists() for n in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            return None
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            special = {role: str(t) for role in _SPECIAL_ROLES if (t := getattr(loaded, role))}
            template = loaded.get_chat_template() if loaded.chat_template else None
            return Tokenizer(loaded.backend_tokenizer, special, template)
        except Exception as fault:  # transformers raises many kinds for a damaged file
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {fault}") from fault

    def save(self, folder: Path) -> None:
        """Write a form that `restore` reads the same under any version of transformers."""
        self._backend.save(str(folder / "tokenizer.json"))
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": self._template,
            **self._special,
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))

    @staticmethod
    def restore(folder: Path) -> "Tokenizer | None":
        if not (folder / "tokenizer.json").exists():
            return None
        config = json.loads((folder / "tokenizer_config.json").read_text())
        special = {role: config[role] for role in _SPECIAL_ROLES if role in config}
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return Tokenizer(backend, special, config["chat_template"])

    def encode(self, text: str, max_length: int, keep_last: int | None = None) -> list[int]:
        """A text that spells out its own BOS does not get a second one."""
        if keep_last:
            text = text[-self._most_characters(min(keep_last, max_length)) :]
        bos = self._special.get("bos_token")
        ids = self._encode(text, max_length, not (bos and text.startswith(bos)))
        if keep_last is None or len(ids) <= keep_last:
            return ids
        kept = ids[:1] if ids[0] == self.bos_id else []
        return kept + ids[len(ids) - keep_last + len(kept) :]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], max_length: int) -> list[int]:
        return self._encode(chat.render(self._template, messages, self._special), max_length, False)

    def _most_characters(self, tokens: int) -> int:
        return max(2 * self._longest_piece * tokens, _ALWAYS_ENCODED)  # twice, for normalisation

    def _encode(self, text: str, max_length: int, add_special_tokens: bool) -> list[int]:
        if len(text) > self._most_characters(max_length):
            raise RequestError(
                f"the prompt has {len(text)} characters, far more than max_length {max_length} "
                "tokens can hold"
            )
        # The batch form releases the GIL, so a long prompt does not stall the engine's thread.
        [encoded] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoded.ids

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def special_id(self, text: str) -> int | None:
        token = self._backend.token_to_id(text)
        return token if token is not None and self.is_special(token) else None

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. Empty for an id beyond the tokenizer."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        piece = self._backend.id_to_token(token)
        if piece is None or token in self._added:
            return (piece or "").encode()
        if self._byte_level:
            return (
                bytes(_BYTES[char] for char in piece)
                if set(piece) <= _BYTES.keys()
                else piece.encode()
            )
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes([int(match[1], 16)])
        return self._decode_pieces("a", piece)[1:].encode()

    def _decode_pieces(self, *pieces: str) -> str:
        decoder = self._backend.decoder
        return decoder.decode(list(pieces)) if decoder else " ".join(pieces)
