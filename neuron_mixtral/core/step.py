"""The boundary between batching and the backends: one step's work, and its results."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from neuron_mixtral.core.adapter import Placed

if TYPE_CHECKING:
    import numpy as np

    from neuron_mixtral.core.history import History


# In place of a decoding row's token: whatever the step in flight draws for the row with that id.
PENDING = -1


class Lane(NamedTuple):
    """The static shape of one kind of work in a graph. The default is an empty lane."""

    batch: int = 0  # rows
    width: int = 0  # new tokens: of each row in a decode lane, of all together in a prompt lane
    context: int = 0  # cache cells read by all rows together, in whole pages

    def holds(self, rows: int, cells: int) -> bool:
        return self.batch >= rows and self.context >= cells

    def __str__(self) -> str:
        return f"b{self.batch}-w{self.width}-c{self.context}"


class Bucket(NamedTuple):
    """The static shape of one graph."""

    decode: Lane = Lane()
    prompt: Lane = Lane()

    @property
    def tokens(self) -> int:
        return self.decode.batch * self.decode.width + self.prompt.width

    @property
    def rows(self) -> int:
        return self.decode.batch + self.prompt.batch

    @property
    def main_lane(self) -> Lane:
        """The lane that a graph is listed under."""
        return self.prompt if self.prompt.batch else self.decode

    def record(self) -> dict[str, Any]:
        """As manifests and `--json` give it."""
        lanes = {name: lane._asdict() for name, lane in self._asdict().items()}
        return self.main_lane._asdict() | lanes

    def __str__(self) -> str:
        return "_".join(str(lane) for lane in (self.prompt, self.decode) if lane.batch)


class Draw(NamedTuple):
    """How to pick one token from one row of logits. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # in [0, 1)


class Row(NamedTuple):
    """Extend the sequence `id`, which has `start` tokens cached, by `tokens`."""

    id: int
    start: int
    tokens: list[int]
    pages: tuple[int, ...] = ()  # every page that it reads or writes, in order
    first_page: int = 0  # how many of the sequence's pages come before those, behind its window
    draw: Draw = Draw()
    wants_logits: bool = False
    adapter: Placed | None = None


class Step(NamedTuple):
    decoding: list[Row]  # one token each
    prompts: list[Row]
    bucket: Bucket | None  # None where the backend runs exact shapes

    @property
    def rows(self) -> list[Row]:
        return self.decoding + self.prompts


class Sampled(NamedTuple):
    token: int
    logprob: float  # the model's own, before any penalty, mask, filter or temperature
    alternatives: dict[int, float] | None = None  # likeliest first


class Query(NamedTuple):
    """Asks what follows one token of a step, with more than the step's own sampler offers."""

    row: int  # among the step's rows
    offset: int  # among that row's tokens
    alternatives: int = 0
    given: int | None = None  # a token to score, in place of drawing one
    draw: Draw = Draw()
    typical_p: float = 1.0
    history: "History | None" = None
    allowed: "np.ndarray | None" = None  # as `Constraint.allowed`


class Runner(Protocol):
    """A loaded model and its pages. Steps run one at a time, in order."""

    # Whether `launch` returns while the step is still running. If so, it may be called again
    # before that step has been collected, unless the step wants logits, and accepts `PENDING`.
    overlaps: bool
    # Whether a step draws a token for each row. If not, only `pick` does.
    draws: bool

    def launch(self, step: Step) -> "Callable[[], list[Sampled | np.ndarray]]":
        """Start a step, and return a function that waits for one result for each of `step.rows`.

        A row that wants logits gets those after its last token, in float32. Otherwise its
        log-probability is not finite if any of its tokens gave a value that was not.
        """
        ...

    def pick(self, queries: list[Query]) -> Callable[[], list[Sampled]]:
        """Ask about the latest step. What a query draws takes the place of its row's own token."""
        ...

    def close(self) -> None: ...
