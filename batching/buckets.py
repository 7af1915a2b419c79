"""Which graphs to compile, and which of them runs a step."""

from collections.abc import Sequence

from neuron_mixtral.core.settings import Settings
from neuron_mixtral.core.step import Bucket, Row

# Below about this many tokens a step is bound by reading the weights, so a narrower graph
# would be no faster.
NARROW_WIDTH = 128


def bucket_list(settings: Settings, ring: int) -> list[Bucket]:
    """A short list, as each graph takes minutes to compile.

    Every batch size decodes at every context. Prompts go in one row at a time: by whole chunks at
    every context, and by one narrower graph that suits short prompts.
    """
    contexts = sorted({min(length, ring) for length in settings.max_length})
    buckets = {Bucket(batch, 1, context) for batch in settings.batch_size for context in contexts}
    if settings.chunk_size > 1:
        buckets |= {Bucket(1, settings.chunk_size, context) for context in contexts}
    if settings.chunk_size >= 2 * NARROW_WIDTH:
        buckets.add(Bucket(1, max(NARROW_WIDTH, settings.chunk_size // 4), contexts[0]))
    return sorted(buckets, key=_cost)


def fit(buckets: Sequence[Bucket], rows: Sequence[Row], ring: int) -> Bucket:
    """The cheapest bucket that holds `rows`. A row that has wrapped needs the whole ring."""
    width = max(len(row.tokens) for row in rows)
    context = min(ring, max(row.start for row in rows))
    return min(
        (b for b in buckets if b.batch >= len(rows) and b.width >= width and b.context >= context),
        key=_cost,
    )


def _cost(bucket: Bucket) -> tuple[int, int, int]:
    return bucket.width, bucket.batch, bucket.context
