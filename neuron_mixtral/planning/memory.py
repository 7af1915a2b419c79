"""What fits on a core, from a config alone."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from neuron_mixtral.compile.cost import UNPACKING_OPERATIONS
from neuron_mixtral.core.config import ModelConfig
from neuron_mixtral.core.hardware import GIB, INSTANCES, VECTOR_SHARE, Instance
from neuron_mixtral.core.settings import Settings
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.model.adapters import table_bytes
from neuron_mixtral.model.codecs import QUANTIZERS
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning.price import weight_bytes_read, weights_unpacked

# Kept free on each core for activations, logits, instructions and the runtime's own buffers. Only
# the compiler knows the true need, so this is an assumption.
RESERVED_BYTES = 3 * GIB // 2
_LARGEST_TENSOR = 2 * GIB  # so that offsets computed at run time fit in 32 bits


@dataclass(frozen=True)
class Footprint:
    """Sizes are bytes on one core."""

    instance: Instance
    layout: Layout

    @property
    def weights(self) -> int:
        return self.layout.weight_bytes

    @property
    def adapters(self) -> int:
        return table_bytes(self.layout)

    @property
    def padding(self) -> int:
        """The part of `weights` that is zeros or copies."""
        whole = Layout(self.layout.config, replace(self.layout.settings, tp_degree=1))
        return self.weights - whole.weight_bytes // self.layout.ranks

    @property
    def cache(self) -> int:
        return self.layout.cache_bytes

    @property
    def headroom(self) -> int:
        return (
            self.instance.chip.memory - self.weights - self.adapters - self.cache - RESERVED_BYTES
        )

    @property
    def fits(self) -> bool:
        return self.layout.settings.pages <= self.most_pages

    @property
    def most_pages(self) -> int:
        """The largest pool that the core has room for."""
        layout = self.layout
        room = min(self.headroom + self.cache, 2 * layout.config.layers * _LARGEST_TENSOR)
        cells = room // layout.cell_bytes - (layout.cells - layout.scratch_cell)
        return max(0, cells // layout.settings.page_size)

    @property
    def ceiling(self) -> float:
        """Tokens a second at batch 1, if reading or unpacking the weights were the only limit."""
        layout, chip = self.layout, self.instance.chip
        unpacking = weights_unpacked(layout) * UNPACKING_OPERATIONS / VECTOR_SHARE / chip.operations
        return 1 / max(weight_bytes_read(layout, 1) / chip.bandwidth, unpacking)


def least_cache(config: ModelConfig, settings: Settings) -> Settings:
    """With a pool for one request at full length: one that is chosen is never smaller."""
    return replace(settings, cache_tokens=settings.span(config.sliding_window) * settings.page_size)


def fit_to(
    instance: Instance,
    config: ModelConfig,
    settings: Settings,
    degree: int | None,
    keeps_cache: bool = True,
) -> Settings:
    """`settings` with a degree that fits the instance, or an error that names what would fit.

    With no degree given, a named instance is used whole, as it is paid for whole. A bare target
    gets the fewest cores that fit. Unless `keeps_cache`, the pool may be made as small as need be.
    """
    if degree is not None and degree not in instance.degrees:
        raise SettingsError(
            f"{instance.name} has {instance.cores} cores and offers tp_degree "
            f"{', '.join(map(str, instance.degrees))}, not {degree}"
        )

    def footprint(where: Instance, changed: Settings) -> Footprint:
        return Footprint(
            where, Layout(config, changed if keeps_cache else least_cache(config, changed))
        )

    candidates = [
        replace(settings, tp_degree=d) for d in ([degree] if degree else _sure_degrees(instance))
    ]
    if fitting := [each for each in candidates if footprint(instance, each).fits]:
        return fitting[-1 if instance.is_named else 0]
    best = footprint(instance, candidates[-1])
    weights = best.weights + best.adapters
    remedies = "; or ".join(_remedies(instance, candidates[-1], footprint))
    raise SettingsError(
        f"the model does not fit {instance.name} at tp_degree {best.layout.ranks}: a core "
        f"needs {weights / GIB:.1f} GiB of weights, {best.cache / GIB:.1f} of cache and "
        f"{RESERVED_BYTES / GIB:.1f} in reserve, and has {instance.chip.memory / GIB:.0f}. "
        f"What would fit: {remedies or 'none of the instances known here'}."
    )


def _sure_degrees(instance: Instance) -> list[int]:
    return [each for each in instance.degrees if each not in instance.chip.doubtful_degrees]


def _remedies(
    instance: Instance, settings: Settings, footprint: Callable[[Instance, Settings], Footprint]
) -> Iterator[str]:
    def fits(changed: Settings) -> bool:
        return footprint(instance, changed).fits

    def least_degree(where: Instance) -> int | None:
        return next(
            (
                d
                for d in _sure_degrees(where)
                if footprint(where, replace(settings, tp_degree=d)).fits
            ),
            None,
        )

    if degree := least_degree(instance):
        yield f"--tp-degree {degree}"
    if settings.dtype == "float32" and fits(replace(settings, dtype="bfloat16")):
        yield "--dtype bfloat16"
    if bits := next((q for q in QUANTIZERS if fits(replace(settings, quantize=q))), None):
        yield f"--quantize {bits}"
    if pages := footprint(instance, settings).most_pages:
        yield f"--cache-tokens {pages * settings.page_size}"

    def is_too_long(length: int) -> bool:
        page_size = min(settings.page_size, length)
        return not fits(replace(settings, max_length=(length,), page_size=page_size))

    lengths = range(128, settings.positions)
    if count := bisect_left(lengths, True, key=is_too_long):
        yield f"--max-length {lengths[count - 1]}"
    others: dict[str, tuple[Instance, int]] = {}  # the smallest of each chip, at its least degree
    for other in INSTANCES.values():
        if other.chip.target not in others and (degree := least_degree(other)):
            others[other.chip.target] = other, degree
    for other, degree in others.values():
        if other != instance:
            yield f"--instance {other.name} --tp-degree {degree}"
