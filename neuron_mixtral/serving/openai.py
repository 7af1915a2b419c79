"""OpenAI's completions and chat completions, with the extra sampling fields that vLLM takes."""

import secrets
import time
from abc import abstractmethod
from typing import Any, ClassVar

from neuron_mixtral.core import validation
from neuron_mixtral.core.completion import Piece
from neuron_mixtral.core.sampling_params import SamplingParams, for_choice
from neuron_mixtral.engine.request import Request
from neuron_mixtral.errors import RequestError
from neuron_mixtral.serving.body import MAX_ALTERNATIVES, Fields
from neuron_mixtral.serving.call import MAX_SEQUENCES, Call, Served, require_few
from neuron_mixtral.serving.offload import checkpoint

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", None: None}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# What clients and gateways leave on a message that they send back, and that no template reads.
_MESSAGE_LABELS = (
    "id",
    "status",
    "refusal",
    "annotations",
    "cache_control",
    "provider_specific_fields",
)


class _OpenAiCall(Call):
    invalid_status, stream_end = 400, b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    is_chat: ClassVar[bool]

    def read(self, body: dict[str, Any]) -> None:
        fields = Fields("the body", body)
        self.streams = fields.flag("stream")
        stream_options = Fields("stream_options", fields.take("stream_options"))
        self.streams_usage = stream_options.flag("include_usage")
        self.usage_in_each = stream_options.flag("continuous_usage_stats") and self.streams_usage
        stream_options.ignore("include_obfuscation")
        stream_options.finish()
        self.choices = fields.count("n", 1, 1, MAX_SEQUENCES)
        fields.only(best_of=(1, self.choices), response_format=({"type": "text"},))
        fields.ignore("model", "user", "metadata", "store", "service_tier")
        fields.ignore("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")
        fields.ignore("safety_identifier", "request_id")
        fields.only(priority=(0,), return_token_ids=(False,), return_tokens_as_token_ids=(False,))
        self.prompts, settings = self._read_own(fields)
        self.params = SamplingParams(**{"temperature": 1.0, **fields.sampling(), **settings})
        fields.finish()
        self.count = len(self.prompts) * self.choices
        require_few(self.count)
        self.head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self.served.name,
        }

    def _build(self) -> list[Request]:
        requests = []
        for prompt in self.prompts:
            ids = self.served.encode(prompt, self.is_chat)
            for index in range(self.choices):
                checkpoint()
                params = for_choice(self.params, index)
                requests.append(self.served.prompts.request(ids, params, self.is_chat))
        return requests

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
        usage = _usage([self.requests[index]], len(pieces)) if self.usage_in_each else {}
        return [{**self.head, "object": self.chunk_object, "choices": choices, **usage}]

    def closing_events(self) -> list[Any]:
        last = {**self.head, "object": self.chunk_object, "choices": [], **self._usage()}
        return [last] if self.streams_usage else []

    @staticmethod
    def error(status: int, message: str) -> Any:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    @property
    def _has_logprobs(self) -> bool:
        return self.params.logprobs

    def _choice(self, index: int, start: int) -> dict[str, Any]:
        pieces = self.pieces[index]
        reason = _FINISH_REASONS[pieces[-1].finish_reason if pieces else None]
        return {"index": index, **self._content(index, start), "finish_reason": reason}

    def _usage(self) -> dict[str, Any]:
        return _usage(self.requests[:: self.choices], sum(map(len, self.pieces)))


def _usage(requests: list[Request], new: int) -> dict[str, Any]:
    """`requests` has the first answer of each prompt."""
    prompt = sum(len(request.prompt) for request in requests)
    cached = sum(request.sequence.num_cached or 0 for request in requests)
    counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


class CompletionCall(_OpenAiCall):
    dialect, id_prefix, is_chat = "completions", "cmpl", False
    reply_object = chunk_object = "text_completion"

    def _read_own(self, fields: Fields) -> tuple[list[Any], dict[str, Any]]:
        if (prompt := fields.take("prompt")) is None:
            raise RequestError('the body needs a "prompt"')
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_batch else [prompt]
        require_few(len(prompts) * self.choices)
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

    @property
    def reply_size(self) -> int:
        return super().reply_size + self.choices * sum(map(len, self.echoes))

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
            "tokens": (self.served.token_text(piece.token_id) for piece in pieces),
            "token_logprobs": (piece.logprob for piece in pieces),
            "top_logprobs": map(self._alternatives, pieces),
            "text_offset": iter(offsets),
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
        messages = read_messages(fields, self.served)
        logprobs = fields.flag("logprobs")
        alternatives = fields.count("top_logprobs", 0, 0, MAX_ALTERNATIVES)
        if alternatives and not logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        fields.only(echo=(False,), modalities=(["text"],), safe_prompt=(False,))
        fields.only(reasoning_effort=("none",), verbosity=("medium",))
        fields.ignore("parallel_tool_calls", "prediction")  # a prediction only saves time
        limit = fields.count("max_completion_tokens", fields.count("max_tokens", None, 1), 1)
        settings = {"max_new_tokens": limit, "logprobs": logprobs, "top_logprobs": alternatives}
        return [messages], settings

    def _content(self, index: int, start: int) -> dict[str, Any]:
        pieces = self.pieces[index][start:]
        message = {} if start else {"role": "assistant"}
        message["content"] = "".join(piece.text for piece in pieces)
        logprobs = {"content": map(self._logprobs, pieces)} if self._has_logprobs else None
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}

    def _logprobs(self, piece: Piece) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            text, data = self.served.token_text(token), self.served.token_bytes(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        top = [entry(*item) for item in (piece.top_logprobs or {}).items()]
        return {**entry(piece.token_id, piece.logprob), "top_logprobs": top}


def read_messages(fields: Fields, served: Served) -> list[dict[str, Any]]:
    """Takes the fields that decide a chat's prompt."""
    messages, max_length = fields.take("messages"), served.prompts.max_length
    if not isinstance(messages, list):
        raise RequestError(f"messages must be a list, not {validation.brief(messages)}")
    if len(messages) > max_length:
        raise RequestError(
            f"the prompt has {len(messages)} messages, but max_length is {max_length} tokens"
        )
    fields.only(tools=([],), tool_choice=("none", "auto"), chat_template_kwargs=({},))
    fields.only(functions=([],), function_call=("none", "auto"))
    fields.only(add_generation_prompt=(True,), continue_final_message=(False,))
    fields.only(add_special_tokens=(False,))
    return [_plain_message(message) for message in messages]


def _plain_message(message: Any) -> dict[str, Any]:
    checkpoint()
    fields = Fields("a message", message)
    role, content = fields.take("role"), fields.take("content")
    for_template = {key: fields.take(key) for key in ("name", "reasoning_content", "reasoning")}
    fields.ignore(*_MESSAGE_LABELS)
    fields.only(tool_calls=([],), prefix=(False,))
    fields.finish()
    if isinstance(content, list):
        parts = [Fields("a part of a message", part) for part in content]
        for part in parts:
            part.only(type=("text",))
        texts = [validation.text(RequestError, "a part's text", p.take("text")) for p in parts]
        content = "\n".join(texts)
    plain = {"role": "system" if role == "developer" else role, "content": content}
    return plain | {key: value for key, value in for_template.items() if value is not None}
