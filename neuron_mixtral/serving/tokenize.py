"""/tokenize, as TGI answers `inputs` and as vLLM answers `prompt` and `messages`."""

from collections.abc import Iterator
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.engine.request import Request
from neuron_mixtral.errors import RequestError
from neuron_mixtral.serving.body import Fields
from neuron_mixtral.serving.call import Call
from neuron_mixtral.serving.openai import ChatCall, read_chat
from neuron_mixtral.serving.tgi import TgiCall
from neuron_mixtral.text.tokenizer import Tokenizer


class _TokenizeCall(Call):
    """Generates nothing. A text may exceed max_length, since clients count in order to cut."""

    dialect = "tokenize"
    ids: list[int]

    def _build(self) -> list[Request]:
        return []

    def events(self, index: int) -> list[Any]:
        return []

    @property
    def reply_size(self) -> int:
        return 16 * len(self.ids)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self.served.prompts.require_tokenizer("/tokenize")

    def _encode(self, text: str, add_special_tokens: bool, keep_last: int | None) -> list[int]:
        tokenizer, max_length = self._tokenizer, self.served.prompts.max_length
        ids = tokenizer.encode(text, max_length, keep_last)
        bos = tokenizer.bos_id
        if add_special_tokens or (bos is not None and text.startswith(self.served.token_text(bos))):
            return ids
        added = tokenizer.encode("", max_length)  # BOS goes first, and anything else last
        before = added.count(bos) if bos is not None else 0
        return ids[before : len(ids) - len(added) + before]


class VllmTokenizeCall(_TokenizeCall):
    invalid_status, error = ChatCall.invalid_status, staticmethod(ChatCall.error)

    def read(self, body: dict[str, Any]) -> None:
        fields = Fields("the body", body)
        self.served.adapter_named("model", fields.take("model"))  # all share one tokenizer
        fields.only(return_token_strs=(False,))
        if body.get("messages") is not None:
            messages, tools, variables = read_chat(fields, self.served)
            fields.finish()
            max_length = self.served.prompts.max_length
            self.ids = self._tokenizer.encode_chat(messages, max_length, tools, variables)
        else:
            text = validation.text(RequestError, "prompt", fields.take("prompt"))
            add_special_tokens = fields.flag("add_special_tokens", True)
            fields.finish()
            self.ids = self._encode(text, add_special_tokens, None)

    def reply(self) -> Any:
        max_length = self.served.prompts.max_length
        return {"count": len(self.ids), "max_model_len": max_length, "tokens": iter(self.ids)}


class TgiTokenizeCall(_TokenizeCall):
    invalid_status, error = TgiCall.invalid_status, staticmethod(TgiCall.error)

    def read(self, body: dict[str, Any]) -> None:
        fields = Fields("the body", body)
        text = validation.text(RequestError, "inputs", fields.take("inputs"))
        # The other parameters are about generating, and cannot change these ids.
        truncate = Fields("parameters", fields.take("parameters")).count("truncate", None, 1)
        fields.ignore("options", "model", "stream")
        fields.finish()
        self.ids, self.data = self._encode(text, True, truncate), text.encode()

    def reply(self) -> Any:
        spans = list(self._spans())[::-1]
        return (
            {"id": id_, "text": self.data[start:stop].decode(), "start": start, "stop": stop}
            for id_, (start, stop) in zip(self.ids, spans, strict=True)
        )

    def _spans(self) -> Iterator[tuple[int, int]]:
        """Each token's bytes in the text, or (0, 0). Last first, as `truncate` keeps the end."""
        data, end = self.data, len(self.data)
        for id_ in reversed(self.ids):
            spelled = self.served.token_bytes(id_)
            # SentencePiece writes a space before a text, which the text itself lacks.
            forms = spelled, spelled.removeprefix(b" ")
            length = next((len(form) for form in forms if data.endswith(form, 0, end)), 0)
            start, stop, end = end - length, end, end - length
            while length and _continues_character(data, start):
                start -= 1
            while _continues_character(data, stop):
                stop += 1
            yield (start, stop) if length else (0, 0)


def _continues_character(utf8: bytes, index: int) -> bool:
    return index < len(utf8) and utf8[index] & 0xC0 == 0x80


def choose(body: dict[str, Any]) -> type[Call]:
    return TgiTokenizeCall if "inputs" in body else VllmTokenizeCall
