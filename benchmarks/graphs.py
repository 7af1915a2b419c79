"""Modelled, not measured: what 8x7B's graphs make each of 8 cores do, and what padding wastes."""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks.workload import log_normal
from neuron_mixtral.core.settings import Settings
from tests import commands, models
from tests.standins.runner import InstantRunner, drain, make_engine, submit


def plan_8x7b(*flags: str) -> commands.Ran:
    with tempfile.TemporaryDirectory() as folder:
        source = models.config_only(Path(folder), models.REAL_8X7B)
        return commands.run("plan", source, "--graphs", "--tp-degree", "8", *flags)


def run(_: Namespace) -> dict[str, Any]:
    flags = "--batch-size", "1,8,32", "--chunk-size", "2048"
    print(plan_8x7b(*flags).out)
    figures = {"graphs": plan_8x7b(*flags, "--json").records()[0]["graphs"]}
    for median in (32, 256):
        engine = make_engine(runner := InstantRunner(Settings()), Settings())
        lengths = zip(log_normal(1000, median, limit=1500), log_normal(1000, 32, 1), strict=True)
        for index, (prompt, answer) in enumerate(lengths):
            submit(engine, [index + 1] * prompt, answer, 2048)
        drain(engine)
        for phase, is_wide in (("prefill", True), ("decode", False)):
            steps = [step for step in runner.steps if (step.bucket.width > 1) == is_wide]
            real = sum(len(row.tokens) for step in steps for row in step.rows)
            waste = 1 - real / sum(step.bucket.batch * step.bucket.width for step in steps)
            figures[f"{phase} padding, median prompt {median}"] = waste
            print(f"Default buckets, median prompt {median}: {waste:.1%} of {phase} is padding")
    return figures
