"""Parts a chat reply into the reasoning that opens it, in <think> tags, and its answer.

The line ends around the reasoning belong to neither, as in Qwen's template.
"""

import codecs
from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from neuron_mixtral.core.constraint import Constraint
from neuron_mixtral.text.grammars import mask_of
from neuron_mixtral.text.tokenizer import Tokenizer

OPEN, CLOSE = "<think>", "</think>"
_OPEN, _CLOSE = OPEN.encode(), CLOSE.encode()
_PROMPT_TAIL = 16  # tokens: enough to spell a tag and the white space after it
_GAP = 2  # line ends that may come between the reasoning and a grammar's first token

Stage = Literal["start", "reasoning", "gap", "answer"]


def first_stage(tokenizer: Tokenizer, prompt: Sequence[int]) -> Stage:
    """A template may open the tag itself, or close it too, to turn reasoning off."""
    tail = b"".join(map(tokenizer.token_bytes, prompt[-_PROMPT_TAIL:])).rstrip()
    return "reasoning" if tail.endswith(_OPEN) else "answer" if tail.endswith(_CLOSE) else "start"


class Reasoning:
    """Works on bytes, since a tag may be one token, a special one, or several."""

    def __init__(self, tokenizer: Tokenizer, stage: Stage, is_shaped: bool) -> None:
        """`is_shaped` says that a grammar has the answer from its first token."""
        self.stage, self.is_shaped, self._tokenizer = stage, is_shaped, tokenizer
        self._undecided: list[int] = []  # the first tokens, while they could spell the tag
        self._held = b""  # what may turn out to be the reasoning's end
        self._has_text, self._gap = False, 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> tuple[str, list[int]]:
        """The reasoning that can be shown now, and the tokens that are now known as answer."""
        data = self._tokenizer.token_bytes(token)
        if self.is_shaped and self.stage in ("start", "gap"):
            if token not in self.other_tokens():
                self.stage = "answer"
            elif self.stage == "start":
                self.stage = "reasoning"
                return "", []
            else:
                self._gap += len(data)
                return "", []
        if self.stage == "start":
            return self._at_start(token)
        if self.stage == "reasoning":
            return self._within(
                b"" if self._tokenizer.is_special(token) and data != _CLOSE else data
            )
        if self.stage == "gap" and data.startswith(b"\n"):
            return "", self._after(data)
        self.stage = "answer"
        return "", [token]

    def flush(self) -> tuple[str, list[int]]:
        """As `add`, for what was held back when the reply ended."""
        return self._utf8.decode(self._held.rstrip(b"\n"), final=True), self._undecided

    def other_tokens(self) -> list[int]:
        """What may come here in place of a grammar's first token."""
        texts = ["\n" * count for count in range(1, _GAP - self._gap + 1)]
        found = map(self._tokenizer.token_for, [OPEN] if self.stage == "start" else texts)
        return [token for token in found if token is not None]

    def _at_start(self, token: int) -> tuple[str, list[int]]:
        self._undecided.append(token)
        data = b"".join(map(self._tokenizer.token_bytes, self._undecided)).lstrip()
        if _OPEN.startswith(data) and data != _OPEN and len(self._undecided) < _PROMPT_TAIL:
            return "", []
        tokens, self._undecided = self._undecided, []
        self.stage = "reasoning" if data.startswith(_OPEN) else "answer"
        return self._within(data.removeprefix(_OPEN)) if self.stage == "reasoning" else ("", tokens)

    def _within(self, data: bytes) -> tuple[str, list[int]]:
        data = self._held + data
        data, closed, rest = (data if self._has_text else data.lstrip(b"\n")).partition(_CLOSE)
        begun = 0 if closed else max(n for n in range(len(_CLOSE)) if data.endswith(_CLOSE[:n]))
        shown = data[: len(data) - begun].rstrip(b"\n")
        self._held = b"" if closed else data[len(shown) :]
        self._has_text |= bool(shown)
        if closed:
            self.stage = "gap"
        # No mask has passed what the tag's last token has after it, so a grammar cannot take that.
        return self._utf8.decode(shown, bool(closed)), [] if self.is_shaped else self._after(rest)

    def _after(self, data: bytes) -> list[int]:
        """Tokens for the part of one token that is the answer's."""
        if data := data.lstrip(b"\n"):
            self.stage = "answer"
        return self._tokenizer.bytewise(data)


class AfterReasoning:
    """The `Constraint` for a reply whose grammar begins once its reasoning has ended."""

    def __init__(
        self, reasoning: Reasoning, answer: Constraint, endings: Collection[int], vocab_size: int
    ) -> None:
        self._reasoning, self._answer = reasoning, answer
        self._endings, self._vocab_size = frozenset(endings), vocab_size

    def allowed(self) -> np.ndarray | None:
        reasoning, size = self._reasoning, self._vocab_size
        if reasoning.stage == "reasoning":  # a reply that ends must fit its grammar
            return mask_of(self._endings, size, True) if reasoning.is_shaped else None
        mask = self._answer.allowed()
        if mask is None or reasoning.stage == "answer":
            return mask
        others = (token for token in reasoning.other_tokens() if token < size)
        return mask | mask_of(frozenset(others) - self._endings, size)

    def accept(self, token: int) -> None:
        for each in self._reasoning.add(token)[1]:
            self._answer.accept(each)
