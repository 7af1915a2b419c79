"""Chooses the settings and graphs that a user left open. `plan` and `compile` both ask here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from neuron_mixtral.batching.buckets import NARROW_WIDTH, Typical, bucket_list
from neuron_mixtral.compile.cost import INSTRUCTION_LIMIT, Work
from neuron_mixtral.core.hardware import Chip, Instance
from neuron_mixtral.core.settings import Settings, ceil_div
from neuron_mixtral.core.step import Bucket
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning import traffic as traffics
from neuron_mixtral.planning.memory import Footprint
from neuron_mixtral.planning.price import step_work
from neuron_mixtral.planning.replay import Replay, capacity, replay
from neuron_mixtral.planning.traffic import Traffic

MOST_ROWS = 512  # beyond this the host's work for a step nears the device's
# A pool beyond the running requests' needs keeps finished chats for their next turn. This many
# for each row is plenty, and spares a small model gigabytes that nothing would use.
_CHATS_KEPT = 8
_STEP_TOKENS = 2048, 1536, 1024, 512, 256  # in both lanes of the widest graph
_MOST_INSTRUCTIONS = 0.8 * INSTRUCTION_LIMIT  # since our count is rough
# A decode lane has a few instructions for each page, so a large pool may need larger pages.
_PAGE_SIZES = 32, 64, 128, 256
_TRIED = 2  # widths that the scheduler is run with
_TRIAL_REQUESTS = 150  # in such a run, beyond a full batch


@dataclass(frozen=True)
class Design:
    """A model's settings and graphs, on a chip."""

    layout: Layout
    buckets: tuple[Bucket, ...]
    chip: Chip
    flags: str = "internal"  # the compiler's
    # The design with some settings fixed, and the rest chosen again. Only one for hardware has it.
    redo: "Callable[[Mapping[str, Any]], Design] | None" = field(default=None, compare=False)

    @staticmethod
    def of(layout: Layout, chip: Chip, typical: Typical | None = None) -> "Design":
        buckets = bucket_list(layout.settings, layout.config.sliding_window, typical)
        return Design(layout, tuple(buckets), chip)

    def changed(self, changes: Mapping[str, Any]) -> "Design":
        assert self.redo
        return replace(self.redo(changes), flags=self.flags)

    @cached_property
    def work(self) -> dict[Bucket, Work]:
        return {bucket: step_work(self.layout, bucket) for bucket in self.buckets}

    @property
    def instructions(self) -> int:
        """An estimate, for the largest graph."""
        return max(work.instructions for work in self.work.values())

    @cached_property
    def expected(self) -> dict[Bucket, float]:
        """Each graph's seconds. The scheduler chooses among graphs by these."""
        return {bucket: work.expected(self.chip) for bucket, work in self.work.items()}

    @cached_property
    def floors(self) -> dict[Bucket, float]:
        return {bucket: work.floor(self.chip) for bucket, work in self.work.items()}

    def replay(self, traffic: Traffic, rate: float | None = None, *bound: float) -> Replay:
        return self._run(replay, traffic, rate, *bound)

    def capacity(self, traffic: Traffic) -> float:
        """The requests a second that the real scheduler sustains, at the expected step times."""
        count = self.layout.settings.max_running + _TRIAL_REQUESTS
        return self._run(capacity, traffics.sample(traffic, count))

    def _run(self, simulate: Callable[..., Any], *arguments: Any) -> Any:
        prices, layout = tuple(self.expected.items()), self.layout
        return _once(simulate, layout.settings, layout.config.sliding_window, prices, *arguments)


@lru_cache(256)  # instances of one chip, and chips of one speed, have the same designs
def _once(
    simulate: Callable[..., Any], settings: Settings, window: int | None, prices: tuple, *rest: Any
) -> Any:
    return simulate(settings, window, dict(prices), *rest)


def design_for(
    instance: Instance, layout: Layout, given: Collection[str], traffic: Traffic | None
) -> Design:
    """`given` names the settings to keep. If the model does not fit, it gets the least cache."""

    def redo(changes: Mapping[str, Any]) -> Design:
        changed = Layout(layout.config, replace(layout.settings, **changes))
        return design_for(instance, changed, {*given, *changes}, traffic)

    window = layout.config.sliding_window
    typical = traffic and Typical(
        *(traffics.running_length(traffic, window, s) for s in (True, False))
    )
    # For each width of step, the smallest pages that keep its graphs under the compiler's limit.
    designs: dict[Settings, Design] = {}
    for tokens in _STEP_TOKENS if typical and "chunk_size" not in given else [None]:
        for size in [layout.settings.page_size] if "page_size" in given else _PAGE_SIZES:
            sized = replace(layout.settings, page_size=min(size, layout.settings.positions))
            settings = _filled(
                instance, Layout(layout.config, sized), given, typical or None, tokens
            )
            design = Design.of(Layout(layout.config, settings), instance.chip, typical or None)
            if design.instructions <= _MOST_INSTRUCTIONS:
                designs[settings] = design
                break
        if len(designs) == _TRIED:
            break
    design, *others = designs.values() or [design]
    if traffic and others and Footprint(instance, design.layout).fits:
        design = max(design, *others, key=lambda each: each.capacity(traffic))
    return replace(design, redo=redo)


def _filled(
    instance: Instance,
    layout: Layout,
    given: Collection[str],
    typical: Typical | None,
    step_tokens: int | None,
) -> Settings:
    """With the batch that the core's memory has room for, and the pool for that batch."""
    settings, window = layout.settings, layout.config.sliding_window
    room = max(Footprint(instance, layout).most_pages, settings.span(window))
    pages, kept = settings.pages if "cache_tokens" in given else room, _CHATS_KEPT
    if typical and "batch_size" not in given:
        own = settings.span(window, typical.own_tokens)
        rows = pages // own if settings.whole_slots else ceil_div(pages // own, 16) * 16
        settings, kept = replace(settings, batch_size=_batch_sizes(min(rows, pages))), 1
    if step_tokens:
        chunk = max(NARROW_WIDTH, step_tokens - settings.max_running)
        settings = replace(
            settings, chunk_size=min(chunk, settings.max_running * settings.positions)
        )
    if "cache_tokens" in given:
        return settings
    useful = settings.with_full_cache(window).pages * (1 if settings.whole_slots else kept)
    return replace(settings, cache_tokens=min(pages, useful) * settings.page_size)


def _batch_sizes(rows: int) -> tuple[int, ...]:
    """Up to 3 rows read only their own experts. From there a step's price grows slowly."""
    most = min(MOST_ROWS, max(1, rows))
    return tuple(sorted({size for size in (1, 3, most // 8, most // 2, most) if 0 < size <= most}))
