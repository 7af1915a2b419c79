"""OpenAI's completions and chat completions, with the extra sampling fields that vLLM takes."""

import secrets
import time
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from neuron_mixtral.core import validation
from neuron_mixtral.core.completion import Piece
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.engine.request import Request
from neuron_mixtral.errors import RequestError
from neuron_mixtral.serving.body import MAX_ALTERNATIVES, Fields
from neuron_mixtral.serving.call import MAX_SEQUENCES, Call, require_few

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", None: None}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class _OpenAiCall(Call):
    invalid_status, stream_end = 400, b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    is_chat: ClassVar[bool]

    def read(self, body: dict[str, Any]) -> list[Request]:
        fields = Fields("the body", body)
        self.streams = fields.flag("stream")
        stream_options = Fields("stream_options", fields.take("stream_options"))
        self.streams_usage = stream_options.flag("include_usage")
        stream_options.only(continuous_usage_stats=(False,))
        stream_options.ignore("include_obfuscation")
        stream_options.finish()
        self.choices = fields.count("n", 1, 1, MAX_SEQUENCES)
        fields.only(best_of=(1, self.choices), response_format=({"type": "text"},))
        fields.ignore("model", "user", "metadata", "store", "service_tier")
        fields.ignore("prompt_cache_key", "safety_identifier")
        prompts, settings = self._read_own(fields)
        params = SamplingParams(**{"temperature": 1.0, **fields.sampling(), **settings})
        fields.finish()
        require_few(len(prompts) * self.choices)

        self.head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self.served.name,
        }
        seed = params.seed  # choices would all be the same if they shared it
        each = [
            params if seed is None or not i else replace(params, seed=(seed + i) % 2**64)
            for i in range(self.choices)
        ]
        encoded = [self.served.encode(prompt, self.is_chat) for prompt in prompts]
        request = self.served.prompts.request
        return [request(ids, params, self.is_chat) for ids in encoded for params in each]

    @abstractmethod
    def _read_own(self, fields: Fields) -> tuple[list[Any], dict[str, Any]]:
        """The prompts, and the sampling settings that this route spells in its own way."""

    @abstractmethod
    def _content(self, index: int, start: int) -> dict[str, Any]:
        """A choice's text and log-probabilities, for its pieces from `start` on."""

    def reply(self) -> Any:
        choices = [self._choice(index, 0) for index in range(len(self.pieces))]
        for choice in choices:
            choice["finish_reason"] = choice["finish_reason"] or "length"
        return {**self.head, "object": self.reply_object, "choices": choices, **self._usage()}

    def events(self, index: int) -> list[Any]:
        pieces = self.pieces[index]
        newest = pieces[-1]
        if len(pieces) > 1 and not (newest.text or newest.finish_reason or self._has_logprobs):
            return []
        choices = [self._choice(index, len(pieces) - 1)]
        return [{**self.head, "object": self.chunk_object, "choices": choices}]

    def closing_events(self) -> list[Any]:
        last = {**self.head, "object": self.chunk_object, "choices": [], **self._usage()}
        return [last] if self.streams_usage else []

    @staticmethod
    def error(status: int, message: str) -> Any:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    @property
    def _has_logprobs(self) -> bool:
        return self.requests[0].sequence.params.logprobs

    def _choice(self, index: int, start: int) -> dict[str, Any]:
        pieces = self.pieces[index]
        reason = _FINISH_REASONS[pieces[-1].finish_reason if pieces else None]
        return {"index": index, **self._content(index, start), "finish_reason": reason}

    def _usage(self) -> dict[str, Any]:
        prompt = sum(len(request.prompt) for request in self.requests[:: self.choices])
        new = sum(map(len, self.pieces))
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {"usage": counts}


class CompletionCall(_OpenAiCall):
    dialect, id_prefix, is_chat = "completions", "cmpl", False
    reply_object = chunk_object = "text_completion"

    def _read_own(self, fields: Fields) -> tuple[list[Any], dict[str, Any]]:
        if (prompt := fields.take("prompt")) is None:
            raise RequestError('the body needs a "prompt"')
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_batch else [prompt]
        alternatives, echo = (
            fields.count("logprobs", None, 0, MAX_ALTERNATIVES),
            fields.flag("echo"),
        )
        if echo and (alternatives is not None or not all(isinstance(p, str) for p in prompts)):
            raise RequestError("echo is supported only for text prompts, and without logprobs")
        fields.only(suffix=("",), add_special_tokens=(True,))
        self.echoes = prompts if echo else [""] * len(prompts)
        self.offsets: dict[int, int] = {}  # the characters that each choice has sent
        return prompts, {
            "max_new_tokens": fields.count("max_tokens", 16, 1),
            "logprobs": alternatives is not None,
            "top_logprobs": alternatives or 0,
        }

    def _content(self, index: int, start: int) -> dict[str, Any]:
        pieces, offsets = self.pieces[index][start:], []
        text = "" if start else self.echoes[index // self.choices]
        text += "".join(piece.text for piece in pieces)
        if not self._has_logprobs:
            return {"text": text, "logprobs": None}
        for piece in pieces:
            offsets.append(self.offsets.get(index, 0))
            self.offsets[index] = offsets[-1] + len(piece.text)
        logprobs = {
            "tokens": [self.served.token_text(piece.token_id) for piece in pieces],
            "token_logprobs": [piece.logprob for piece in pieces],
            "top_logprobs": [self._alternatives(piece) for piece in pieces],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, piece: Piece) -> dict[str, float | None]:
        """Always with the chosen token. Of two that are spelled alike, the likelier stays."""
        found: dict[str, float | None] = {}
        for id_, logprob in [*(piece.top_logprobs or {}).items(), (piece.token_id, piece.logprob)]:
            found.setdefault(self.served.token_text(id_), logprob)
        return found


class ChatCall(_OpenAiCall):
    dialect, id_prefix, is_chat = "chat", "chatcmpl", True
    reply_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _read_own(self, fields: Fields) -> tuple[list[Any], dict[str, Any]]:
        messages = fields.take("messages")
        if not isinstance(messages, list):
            raise RequestError(f"messages must be a list, not {validation.brief(messages)}")
        logprobs = fields.flag("logprobs")
        alternatives = fields.count("top_logprobs", 0, 0, MAX_ALTERNATIVES)
        if alternatives and not logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        fields.only(tools=([],), tool_choice=("none", "auto"), chat_template_kwargs=({},))
        fields.only(add_generation_prompt=(True,), continue_final_message=(False,))
        fields.only(add_special_tokens=(False,), echo=(False,))
        fields.ignore("parallel_tool_calls")
        limit = fields.count("max_completion_tokens", fields.count("max_tokens", None, 1), 1)
        settings = {"max_new_tokens": limit, "logprobs": logprobs, "top_logprobs": alternatives}
        return [[_plain_message(message) for message in messages]], settings

    def _content(self, index: int, start: int) -> dict[str, Any]:
        pieces = self.pieces[index][start:]
        message = {} if start else {"role": "assistant"}
        message["content"] = "".join(piece.text for piece in pieces)
        logprobs = {"content": list(map(self._logprobs, pieces))} if self._has_logprobs else None
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}

    def _logprobs(self, piece: Piece) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            text, data = self.served.token_text(token), self.served.token_bytes(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        top = [entry(*item) for item in (piece.top_logprobs or {}).items()]
        return {**entry(piece.token_id, piece.logprob), "top_logprobs": top}


def _plain_message(message: Any) -> dict[str, Any]:
    fields = Fields("a message", message)
    role, content, name = fields.take("role"), fields.take("content"), fields.take("name")
    fields.only(tool_calls=([],), annotations=([],))
    fields.finish()
    if isinstance(content, list):
        parts = [Fields("a part of a message", part) for part in content]
        for part in parts:
            part.only(type=("text",))
        texts = [validation.text(RequestError, "a part's text", p.take("text")) for p in parts]
        content = "\n".join(texts)
    plain = {"role": "system" if role == "developer" else role, "content": content}
    return plain if name is None else {**plain, "name": name}
