"""The boundary between batching and the backends: one step's work, and its results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np


# In place of a row's one token: whatever the step in flight draws for that slot.
PENDING = -1


class Bucket(NamedTuple):
    """The static shape of one graph."""

    batch: int  # rows
    width: int  # new tokens a row
    context: int  # cache cells read a row

    def __str__(self) -> str:
        return f"b{self.batch}-w{self.width}-c{self.context}"


class Draw(NamedTuple):
    """How to pick one token from one row of logits. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # in [0, 1)


class Row(NamedTuple):
    """Extend the sequence in `slot`, which has `start` tokens cached, by `tokens`."""

    slot: int
    start: int
    tokens: list[int]
    draw: Draw = Draw()
    wants_logits: bool = False


@dataclass(frozen=True)
class Step:
    rows: list[Row]
    bucket: Bucket | None  # None where the backend runs exact shapes


class Sampled(NamedTuple):
    token: int
    logprob: float


class Runner(Protocol):
    """A loaded model and its cache. Steps run one at a time, in order."""

    # The graphs on offer, or None if any mix of rows can share a step.
    buckets: list[Bucket] | None
    # Whether `launch` returns while the step is still running. If so, it may be called again
    # before that step has been collected, unless the step wants logits, and accepts `PENDING`.
    overlaps: bool

    def launch(self, step: Step) -> "Callable[[], list[Sampled | np.ndarray]]":
        """Start a step, and return a function that waits for one result a row.

        A result is the float32 logits after the row's last token, or the token drawn from them.
        A row that wants logits always gets logits.
        """
        ...

    def close(self) -> None: ...
