"""Finds the calls in an answer as it is written."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuron_mixtral.text.grammars import Follower
from neuron_mixtral.text.tokenizer import Tokenizer
from neuron_mixtral.text.tools.syntax import CallSyntax, call_id

# The grammar fixes this much of a call.
_HEAD = re.compile(r'\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*')


class Opening:
    """Watches an answer's tokens for the marker that begins its calls."""

    def __init__(self, syntax: CallSyntax, tokenizer: Tokenizer, anywhere: bool) -> None:
        """Unless `anywhere`, a grammar shapes the whole answer, and a marker can only begin it."""
        self._tokenizer, self._anywhere = tokenizer, anywhere
        ids = {marker: tokenizer.special_id(marker) for marker in syntax.markers}
        self._ids = {id_ for id_ in ids.values() if id_ is not None}
        self._texts = [marker for marker, id_ in ids.items() if id_ is None]
        # In free text, a token that runs past the marker must fit what follows one.
        ends = (re.escape(syntax.opening[:length]) for length in range(len(syntax.opening) + 1))
        texts = "|".join(map(re.escape, self._texts)) or "(?!)"
        rest = rf"[ \n]?(?:{'|'.join(ends)})" if anywhere else ".*"
        self._pattern = re.compile(rf"(?:{texts})({rest})\Z", re.DOTALL)
        self._is_past_start = False
        self.undecided = ""  # the end of the text that is a marker, or may become one
        self.rest: str | None = None  # once a marker has come: what its last token had after it

    def add(self, token: int) -> None:
        if self._is_past_start and not self._anywhere:
            return
        if token in self._ids:
            self.undecided, self.rest = "", ""
        elif not self._tokenizer.is_special(token):
            # Markers are ASCII, so it does no harm to take each byte for a character.
            text = self.undecided + self._tokenizer.token_bytes(token).decode("latin-1")
            if found := (self._pattern.search if self._anywhere else self._pattern.match)(text):
                self.undecided, self.rest = found[0], found[1]
                return
            ends = (text[start:] for start in range(len(text) if self._anywhere else 1))
            begun = (end for end in ends if any(marker.startswith(end) for marker in self._texts))
            self.undecided = next(begun, "")
            self._is_past_start = not self.undecided


class OnceOpened:
    """The `Constraint` for an answer that is free until it begins a call."""

    def __init__(self, opening: Opening, calls: Follower) -> None:
        self._opening, self._calls = opening, calls

    def allowed(self) -> np.ndarray | None:
        return None if self._opening.rest is None else self._calls.allowed()

    def accept(self, token: int) -> None:
        if self._opening.rest is not None:
            self._calls.accept(token)
            return
        self._opening.add(token)
        if self._opening.rest:
            self._calls.accept_text(self._opening.rest)


class CallReader:
    """Parts an answer into its text and its calls. A call comes out only once it is whole."""

    def __init__(self, opening: Opening, prompt: Sequence[int]) -> None:
        self._opening = opening
        self._held, self._has_text = "", False
        self._call: list[str] = []  # the characters of the one being written
        self._arguments_end = 0
        self._depth, self._in_string, self._is_escaped = 0, False, False
        # Ids depend on the prompt and the calls alone, so that a seed repeats them too.
        self._history = hashlib.sha256(np.asarray(prompt, np.int32).tobytes())

    @property
    def is_calling(self) -> bool:
        return self._opening.rest is not None

    def add(self, token: int | None, text: str, final: bool) -> tuple[str, list[dict[str, Any]]]:
        """The text that can be shown now, and the calls that have ended. An ending is None."""
        if self.is_calling:
            return "", self._scan(text)
        if token is not None:
            self._opening.add(token)
        text = self._held + text
        cut = len(text) - (0 if final and not self.is_calling else len(self._opening.undecided))
        if not (self._has_text or text[:cut].strip()) and (self.is_calling or not final):
            cut = 0  # white space before a call is not worth a message
        self._held, self._has_text = text[cut:], self._has_text or cut > 0
        return text[:cut], self._scan(self._opening.rest or "")

    def _scan(self, text: str) -> list[dict[str, Any]]:
        """Every call is an object, and what lies between two has no brace."""
        calls = []
        for character in text:
            if not self._depth and character != "{":
                continue
            self._call.append(character)
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 1 and character == "}":
                    self._arguments_end = len(self._call)
                elif not self._depth:
                    calls.append(self._finished())
        return calls

    def _finished(self) -> dict[str, Any]:
        text, self._call = "".join(self._call), []
        head = _HEAD.match(text)
        assert head
        self._history.update(text.encode())
        function = {"name": head[1], "arguments": text[head.end() : self._arguments_end]}
        return {"id": call_id(self._history.digest()), "type": "function", "function": function}
