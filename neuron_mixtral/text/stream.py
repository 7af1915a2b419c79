"""New tokens to text, a token at a time, with work that does not grow with the text.

This works on bytes. A decoder that works on text cannot tell an unfinished character from a
real U+FFFD, nor flush one at the end.
"""

import codecs
from collections.abc import Sequence

from neuron_mixtral.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], starts_text: bool) -> None:
        """`starts_text` is for a chat reply, which is not a continuation of its prompt."""
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        starts_text = starts_text or all(map(tokenizer.is_special, prompt))
        self._strip_space = starts_text and tokenizer.strips_first_space
        for token in prompt[-3:]:  # the prompt may end inside a character
            self._utf8.decode(tokenizer.token_bytes(token))

    def add(self, token: int) -> str:
        if self._tokenizer.is_special(token):
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopFilter:
    """Passes text through up to the first stop string, holding back only what could begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, final: bool) -> str:
        text = self._held + text
        # The stop that ends first wins, so the answer does not depend on token boundaries.
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            _, start, self.matched = min(found)
            return text[:start]
        cut = (
            len(text)
            if final
            else min((_possible_start(text, s) for s in self._stops), default=len(text))
        )
        self._held = text[cut:]
        return text[:cut]


def _possible_start(text: str, stop: str) -> int:
    """The first index from which `text` could grow into `stop`, or its length."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
