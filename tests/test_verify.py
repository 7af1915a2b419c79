"""`verify`, on backends that are right and on a stand-in device that is not."""

import json

import pytest

from tests import commands

# Like the real one, this takes a function and tensors and gives a TorchScript callable.
TORCH_NEURONX = """
import torch
def trace(func, example_inputs, *, compiler_workdir=None, compiler_args=None):
    return torch.jit.trace(func, example_inputs)
"""


def verify(*arguments):
    ran = commands.run("verify", "--json", *arguments)
    report = json.loads(ran.out)
    assert ran.status == (report["first_failure"] is not None)
    return report, {rung["rung"]: rung["status"] for rung in report["rungs"]}


def test_every_rung_passes_on_the_stand_in_device(sdk, windowed, tmp_path, monkeypatch):
    (tmp_path / "torch_neuronx.py").write_text(TORCH_NEURONX)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    artifact = commands.compile_small(windowed.path, tmp_path / "a", "--instance", "inf2.xlarge")
    report, statuses = verify(artifact, "--backend", "neuron")
    assert set(statuses.values()) == {"passed"}, report
    assert list(statuses)[-2:] == ["checkpoint", "torch_neuronx.trace"]
    assert report["versions"]["neuronx-cc"].startswith("0.0.stand-in")


@pytest.mark.parametrize(
    ("opcode", "rung"),
    [
        ("scatter", "scatter"),
        ("all-reduce", "all-reduce, all-gather"),
        ("concatenate", "one layer"),
    ],
)
def test_the_first_rung_that_uses_a_broken_operation_fails(sdk, monkeypatch, opcode, rung):
    monkeypatch.setenv("STAND_IN_MISCOMPILE", opcode)
    ran = commands.run("verify", "--backend", "neuron")
    assert ran.status == 1
    assert f"First failure: {rung}." in ran.out
    assert "runtime: 0.0.0.0" in ran.out
    assert "tiny model" not in ran.out


def test_the_torch_backend_skips_the_graphs(mixtral):
    report, statuses = verify(mixtral.path, "--backend", "torch", "--sliding-window", "5")
    assert (statuses["scatter"], statuses["checkpoint"]) == ("skipped", "passed"), report


def test_a_model_option_without_a_model_is_refused():
    assert "--dtype applies only" in commands.run("verify", "--dtype", "float32").error()
