"""What `plan` prints of memory, traffic and graphs."""

from neuron_mixtral.cli.tables import print_table
from neuron_mixtral.core.hardware import GIB
from neuron_mixtral.loading.survey import SIZES, Record
from neuron_mixtral.planning.brief import Brief
from neuron_mixtral.planning.memory import RESERVED_BYTES
from neuron_mixtral.planning.sizing import Design


def basis(brief: Brief) -> str:
    if brief.profile:
        return "Expected figures are fitted to the steps that `tune` timed."
    return "Expected figures are fitted to published runs of AWS's libraries, not of this one."


def latencies(traffic: Record) -> list[str]:
    return [
        f"{traffic[f'expected_{name}_ms']:.0f} / {traffic[f'expected_{name}_p99_ms']:.0f}"
        for name in ("first_token", "token")
    ]


def print_plans(plans: list[Record], brief: Brief) -> None:
    rows = [
        [
            each["instance"],
            each["tp_degree"],
            *(f"{each[f'{name}_bytes'] / GIB:.2f}" for name in SIZES),
            each["settings"]["cache_tokens"],
            "yes" if each["fits"] else "no",
            f"{each['ceiling_tokens_per_second']:.0f}" if each["fits"] else "-",
        ]
        for each in plans
    ]
    settings = brief.layout.settings
    print_table(
        f"Modelled, not measured: GiB a core for max_length {settings.positions} in "
        f"{settings.quantize or settings.dtype}.\nWeights include their padding. "
        f"Headroom is what is left after {RESERVED_BYTES / GIB:.1f} GiB in reserve.\n"
        "The ceiling is tokens/s at batch 1 if reading or unpacking weights were the only limit.\n",
        ["instance", "tp degree", *SIZES, "cache tokens", "fits", "ceiling"],
        rows,
    )
    served = [each for each in plans if each.get("traffic")]
    if not served:
        return
    has_rate = "rate" in served[0]["traffic"]
    rows = [
        [
            each["instance"],
            each["tp_degree"],
            each["settings"]["batch_size"][-1],
            *(
                f"{each['traffic'][f'{kind}_tokens_per_second']:.0f}"
                for kind in ("ceiling", "expected")
            ),
            *latencies(each["traffic"]),
        ]
        for each in served
    ]
    arrivals = (
        "at its share of the rate" if has_rate else "with every request waiting from the start"
    )
    print_table(
        f"\nOne replica on this traffic, {arrivals}. Times are the median / the 99th "
        f"percentile.\n{basis(brief)}\n",
        [
            "instance",
            "tp degree",
            "batch",
            "ceiling tokens/s",
            "expected tokens/s",
            "first token ms",
            "token ms",
        ],
        rows,
    )


def print_graphs(graphs: list[Record], design: Design) -> None:
    rows = [
        [
            each["name"],
            f"{each['memory_bytes'] / 1e9:.3f}",
            f"{each['memory_bytes'] / each['needed_bytes']:.2f}",
            f"{each['memory_bytes_at_most'] / 1e9:.3f}",
            f"{each['operations'] / 1e9:.1f}",
            f"{each['operations'] / each['needed_operations']:.2f}",
            each["all_reduces"],
            f"{each['collective_bytes'] / 1e6:.2f}",
            each["host_bytes"],
            f"{each['instructions'] / 1e6:.1f}",
            *(f"{each[name] * 1e3:.2f}" for name in ("seconds", "expected_seconds")),
        ]
        for each in graphs
    ]
    memory, arithmetic = ("GB", "x needed", "GB at most"), ("GFLOP", "x needed")
    others = (
        "all-reduces",
        "collective MB",
        "host bytes",
        "M instructions",
        "floor ms",
        "expected ms",
    )
    print_table(
        f"\nModelled from the HLO, not measured: one step on one of {design.layout.ranks} "
        f'{design.chip.target} cores.\n"At most" has every gather as a copy. The floor gives each '
        "product the longest of its arithmetic, reading and unpacking, and adds the collectives.\n",
        ["graph", *memory, *arithmetic, *others],
        rows,
    )
