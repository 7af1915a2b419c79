"""What the server and a replica say to each other, pickled, over a socket that only they hold."""

from typing import TYPE_CHECKING, Any, NamedTuple

from neuron_mixtral.core.options import Options
from neuron_mixtral.errors import NeuronMixtralError

if TYPE_CHECKING:
    from neuron_mixtral.engine.request import Event


class Load(NamedTuple):
    """The first message to a replica."""

    source: str
    options: Options
    step_timeout: float


class Order(NamedTuple):
    """Enough to make a request again: an adapter goes by its name, and a grammar by its source."""

    arguments: tuple[Any, ...]  # of `Prompts.request`
    keywords: dict[str, Any]
    seed: int  # the one that the server drew, and may report
    is_slow: bool  # to make, as it may compile a grammar or read an adapter


class Submit(NamedTuple):
    orders: dict[int, Order]  # by the number that later messages use


class Cancel(NamedTuple):
    numbers: list[int]


class Stop(NamedTuple):
    pass


class Ready(NamedTuple):
    """The first message from a replica that has loaded and is warm."""

    limits: dict[str, Any]  # the fields of its `Prompts`, less the tokenizer and the adapters
    slots: int
    page_size: int
    stats: dict[str, int]


class Started(NamedTuple):
    """Sent before these requests' first step, so that one which kills an engine is never moved."""

    cached_tokens: dict[int, int]


class Report(NamedTuple):
    """Sent after each step, and several times a second besides."""

    events: list[tuple[int, "Event"]]
    stats: dict[str, int]
    step_seconds: float | None = None  # of the step that has just ended
    busy_seconds: float = 0.0  # of the step that is running


class Ended(NamedTuple):
    """The last message from a replica."""

    failure: NeuronMixtralError


ToReplica = Load | Submit | Cancel | Stop
FromReplica = Ready | Started | Report | Ended
