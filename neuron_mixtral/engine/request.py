"""One request inside the engine: its sequence, and the state that turns its tokens into text."""

from dataclasses import replace
from typing import Any

from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.completion import FinishReason, Piece
from neuron_mixtral.core.constraint import Constraint
from neuron_mixtral.engine.asking import Asker
from neuron_mixtral.errors import NeuronMixtralError
from neuron_mixtral.text.reasoning import CLOSE, Reasoning
from neuron_mixtral.text.stream import Detokenizer, StopFilter
from neuron_mixtral.text.tools.calls import CallReader

Event = Piece | NeuronMixtralError  # a request ends with an error, or a piece with a finish reason


def ends_request(event: Event) -> bool:
    return not isinstance(event, Piece) or event.finish_reason is not None


class Request:
    started_at: float | None = None  # when its first step was scheduled, by `time.monotonic`

    def __init__(
        self,
        sequence: Sequence,
        detokenizer: Detokenizer | None,
        constraint: Constraint | None = None,
        call_reader: CallReader | None = None,
        reasoning: Reasoning | None = None,
    ) -> None:
        self.sequence, self.detokenizer = sequence, detokenizer
        self.prompt = sequence.tokens[:]
        self.constraint, self.call_reader = constraint, call_reader
        self.reasoning = reasoning
        self.stops = StopFilter(sequence.params.stop)

    def open(self, vocab_size: int) -> None:
        """Called on the engine's thread, as it takes the request."""
        self.asker = Asker(self.sequence, self.constraint, vocab_size)

    def piece(
        self,
        token: int,
        logprob: float,
        top_logprobs: dict[int, float] | None,
        finish_reason: FinishReason | None,
    ) -> Piece:
        """What the caller sees of the newest token. A stop string can make it the last."""
        params, thought, tokens = self.sequence.params, "", [token]
        if self.reasoning:
            thought, tokens = _parted(self.reasoning, token, finish_reason)
        text = ""
        calls: list[dict[str, Any]] = []
        for number, each in enumerate(tokens, 1):
            reason = finish_reason if number == len(tokens) else None
            more, ended, is_stopped = self._answer(each, reason)
            text, calls = text + more, calls + ended
            if is_stopped:
                finish_reason = "stop"
                break
        if self.reasoning and self.reasoning.stage == "gap" and CLOSE in params.stop:
            may_stop = self.sequence.num_generated >= params.min_new_tokens
            finish_reason = "stop" if may_stop else finish_reason  # others stop only the answer
        shown = logprob if params.logprobs or params.top_logprobs else None
        parts: dict[str, Any] = {"tool_calls": calls or None, "reasoning_content": thought or None}
        piece = Piece(text, token, shown, top_logprobs, finish_reason, **parts)
        if params.prompt_logprobs and self.sequence.num_generated == 1:
            scores = self.asker.scores
            tops = [None, *(each.alternatives for each in scores)] if params.top_logprobs else None
            logprobs = [None, *(each.logprob for each in scores)]
            return replace(piece, prompt_logprobs=logprobs, prompt_top_logprobs=tops)
        return piece

    def _answer(
        self, token: int, finish_reason: FinishReason | None
    ) -> tuple[str, list[dict[str, Any]], bool]:
        """The text and the calls that a token of the answer adds, and whether a stop has come."""
        if not self.detokenizer:
            return "", [], False
        params, reader = self.sequence.params, self.call_reader
        is_shown = finish_reason in (None, "length")  # an ending is not part of the text
        text = self.detokenizer.add(token) if is_shown else ""
        if is_last := finish_reason is not None:
            text += self.detokenizer.flush()
        text, calls = (
            reader.add(token if is_shown else None, text, is_last) if reader else (text, [])
        )
        if not params.stop:
            return text, calls, False
        is_calling = bool(reader and reader.is_calling)  # a stop never cuts a call
        special = "" if is_calling else self.detokenizer.special_text(token)
        may_stop = self.sequence.num_generated >= params.min_new_tokens
        text = self.stops.add(text, is_last or is_calling, special, may_stop)
        return text, calls, self.stops.matched not in (None, special)  # that is among the endings

    def close(self) -> None:
        """Called on the engine's thread once the request has ended, however it did."""
        del self.asker  # its counts are as long as the vocabulary
        self.constraint = None


def _parted(
    reasoning: Reasoning, token: int, finish_reason: FinishReason | None
) -> tuple[str, list[int]]:
    """The newest reasoning, and the answer's newest tokens. An ending is the last of those."""
    is_ending = finish_reason not in (None, "length")
    thought, tokens = ("", [token]) if is_ending else reasoning.add(token)
    held, undecided = reasoning.flush() if finish_reason else ("", [])
    return thought + held, undecided + tokens
