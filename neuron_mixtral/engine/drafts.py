"""Where guesses at a request's next tokens come from."""

from typing import NamedTuple, Protocol


class Draft(NamedTuple):
    tokens: list[int]
    # Drafts with equal evidence are taken to be right equally often. Each right token adds one.
    evidence: int = 0


class Drafter(Protocol):
    """One for each request."""

    def propose(self, text: list[int], most: int) -> Draft:
        """`text` is the prompt and the answer so far, and only ever grows."""
        ...


class Lookup:
    """Finds where the text's ending last occurred, and guesses that the same will follow."""

    _LENGTHS = 1, 2, 3, 4, 6, 8, 12  # of the endings to look for

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that the search runs in C

    def propose(self, text: list[int], most: int) -> Draft:
        spelled = self._text = self._text + "".join(map(chr, text[len(self._text) :]))
        found, end = Draft([]), len(spelled) - 1
        for length in self._LENGTHS:
            # A longer ending can occur only where a shorter one does, or before.
            if length >= len(spelled) or (start := spelled.rfind(spelled[-length:], 0, end)) < 0:
                break
            end = start + length
            period = len(text) - end  # past the text's end, a loop is taken to go on
            found = Draft([text[end + index % period] for index in range(most)], length)
        return found
