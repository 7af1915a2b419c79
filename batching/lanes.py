"""Which graph runs a step, and how its prompt lane is shared out."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from neuron_mixtral.core.settings import Settings
from neuron_mixtral.core.step import Bucket, Lane


class Prompt(NamedTuple):
    """What one sequence asks of the prompt lane."""

    place: int  # in order of arrival
    tokens: int  # still to compute
    cells: int  # in the cached pages that those attend to


class Choice(NamedTuple):
    bucket: Bucket
    decodes: bool
    chunks: dict[int, int]  # tokens, by `Prompt.place`


def share(lane: Lane, prompts: list[Prompt], most: int) -> dict[int, int]:
    """Fill a lane in order, or not at all if it cannot read the first prompt's pages.

    The first is sure of half the tokens, and gets more only where the others leave them.
    """
    first = prompts[0]
    chunks: dict[int, int] = {}
    budget, cells = min(lane.width, most), lane.context
    sure = -(-budget // 2)
    if not lane.batch or first.cells > cells:
        return {}
    for prompt in prompts:
        if not budget or len(chunks) == lane.batch:
            break
        if prompt.cells <= cells:
            chunks[prompt.place] = min(prompt.tokens, sure if prompt is first else budget)
            budget, cells = budget - chunks[prompt.place], cells - prompt.cells
    chunks[first.place] = min(first.tokens, chunks[first.place] + budget)
    return chunks


class Graphs:
    """The buckets on offer, with the modelled time of each.

    A backend that runs exact shapes has none, and gets one that holds whatever the settings allow.
    """

    def __init__(self, prices: Mapping[Bucket, float] | None, settings: Settings) -> None:
        if prices is None:
            rows, chunk = settings.max_running, settings.chunk_size
            prices = {Bucket(Lane(rows, 1, sys.maxsize), Lane(rows, chunk, sys.maxsize)): 1.0}
        self._prices = dict(sorted(prices.items(), key=lambda item: item[1]))
        self._decoding = [
            (each.decode.batch, each.decode.context, Choice(each, True, {}))
            for each in self._prices
        ]
        self.most_cells = max(bucket.decode.context for bucket in prices)
        self.most_prompts = max(bucket.prompt.batch for bucket in prices)
        # A lane that is there for drafts may be wider than a chunk.
        self.widest = min(settings.chunk_size, max(bucket.prompt.width for bucket in prices))

    def for_decoding(self, rows: int, cells: int) -> Choice:
        for batch, context, choice in self._decoding:
            if batch >= rows and context >= cells:
                return choice
        raise AssertionError("some graph takes as many rows and pages as may run")

    def for_prompts(self, rows: int, cells: int, prompts: list[Prompt]) -> Choice:
        """The graph that does most tokens for its time, among those that can take the decoding
        rows along, if any can."""
        best, best_worth = None, (False, 0.0)
        for bucket, price in self._prices.items():
            decodes = bucket.decode.holds(rows, cells)
            if (decodes or not best_worth[0]) and (
                chunks := share(bucket.prompt, prompts, self.widest)
            ):
                worth = decodes, (rows * decodes + sum(chunks.values())) / price
                if worth > best_worth:
                    best, best_worth = Choice(bucket, decodes, chunks), worth
        assert best, "some graph reads as many pages as a sequence can hold"
        return best
