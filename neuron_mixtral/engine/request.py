"""One request inside the engine: its sequence, and the state that turns its tokens into text."""

from dataclasses import replace

from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.completion import FinishReason, Piece
from neuron_mixtral.core.constraint import Constraint
from neuron_mixtral.engine.asking import Asker
from neuron_mixtral.errors import NeuronMixtralError
from neuron_mixtral.text.stream import Detokenizer, StopFilter

Event = Piece | NeuronMixtralError  # a request ends with an error, or a piece with a finish reason


class Request:
    def __init__(
        self,
        sequence: Sequence,
        detokenizer: Detokenizer | None,
        constraint: Constraint | None = None,
    ) -> None:
        self.sequence, self.detokenizer = sequence, detokenizer
        self.prompt = sequence.tokens[:]
        self.constraint = constraint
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
        params, text = self.sequence.params, ""
        if self.detokenizer:
            if finish_reason in (None, "length"):  # a token that ends the text is not part of it
                text = self.detokenizer.add(token)
            if finish_reason:
                text += self.detokenizer.flush()
            if params.stop:
                special = self.detokenizer.special_text(token)
                may_stop = self.sequence.num_generated >= params.min_new_tokens
                text = self.stops.add(text, finish_reason is not None, special, may_stop)
                if self.stops.matched not in (None, special):  # that one is among the endings
                    finish_reason = "stop"
        is_wanted = params.logprobs or params.top_logprobs
        piece = Piece(text, token, logprob if is_wanted else None, top_logprobs, finish_reason)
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
