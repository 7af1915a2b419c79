"""Static and continuous batching: the same steps, with different rules for joining them."""

from typing import Protocol


class Admission(Protocol):
    def room(self, running: int, seats: int) -> int:
        """How many waiting requests may join now."""
        ...

    # Whether decoding rows keep going while others are still reading their prompts.
    interleaves: bool
    # Whether a row's seat is free as soon as that row ends.
    refills: bool


class Continuous:
    """A request joins as soon as a seat is free."""

    interleaves = True
    refills = True

    def room(self, running: int, seats: int) -> int:
        return seats - running


class Static:
    """A batch reads all its prompts, then decodes, padded with idle rows, until its last ends."""

    interleaves = False
    refills = False

    def room(self, running: int, seats: int) -> int:
        return 0 if running else seats


ADMISSIONS: dict[str, Admission] = {"continuous": Continuous(), "static": Static()}
