"""`plan`, against figures worked out by hand."""

import pytest

from neuron_mixtral.core.hardware import GIB
from tests import commands, models


def plan(tmp_path, config, *flags):
    return commands.run("plan", models.config_only(tmp_path / "model", config), *flags)


def test_8x7b_on_eight_inf2_cores(tmp_path):
    flags = "--instance", "inf2.24xlarge", "--batch-size", "32", "--cache-tokens", "65536", "--json"
    [report] = plan(tmp_path, models.REAL_8X7B, *flags).records()
    by_degree = {each["tp_degree"]: each for each in report["plans"]}
    assert [degree for degree, each in by_degree.items() if each["fits"]] == [8, 12]
    eight = by_degree[8]
    assert eight["weights_bytes"] == pytest.approx(46.70e9 * 2 / 8, rel=1e-3)
    assert eight["cache_bytes"] == (65536 + eight["settings"]["page_size"]) * 16 * 1024
    assert eight["ceiling_tokens_per_second"] == pytest.approx(138, abs=1)
    assert eight["padding_bytes"] < 0.01 * GIB < by_degree[12]["padding_bytes"]
    assert report["settings"]["tp_degree"] == 12


def test_every_instance_is_listed_as_modelled(tmp_path):
    ran = plan(tmp_path, models.REAL_8X22B)
    assert "Modelled, not measured" in ran.out
    assert all(name in ran.out for name in ("inf2.48xlarge", "trn1.32xlarge", "trn2.48x", "trn3"))


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (models.REAL_8X7B, ("--instance", "inf2.24xlarge", "--tp-degree", "4")),
        (models.REAL_8X22B, ("--instance", "inf2.24xlarge")),
    ],
)
def test_int8_makes_room(tmp_path, config, flags):
    assert "--quantize int8" in plan(tmp_path, config, *flags).error()
    assert plan(tmp_path, config, *flags, "--quantize", "int8").status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--instance", "inf2.24xlarge"), "--instance inf2.48xlarge --tp-degree 24"),
        (("--instance", "trn1.32xlarge", "--tp-degree", "24"), "1, 2, 8, 16, 32, not 24"),
        (("--instance", "inf2.48xlarge", "--cache-tokens", "500000"), "--cache-tokens "),
        (("--instance", "inf2.24xlarge", "--target", "trn2"), "has inf2 chips"),
        (("--instance", "p5.48xlarge"), "instance must be one of"),
        ((), "name the hardware"),
    ],
)
def test_compile_refuses_what_cannot_fit_and_names_what_would(tmp_path, flags, message):
    source = models.config_only(tmp_path / "model", models.REAL_8X22B)
    assert message in commands.run("compile", source, "--output", tmp_path / "a", *flags).error()
