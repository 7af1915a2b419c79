"""What fits where, from a config alone. Every figure here is modelled, not measured."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from neuron_mixtral.core.config import ModelConfig
from neuron_mixtral.core.hardware import GIB, INSTANCES, Instance
from neuron_mixtral.core.settings import Settings
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.model.sharding import Layout, role_of

# Kept free on each core for activations, instructions and the runtime's own buffers. Only the
# compiler knows the true need, so this is an assumption.
RESERVED_BYTES = 3 * GIB // 2


@dataclass(frozen=True)
class Plan:
    """Sizes are bytes on one core."""

    instance: Instance
    settings: Settings
    weights: int
    padding: int  # the part of `weights` that is zeros or copies
    cache: int
    read_per_token: int  # weights that one token needs

    @property
    def headroom(self) -> int:
        return self.instance.chip.memory - self.weights - self.cache - RESERVED_BYTES

    @property
    def fits(self) -> bool:
        return self.headroom >= 0

    @property
    def ceiling(self) -> float:
        """Tokens a second at batch 1, if memory bandwidth were the only limit."""
        return self.instance.chip.bandwidth / self.read_per_token


def weight_bytes_read(layout: Layout, tokens: int) -> int:
    """What one rank must read for a step of `tokens`, if no two choose the same expert."""
    config, total = layout.config, 0
    chosen = min(config.experts, tokens * config.experts_per_token)
    for name, spec in layout.weight_specs().items():
        if role_of(name) in ("gate", "up", "down"):
            total += spec.nbytes // config.experts * chosen
        elif name in ("embedding", "rotary"):
            total += spec.nbytes // spec.shape[0] * tokens
        else:
            total += spec.nbytes
    return total


def plan(config: ModelConfig, settings: Settings, instance: Instance) -> Plan:
    layout = Layout(config, settings)
    unsharded = Layout(config, replace(settings, tp_degree=1)).weight_bytes
    padding = layout.weight_bytes - unsharded // settings.tp_degree
    per_token = weight_bytes_read(layout, 1)
    return Plan(instance, settings, layout.weight_bytes, padding, layout.cache_bytes, per_token)


def plans(config: ModelConfig, settings: Settings, instances: Iterable[Instance]) -> Iterator[Plan]:
    for instance in instances:
        for degree in instance.degrees:
            yield plan(config, replace(settings, tp_degree=degree), instance)


def fit_to(
    instance: Instance, config: ModelConfig, settings: Settings, degree: int | None
) -> Settings:
    """`settings` with a degree that fits the instance, or an error that names what would fit.

    With no degree given, a named instance is used whole, as it is paid for whole. A bare target
    gets the fewest cores that fit.
    """
    if degree is not None and degree not in instance.degrees:
        raise SettingsError(
            f"{instance.name} has {instance.cores} cores and offers tp_degree "
            f"{', '.join(map(str, instance.degrees))}, not {degree}"
        )
    candidates = [
        p for p in plans(config, settings, [instance]) if degree in (None, p.settings.tp_degree)
    ]
    if fitting := [candidate for candidate in candidates if candidate.fits]:
        return fitting[0 if instance.name == instance.chip.target else -1].settings
    best = candidates[-1]
    remedies = "; or ".join(_remedies(config, best)) or "none of the instances known here"
    raise SettingsError(
        f"the model does not fit {instance.name} at tp_degree {best.settings.tp_degree}: a core "
        f"needs {best.weights / GIB:.1f} GiB of weights, {best.cache / GIB:.1f} of cache and "
        f"{RESERVED_BYTES / GIB:.1f} in reserve, and has {instance.chip.memory / GIB:.0f}. "
        f"What would fit: {remedies}."
    )


def _remedies(config: ModelConfig, failed: Plan) -> Iterator[str]:
    settings, instance = failed.settings, failed.instance

    def fits(changed: Settings) -> bool:
        return plan(config, changed, instance).fits

    if wider := [p for p in plans(config, settings, [instance]) if p.fits]:
        yield f"--tp-degree {wider[0].settings.tp_degree}"
    if settings.dtype == "float32" and fits(replace(settings, dtype="bfloat16")):
        yield "--dtype bfloat16"
    if fits(replace(settings, quantize="int8")):
        yield "--quantize int8"
    halvings = range(1, 16)
    for batch in (settings.slots >> shift for shift in halvings):
        if batch and fits(replace(settings, batch_size=(batch,))):
            yield f"--batch-size {batch}"
            break
    for length in (settings.positions >> shift for shift in halvings):
        if length >= 128 and fits(replace(settings, max_length=(length,))):
            yield f"--max-length {length}"
            break
    others: dict[str, Plan] = {}  # the smallest instance of each chip, at its lowest degree
    for other in plans(config, settings, INSTANCES.values()):
        if other.fits:
            others.setdefault(other.instance.chip.target, other)
    for other in others.values():
        if other.instance != instance:
            yield f"--instance {other.instance.name} --tp-degree {other.settings.tp_degree}"
