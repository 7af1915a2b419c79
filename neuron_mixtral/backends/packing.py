"""From a step's rows to a graph's inputs. All division is done here, none of it in a graph."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from neuron_mixtral.backends.program import field_sizes, unpack
from neuron_mixtral.core.settings import Settings
from neuron_mixtral.core.step import Bucket, Draw, Lane, Row, Step
from neuron_mixtral.model.ops import reads_in_place


class Addresses:
    """Where some rows' tokens and pages are, with the rows end to end."""

    def __init__(self, rows: Sequence[Row], page_size: int) -> None:
        def column(values: Any) -> np.ndarray:
            return np.fromiter(values, np.int64)

        self.starts = column(row.start for row in rows)
        self.first_pages = column(row.first_page for row in rows)
        self.tokens = column(chain.from_iterable(row.tokens for row in rows))
        self.pages = column(chain.from_iterable(row.pages for row in rows))
        # Each row's first entry in `tokens` and in `pages`, then their lengths.
        self.token_bounds = np.cumsum([0, *(len(row.tokens) for row in rows)])
        self.page_bounds = np.cumsum([0, *(len(row.pages) for row in rows)])

        self.owners, self.positions = _numbered(self.token_bounds, self.starts)
        self.adapters = column(row.adapter.place if row.adapter else -1 for row in rows)[
            self.owners
        ]
        # Added to a page's number in its sequence, this gives its entry in `pages`.
        self.page_shifts = self.page_bounds[:-1] - self.first_pages
        number, within = np.divmod(self.positions, page_size)
        self.cells = self.pages[self.page_shifts[self.owners] + number] * page_size + within


def _numbered(bounds: np.ndarray, firsts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of rows that lie end to end: its row, and its count from that row's first."""
    owners = np.repeat(np.arange(len(firsts)), np.diff(bounds))
    return owners, np.arange(bounds[-1]) + (firsts - bounds[:-1])[owners]


def exact_bucket(step: Step, page_size: int) -> Bucket:
    """The bucket that holds a step with no padding but a page or so."""

    def lane(rows: list[Row], width: int) -> Lane:
        cells = page_size * sum(len(row.pages) for row in rows)
        return Lane(len(rows), width, cells) if rows else Lane()

    prompt_tokens = sum(len(row.tokens) for row in step.prompts)
    return Bucket(lane(step.decoding, 1), lane(step.prompts, prompt_tokens))


def places(step: Step, bucket: Bucket, settings: Settings) -> list[int]:
    """Where each of a step's rows is in the graph's results."""
    first = bucket.decode.batch
    prompts = range(first, first + len(step.prompts))
    if reads_in_place(settings, first):
        return [*(row.pages[0] for row in step.decoding), *prompts]
    return [*range(len(step.decoding)), *prompts]


def token_places(step: Step, bucket: Bucket, places: list[int]) -> list[int]:
    """Where each row's first token is, among the graph's."""
    lengths = (len(row.tokens) for row in step.prompts)
    return [*places[: len(step.decoding)], *accumulate(lengths, initial=bucket.decode.batch)][:-1]


def pack_step(step: Step, bucket: Bucket, settings: Settings) -> np.ndarray:
    size = settings.page_size
    packed = np.zeros(sum(field_sizes(bucket, settings)), np.int32)
    inputs: Any = unpack(packed, bucket, settings)
    inputs.cells[:], inputs.owners[:], inputs.adapters[:] = settings.pages * size, -1, -1

    def fill(found: Addresses, at: Any, pages: Any, is_decoding: bool) -> None:
        """`at` is where the tokens go. A decoding row's place is its token's."""
        inputs.tokens[at], inputs.positions[at] = found.tokens, found.positions
        inputs.cells[at] = found.cells
        if settings.max_adapters:
            inputs.adapters[at] = found.adapters
        owners, numbers = _numbered(found.page_bounds, found.first_pages)
        counts = np.minimum(found.starts[owners] - numbers * size, size)
        listed = counts > (-1 if is_decoding else 0)  # a prompt's other pages are only written
        ids = found.pages[listed]
        entries = ids if reads_in_place(settings, len(pages.ids)) else slice(len(ids))
        pages.ids[entries], pages.owners[entries] = ids, owners[listed]
        pages.first[entries], pages.filled[entries] = numbers[listed] * size, counts[listed]

    if step.decoding:
        at = np.array(places(step, bucket, settings)[: len(step.decoding)])
        fill(Addresses(step.decoding, size), at, inputs.decode_pages, True)
    if step.prompts:
        found, first = Addresses(step.prompts, size), bucket.decode.batch
        fill(found, slice(first, first + len(found.tokens)), inputs.prompt_pages, False)
        inputs.owners[: len(found.owners)] = found.owners
        inputs.last[: len(step.prompts)] = found.token_bounds[1:] - 1
    return packed


def pack_draws(rows: list[Row], places: list[int], count: int) -> np.ndarray:
    table = [Draw()] * count
    for place, row in zip(places, rows, strict=True):
        table[place] = row.draw
    return np.fromiter(chain.from_iterable(table), np.float32).reshape(count, -1)
