"""Modelled, not measured: the real scheduler over 4,000 requests, priced from 8x7B's real HLO."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks.graphs import layout_8x7b, plan_8x7b
from neuron_mixtral.cli.tables import print_table
from neuron_mixtral.core.hardware import CHIPS, INSTANCES
from neuron_mixtral.planning.memory import Footprint
from neuron_mixtral.planning.price import needed_operations, weight_bytes_read
from neuron_mixtral.planning.traffic import CHAT, Lengths, Traffic, from_means, running_length

MAX_LENGTH = 32768
ON_INF2 = "--instance", "inf2.24xlarge", "--max-length", str(MAX_LENGTH)


def mixes() -> dict[str, Traffic]:
    chat = from_means(*CHAT, MAX_LENGTH)
    return {
        "900 and 250": chat,
        "200 and 200": from_means(200, 200, MAX_LENGTH),
        "1 in 100 at 30,000": Traffic(
            Lengths(30000, min(each.new_tokens, MAX_LENGTH - 30000)) if index % 100 == 50 else each
            for index, each in enumerate(chat)
        ),
        "2,000 shared": Traffic(Lengths(2000 + prompt, new, 2000) for prompt, new, _ in chat),
    }


def limit(traffic: Traffic) -> float:
    """New tokens a second with memory and arithmetic both flat out, no padding and no collective.

    Each step reads every weight and a full cache, and gives a token to each row in that cache.
    """
    layout, chip = layout_8x7b(max_length=(MAX_LENGTH,)), CHIPS["inf2"]
    cells = Footprint(INSTANCES["inf2.24xlarge"], layout).most_pages * layout.settings.page_size
    step_bytes = weight_bytes_read(layout, 256) + cells * layout.cell_bytes
    by_memory = cells / running_length(traffic, None, False) * chip.bandwidth / step_bytes
    operations = sum(
        needed_operations(layout, prompt + new - shared, new, ((prompt + new) ** 2 - shared**2) / 2)
        for prompt, new, shared in traffic
    )
    return min(by_memory, sum(each.new_tokens for each in traffic) * chip.operations / operations)


def run(_: Namespace) -> dict[str, Any]:
    figures = {}
    for name, traffic in mixes().items():
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder) / "trace.jsonl"
            trace.write_text("".join(json.dumps(each._asdict()) + "\n" for each in traffic))
            [report] = plan_8x7b(*ON_INF2, "--trace", str(trace), "--json").records()
        found, graphs = report["plans"][0]["traffic"], report["graphs"]
        assert found["new_tokens"] == sum(each.new_tokens for each in traffic)
        ceiling, expected = (
            found["new_tokens"] / sum(found["steps"][each["name"]] * each[key] for each in graphs)
            for key in ("seconds", "expected_seconds")
        )
        figures[name] = {
            "graphs": len(graphs),
            "rows": report["settings"]["batch_size"][-1],
            "ceiling": round(ceiling),
            "limit": round(limit(traffic)),
            "% of it": round(100 * ceiling / limit(traffic), 1),
            "expected": round(expected),
        }
    rows = [[name, *map(str, found.values())] for name, found in figures.items()]
    print_table("New tokens/s on 8 Inf2 cores, modelled", ["", *figures[name]], rows)
    return figures
