"""The prompts and answer lengths that several parts share."""

import math
import random
import re
from functools import cache

from neuron_mixtral.checkpoint.opening import open_checkpoint
from tests.models import GRANITE
from tests.quality import PROSE


@cache
def _prose_ids() -> list[int]:
    return open_checkpoint(GRANITE).tokenizer().encode(PROSE.read_text(), 10_000)


def passages(lengths: list[int], seed: int) -> list[list[int]]:
    """Real text in Granite's ids, so that the routing is real. No two begin alike, so no engine
    can reuse a prefix."""
    ids, generator = _prose_ids(), random.Random(seed)
    starts = generator.sample(range(len(ids) - max(lengths)), len(lengths))
    return [
        [1000 + seed * 64 + index, *ids[start : start + length - 1]]
        for index, (start, length) in enumerate(zip(starts, lengths, strict=True))
    ]


@cache
def sentences() -> list[str]:
    return re.split(r"(?<=[.?])\s+", PROSE.read_text().strip())


def log_normal(count: int, median: int, seed: int = 0, limit: int = 2000) -> list[int]:
    """With sigma 1."""
    generator = random.Random(seed)
    draws = (generator.lognormvariate(math.log(median), 1) for _ in range(count))
    return [min(limit, math.ceil(draw)) for draw in draws]
