"""`neuron-mixtral plan`."""

import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from neuron_mixtral.cli.options import (
    InstanceName,
    Json,
    OptionFlags,
    ShapeFlags,
    Source,
    Target,
    flag_groups,
)
from neuron_mixtral.cli.tables import print_table
from neuron_mixtral.core import hardware
from neuron_mixtral.core.hardware import GIB, Chip
from neuron_mixtral.core.step import Bucket
from neuron_mixtral.errors import SettingsError

if TYPE_CHECKING:
    from neuron_mixtral.planning.graph_costs import StepCost
    from neuron_mixtral.planning.memory import Plan

_SIZES = ("weights", "padding", "cache", "headroom")


@flag_groups(flags=ShapeFlags)
def plan(
    source: Source,
    flags: OptionFlags,
    instance: InstanceName = None,
    target: Target = None,
    graphs: Annotated[
        bool, Option("--graphs", help="Lower the graphs, and count what each makes a core do.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what fits where, and the speed ceiling, from the config alone.

    With --instance or --target, fail if the model does not fit.
    """
    options, chosen = flags.options(), hardware.find_instance(instance, target)
    from neuron_mixtral.compile.cache import Cache
    from neuron_mixtral.loading import artifact
    from neuron_mixtral.loading.building import build_graphs
    from neuron_mixtral.loading.source import resolve
    from neuron_mixtral.model.sharding import Layout
    from neuron_mixtral.planning import memory
    from neuron_mixtral.planning.graph_costs import step_costs

    resolved = resolve(source, options)
    config, settings, compiled = resolved.config, resolved.settings, resolved.artifact
    if compiled:
        options = replace(options, tp_degree=settings.tp_degree)
    everywhere = [*hardware.INSTANCES.values(), hardware.whole_chip_family(hardware.CHIPS["trn3"])]
    plans = [
        each
        for each in memory.plans(config, settings, [chosen] if chosen else everywhere)
        if options.tp_degree in (None, each.settings.tp_degree)
    ]
    if not plans and not chosen:
        raise SettingsError(f"no instance offers tp_degree {options.tp_degree}")

    report: dict[str, Any] = {"modelled": True, "plans": [_record(each) for each in plans]}
    try:
        if not as_json and plans and (chosen or not graphs):
            _print_plans(plans, memory.RESERVED_BYTES)
        if chosen:
            settings = memory.fit_to(chosen, config, settings, options.tp_degree)
            report["settings"] = asdict(settings)
            if not as_json:
                print(f"\n`compile` would use: {settings}")
        if graphs:
            if compiled:
                artifact.verify_files(compiled)
            layout = Layout(config, settings)
            found = compiled.graphs if compiled else build_graphs(layout, Cache(options.cache_dir))
            chip = (
                chosen.chip if chosen else hardware.CHIPS[(compiled and compiled.target) or "inf2"]
            )
            costs = step_costs(layout, found)
            report["graphs"] = [_graph_record(*item, chip) for item in costs.items()]
            if not as_json:
                _print_graphs(costs, chip, layout.ranks)
    finally:
        if as_json:
            print(json.dumps(report))


def _record(plan: "Plan") -> dict[str, Any]:
    return {
        "instance": plan.instance.name,
        "tp_degree": plan.settings.tp_degree,
        **{f"{name}_bytes": getattr(plan, name) for name in _SIZES},
        "fits": plan.fits,
        "ceiling_tokens_per_second": plan.ceiling,
    }


def _print_plans(plans: list["Plan"], reserved: int) -> None:
    rows = [
        [
            each.instance.name,
            each.settings.tp_degree,
            *(f"{getattr(each, name) / GIB:.2f}" for name in _SIZES),
            "yes" if each.fits else "no",
            f"{each.ceiling:.0f}" if each.fits else "-",
        ]
        for each in plans
    ]
    settings = plans[0].settings
    print_table(
        f"Modelled, not measured: GiB a core for {settings.slots} slots of {settings.positions} "
        f"tokens in {settings.quantize or settings.dtype}.\nWeights include their padding. "
        f"Headroom is what is left after {reserved / GIB:.1f} GiB in reserve.\nThe ceiling is "
        "tokens/s at batch 1 if memory bandwidth were the only limit.\n",
        ["instance", "tp degree", *_SIZES, "fits", "ceiling"],
        rows,
    )


def _graph_record(bucket: Bucket, step: "StepCost", chip: Chip) -> dict[str, Any]:
    needed = {"needed_bytes": step.needed_bytes, "needed_operations": step.needed_operations}
    return {**bucket._asdict(), **asdict(step.cost), **needed, "seconds": step.cost.seconds(chip)}


def _print_graphs(costs: dict[Bucket, "StepCost"], chip: Chip, ranks: int) -> None:
    rows = [
        [
            bucket,
            f"{step.cost.memory_bytes / 1e9:.3f}",
            f"{step.cost.memory_bytes / step.needed_bytes:.2f}",
            f"{step.cost.memory_bytes_at_most / 1e9:.3f}",
            f"{step.cost.operations / 1e9:.1f}",
            f"{step.cost.operations / step.needed_operations:.2f}",
            step.cost.all_reduces,
            f"{step.cost.collective_bytes / 1e6:.2f}",
            step.cost.host_bytes,
            f"{step.cost.seconds(chip) * 1e3:.2f}",
        ]
        for bucket, step in costs.items()
    ]
    memory, arithmetic = ("GB", "x needed", "GB at most"), ("GFLOP", "x needed")
    print_table(
        f"\nModelled from the HLO, not measured: one step on one of {ranks} {chip.target} cores.\n"
        '"At most" has every gather as a copy. The time is the roofline of these counts.\n',
        ["graph", *memory, *arithmetic, "all-reduces", "collective MB", "host bytes", "ms"],
        rows,
    )
