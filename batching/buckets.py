"""Which graphs to compile. The list is short, as each takes minutes."""

import math
from typing import NamedTuple

from neuron_mixtral.core.hardware import OPERATIONS_PER_BYTE
from neuron_mixtral.core.settings import Settings, ceil_div
from neuron_mixtral.core.step import Bucket, Lane

# Below about this many tokens a step is bound by reading the weights, so a narrower graph
# would be no faster.
NARROW_WIDTH = 128
# A prompt lane scores every token against every cell that it reads. This bounds their product in
# the graph for the longest prompts, and so the memory that their scores take.
_MOST_SCORES = 512 * 32768
_FREE_TOKENS = OPERATIONS_PER_BYTE  # in a step that reads every weight; more would slow it
_SHARING = 2  # the largest decode lane has room for every page to have so many owners


class Typical(NamedTuple):
    """What a decoding row attends to, on average."""

    tokens: int
    own_tokens: int  # those that no other row shares


def bucket_list(
    settings: Settings, window: int | None, typical: Typical | None = None
) -> list[Bucket]:
    buckets = _step_buckets(settings, window, typical)
    for rows, _, cells in [bucket.decode for bucket in buckets if not bucket.prompt.batch]:
        # Rows with drafts go through a prompt lane, since that already masks by position.
        width = min(rows * (1 + settings.speculate), _FREE_TOKENS, _MOST_SCORES // cells)
        if width > rows:
            buckets.add(Bucket(prompt=Lane(rows, width, cells)))
    return sorted(buckets, key=lambda bucket: (bucket.prompt.width, bucket))


def _step_buckets(settings: Settings, window: int | None, typical: Typical | None) -> set[Bucket]:
    """Every batch size decodes at every length, and prompts join the largest batch.

    Where a `typical` row is known, graphs are cut to that instead of to the longest length, and
    two more catch what exceeds it. A smaller batch size or length adds graphs of its own, and
    changes no other.
    """
    size, rows, chunk = settings.page_size, settings.max_running, settings.chunk_size
    # Rows that share pages list more than the pool has.
    listed = settings.pages * typical.tokens // typical.own_tokens if typical else settings.pages
    most_pages = max(listed, _SHARING * settings.pages)

    def decode(batch: int, pages: int) -> Lane:
        if settings.whole_slots:  # a page for each row
            batch = min(batch, settings.pages)
        return Lane(batch, 1, size * min(pages, batch * settings.span(window), most_pages))

    def prompt(width: int, pages: int) -> Lane:
        count = min(rows, width, max(8, width // 32))
        return Lane(count, width, size * min(pages, count * settings.span(window), settings.pages))

    *shorter, longest = spans = [settings.span(window, length) for length in settings.max_length]
    buckets = set()
    for span in spans if typical is None or settings.whole_slots else shorter:
        buckets |= {Bucket(decode(batch, batch * span)) for batch in settings.batch_size}
        buckets.add(Bucket(decode(rows, rows * span), prompt(chunk, span)))
    if typical is None or settings.whole_slots:
        if chunk >= 2 * NARROW_WIDTH:
            narrow = prompt(max(NARROW_WIDTH, chunk // 4), spans[0])
            buckets.add(Bucket(decode(rows, rows * spans[0]), narrow))
        return buckets

    def usual(batch: int) -> Lane:
        """A few rows stray far from the mean, and many do not."""
        pages = math.ceil((batch + 2 * math.sqrt(batch)) * settings.span(window, typical.tokens))
        pages = max(pages, longest if batch > 1 else 0)
        return decode(batch, min(pages, listed))

    history = min(longest, ceil_div(4 * typical.tokens, size))
    buckets |= {Bucket(usual(batch)) for batch in settings.batch_size}
    buckets.add(Bucket(usual(rows), prompt(chunk, history)))
    if (half := (rows + chunk) // 2 - rows) >= NARROW_WIDTH:
        buckets.add(Bucket(usual(rows), prompt(half, history)))
    everything = decode(rows, max(listed, _SHARING * usual(rows).context // size))
    long = prompt(min(chunk, max(NARROW_WIDTH, _MOST_SCORES // (longest * size))), longest)
    buckets |= {Bucket(everything), Bucket(everything, long)}
    if (few := rows // 8) >= 4:  # for light load
        widths = {min(chunk, total - few) for total in (2 * NARROW_WIDTH, 8 * NARROW_WIDTH)}
        lanes = [long, *(prompt(width, history) for width in widths if width > 0)]
        buckets |= {Bucket(usual(few), lane) for lane in lanes}
    return buckets
