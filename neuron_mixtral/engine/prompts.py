"""Turns what a caller passes into requests, refusing bad input before any work starts."""

from dataclasses import dataclass, replace
from typing import Any

from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core import validation
from neuron_mixtral.core.completion import FinishReason
from neuron_mixtral.core.config import ModelConfig
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.engine.request import Request
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text.stream import Detokenizer
from neuron_mixtral.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompts:
    config: ModelConfig
    tokenizer: Tokenizer | None
    max_length: int

    @property
    def eos_ids(self) -> list[int]:
        """Config, generation config and tokenizer can disagree, so any of theirs ends a text."""
        ids = [*self.config.eos_token_ids, self.tokenizer.eos_id if self.tokenizer else None]
        return [
            id_ for id_ in dict.fromkeys(ids) if id_ is not None and id_ < self.config.vocab_size
        ]

    def encode(self, prompt: Any, keep_last: int | None = None) -> list[int]:
        """A text or a list of ids, as checked ids. `keep_last` cuts a text to so many tokens."""
        if isinstance(prompt, str):
            text = validation.text(RequestError, "the prompt", prompt)
            prompt = (
                self._tokenizer("a text prompt").encode(text, self.max_length, keep_last)
                if text
                else []
            )
        elif hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, list | tuple):
            raise RequestError(
                f"a prompt must be a string or a list of token ids, not {validation.brief(prompt)}"
            )
        if not prompt:
            raise RequestError("the prompt is empty")
        if len(prompt) >= self.max_length:
            raise RequestError(
                f"the prompt has {len(prompt)} tokens, but max_length is {self.max_length}, "
                "which must leave room for a new token"
            )
        return self._ids("the prompt", prompt)

    def encode_chat(self, messages: Any) -> list[int]:
        return self.encode(self._tokenizer("chat").encode_chat(messages, self.max_length))

    def request(self, ids: list[int], params: SamplingParams, is_chat: bool = False) -> Request:
        """A request for ids that `encode` has checked."""
        self._ids("stop_token_ids", params.stop_token_ids)
        self._ids("logit_bias", params.logit_bias or ())
        # A special token adds no text, so a stop string that spells one has to match its id.
        spelled = (self._tokenizer("a stop string").special_id(stop) for stop in params.stop)
        if more := [id_ for id_ in spelled if id_ is not None and id_ < self.config.vocab_size]:
            params = replace(params, stop_token_ids=[*params.stop_token_ids, *more])
        if len(ids) + params.min_new_tokens > self.max_length:
            raise RequestError(
                f"the prompt's {len(ids)} tokens and min_new_tokens {params.min_new_tokens} "
                f"exceed max_length {self.max_length}"
            )
        endings: dict[int, FinishReason] = dict.fromkeys(params.stop_token_ids, "stop")
        if not params.ignore_eos:
            endings.update(dict.fromkeys(self.eos_ids, "eos"))
        sequence = Sequence(ids, params, endings, self.max_length)
        if params.min_new_tokens and len(sequence.endings) >= self.config.vocab_size:
            raise RequestError("min_new_tokens cannot be met: every token is a stop token")
        detokenizer = Detokenizer(self.tokenizer, ids, is_chat) if self.tokenizer else None
        return Request(sequence, detokenizer)

    def _tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer, and this checkpoint has none")
        return self.tokenizer

    def _ids(self, where: str, ids: Any) -> list[int]:
        size = self.config.vocab_size
        checked = []
        for id_ in ids:
            if type(id_) is not int:
                id_ = validation.integer(RequestError, f"a token id in {where}", id_, -(2**63))
            if not 0 <= id_ < size:
                raise RequestError(
                    f"token id {validation.brief(id_)} in {where} is outside the vocabulary "
                    f"of {size} tokens"
                )
            checked.append(id_)
        return checked
