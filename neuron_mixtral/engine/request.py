"""One request inside the engine: its sequence, and the state that turns its tokens into text."""

from dataclasses import replace

from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.completion import FinishReason, Piece
from neuron_mixtral.core.constraint import Constraint
from neuron_mixtral.engine.asking import Asker
from neuron_mixtral.errors import NeuronMixtralError
from neuron_mixtral.text.stream import Detokenizer, StopFilter
from neuron_mixtral.text.tools.calls import CallReader

Event = Piece | NeuronMixtralError  # a request ends with an error, or a piece with a finish reason


class Request:
    def __init__(
        self,
        sequence: Sequence,
        detokenizer: Detokenizer | None,
        constraint: Constraint | None = None,
        call_reader: CallReader | None = None,
    ) -> None:
        self.sequence, self.detokenizer = sequence, detokenizer
        self.prompt = sequence.tokens[:]
        self.constraint, self.call_reader = constraint, call_reader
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
        params, text, calls = self.sequence.params, "", None
        if self.detokenizer:
            is_shown = finish_reason in (None, "length")  # an ending is not part of the text
            text = self.detokenizer.add(token) if is_shown else ""
            if is_last := finish_reason is not None:
                text += self.detokenizer.flush()
            reader = self.call_reader
            if reader:
                text, calls = reader.add(token if is_shown else None, text, is_last)
            if params.stop:  # which never cuts a call
                is_calling = bool(reader and reader.is_calling)
                special = "" if is_calling else self.detokenizer.special_text(token)
                may_stop = self.sequence.num_generated >= params.min_new_tokens
                text = self.stops.add(text, is_last or is_calling, special, may_stop)
                if self.stops.matched not in (None, special):  # that one is among the endings
                    finish_reason = "stop"
        shown = logprob if params.logprobs or params.top_logprobs else None
        piece = Piece(text, token, shown, top_logprobs, finish_reason, tool_calls=calls or None)
        if params.prompt_logprobs and self.sequence.num_generated == 1:
            scores = self.asker.scores
            tops = [None, *(each.alternatives for each in scores)] if params.top_logprobs else None
            logprobs = [None, *(each.logprob for each in scores)]
            return replace(piece, prompt_logprobs=logprobs, prompt_top_logprobs=tops)
        return piece

    def close(self) -> None:
        """Called on the engine's thread once the request has ended, however it did."""
        del self.asker  # its counts are as long as the vocabulary
        self.constraint = None
