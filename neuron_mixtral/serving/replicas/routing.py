"""Which replica gets a request: the least loaded, or one nearly as free that has its prefix."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol, TypeVar

from neuron_mixtral.core.sampling_params import SamplingParams

# A prefix is worth this many more requests than the least loaded has, or this share of the batch.
_SLACK, _SLACK_SHARE = 2, 1 / 8


def page_names(prompt: Sequence[int], params: SamplingParams, page_size: int) -> list[int]:
    """Equal where an engine would share the page. A collision only misroutes a request."""
    name, names = hash((params.cache_salt, params.adapter, params.cache_salt is None)), []
    for end in range(page_size, len(prompt) + 1, page_size):
        names.append(name := hash((name, *prompt[end - page_size : end])))
    return names


class Prefixes:
    """The pages that a replica probably holds: the latest that it was sent, as many as fit."""

    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._names: OrderedDict[int, None] = OrderedDict()

    def held(self, names: list[int]) -> int:
        return len(list(takewhile(self._names.__contains__, names)))

    def add(self, names: list[int]) -> None:
        for name in reversed(names):  # so that a prompt is forgotten from its end
            self._names[name] = None
            self._names.move_to_end(name)
        while len(self._names) > self._pages:
            self._names.popitem(last=False)


class Candidate(Protocol):
    prefixes: Prefixes
    last_chosen: int  # so that equals take turns

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


def choose(candidates: Sequence[C], names: list[int], slots: int) -> C:
    least = min(each.load for each in candidates)
    most = least + max(_SLACK, slots * _SLACK_SHARE)
    if least < slots:  # never wait for a prefix while another replica has room
        most = min(most, slots - 1)
    near = (each for each in candidates if each.load <= most)
    chosen = min(near, key=lambda each: (-each.prefixes.held(names), each.load, each.last_chosen))
    chosen.last_chosen = 1 + max(each.last_chosen for each in candidates)
    chosen.prefixes.add(names)
    return chosen
