"""What `plan --rate` reports: fleets in order, the commands for the best, and a plot."""

import importlib.util
import io
import shlex
from pathlib import Path
from typing import Any

from neuron_mixtral.cli.options import OptionFlags
from neuron_mixtral.cli.plan_tables import basis, latencies
from neuron_mixtral.cli.tables import print_table
from neuron_mixtral.cli.traffic import TrafficFlags
from neuron_mixtral.deploy.deployment import HOSTED
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.loading.artifact import is_artifact
from neuron_mixtral.loading.survey import Record, Survey, traffic_record
from neuron_mixtral.planning.brief import warn_of_idle_cores
from neuron_mixtral.planning.fleet import MOST_LOAD, Offer, timed_run
from neuron_mixtral.planning.replay import percentile
from neuron_mixtral.planning.traffic import Traffic

_PLOT_TYPES = ".png", ".svg", ".pdf"
_PLOTTED = 3  # fleets
_COMPILED = "compiled"


def check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() not in _PLOT_TYPES or not path.expanduser().parent.is_dir():
        raise SettingsError(
            f"--plot must be a {', '.join(_PLOT_TYPES)} file in a folder that exists, not {path}"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise SettingsError("--plot needs matplotlib: pip install matplotlib")


def report_fleet(
    report: Record,
    survey: Survey,
    source: str,
    flags: OptionFlags,
    traffic: TrafficFlags,
    plot: Path | None,
    as_json: bool,
) -> None:
    offers = survey.offers
    if not offers:
        raise SettingsError(
            "the model fits none of those instances; `plan` without --rate shows by how much"
        )
    report["fleets"] = records = [_record(each) for each in offers]
    best, typed = offers[0], vars(flags) | vars(traffic)
    report["command"] = (
        _command(source, best, typed) if best.meets and not is_artifact(source) else None
    )
    folder = source if is_artifact(source) else _COMPILED
    report["deploy_command"] = _deploy_command(folder, best) if best.meets else None
    if not as_json:
        _print(records, survey)
    if plot and survey.brief.traffic:
        _draw(offers[:_PLOTTED], survey.brief.traffic, plot.expanduser())
    if not best.meets:
        nearest = records[0]
        raise SettingsError(
            f"nothing meets those bounds. The nearest miss is {_name(best)}: in 99 requests of "
            f"100, a first token within {nearest['expected_first_token_p99_ms']:.0f} ms, and then "
            f"{nearest['expected_token_p99_ms']:.1f} ms a token"
        )
    warn_of_idle_cores(best.instance, best.replicas * best.design.layout.ranks)
    if not as_json:
        print(f"\nBest: {_name(best)}.")
        if report["command"]:
            print(report["command"])
        alone = f"SageMaker has no {best.instance.name}; on each, run `serve --replicas auto`."
        print(report["deploy_command"] or alone)


def _name(offer: Offer) -> str:
    settings = offer.design.layout.settings
    precision = settings.quantize or settings.dtype
    fleet = f"{offer.instances} x {offer.instance.name}"
    return f"{fleet} at tp_degree {settings.tp_degree} in {precision}"


def _record(offer: Offer) -> Record:
    settings, traffic = offer.design.layout.settings, traffic_record(offer.design, offer.run)
    return {
        "instance": offer.instance.name,
        "tp_degree": settings.tp_degree,
        "replicas": offer.replicas,
        "idle_cores": offer.idle_cores,
        "precision": settings.quantize or settings.dtype,
        "instances": offer.instances,
        "meets_bounds": offer.meets,
        **{name: value for name, value in traffic.items() if name.endswith("_ms")},
        "instance_hours_per_million_tokens": offer.hours,
        "dollars_per_million_tokens": offer.dollars,
    }


def _command(source: str, offer: Offer, typed: dict[str, Any]) -> str:
    settings = offer.design.layout.settings
    chosen = {
        "instance": offer.instance.name,
        "tp_degree": settings.tp_degree,
        "quantize": settings.quantize,
    }
    words = ["neuron-mixtral", "compile", source, "--output", _COMPILED]
    for name, value in (typed | chosen).items():
        if value is not None:
            words += [
                f"--{name.replace('_', '-')}",
                str(value).removesuffix(".0") if isinstance(value, float) else str(value),
            ]
    return shlex.join(words)


def _deploy_command(folder: str, offer: Offer) -> str | None:
    if offer.instance.name not in HOSTED:
        return None
    fleet = "--instance", offer.instance.name, "--instances", offer.instances
    where = "--image", "URI", "--role", "ARN", "--bucket", "NAME"
    words = "neuron-mixtral", "deploy", folder, *where, *fleet, "--replicas", offer.replicas
    return shlex.join(map(str, words))


def _print(records: list[Record], survey: Survey) -> None:
    rows = [
        [
            *(each[name] for name in ("instance", "tp_degree", "replicas", "precision")),
            each["instances"] if each["meets_bounds"] else "too slow",
            *latencies(each),
            f"{each['instance_hours_per_million_tokens']:.3f}" if each["meets_bounds"] else "-",
            f"{dollars:.2f}"
            if (dollars := each["dollars_per_million_tokens"]) and each["meets_bounds"]
            else "-",
            each["idle_cores"] or "",
        ]
        for each in records
    ]
    costs = "instance-hours", "dollars"
    print_table(
        "\nModelled, not measured: fleets by their price if it was given, then by the arithmetic "
        f"that they rent.\nNo replica is above {MOST_LOAD:.0%} of what it sustains. Times are the "
        "median / the 99th percentile, which the bounds apply to.\nCosts are for a million new "
        f"tokens. {basis(survey.brief)}\n",
        [
            "instance",
            "tp degree",
            "replicas",
            "precision",
            "instances",
            "first token ms",
            "token ms",
            *costs,
            "idle cores",
        ],
        rows,
    )


def _draw(offers: list[Offer], traffic: Traffic, path: Path) -> None:
    """Each fleet as it was sized, from light load to all that it sustains."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    goal, (first, between) = offers[0].goal, figure.subplots(1, 2)
    for offer in offers:
        replicas, capacity = offer.instances * offer.replicas, offer.design.capacity(traffic)
        rates = sorted([goal.rate / replicas, *(capacity * share / 5 for share in range(1, 6))])
        runs = [timed_run(offer.design, traffic, rate) for rate in rates]
        for axes, name in (first, "first_token"), (between, "between_tokens"):
            times = [percentile(getattr(run, name), 99) * 1e3 for run in runs]
            axes.plot([rate * replicas for rate in rates], times, "o-", label=_name(offer))
    panels = (
        (first, "First token", goal.max_first_token_ms),
        (between, "Each later token", goal.max_token_ms),
    )
    for axes, title, bound in panels:
        axes.set(title=title, xlabel="Requests a second", ylabel="ms, 99th percentile", ylim=0)
        axes.axvline(goal.rate, color="grey", linestyle=":")
        if bound:
            axes.axhline(bound, color="grey", linestyle=":")
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=_PLOTTED)
    figure.suptitle("Expected latency: modelled, not measured")
    figure.savefig(drawn := io.BytesIO(), format=path.suffix[1:].lower())
    try:
        path.write_bytes(drawn.getvalue())
    except OSError as fault:
        raise SettingsError(f"cannot write {path}: {fault.strerror}") from None
