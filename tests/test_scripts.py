"""The load script, and the benchmark that is meant for a device."""

import json
import os
import subprocess
import sys

from tests.standins import ROOT


def test_a_short_load_run_loses_nothing(talker):
    command = [sys.executable, ROOT / "scripts/load.py", talker.path, "--requests", "200"]
    # Not its exit status, which depends on how fast /ping answers.
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert found["outcomes"] == {"as when alone": 160, "refused": 20, "disconnected": 20}
    assert found["5xx in the log"] == 0


def test_the_device_benchmark_runs_one_program_on_both_libraries(mixtral, tmp_path):
    (tmp_path / "transformers_neuronx.py").write_text("from neuron_mixtral.compat import *")
    flags = "--model", mixtral.path, "--peer-python", sys.executable, "--json", tmp_path / "out"
    output = subprocess.check_output(
        [sys.executable, ROOT / "scripts/benchmark.py", "device", "--threads", "1", *flags],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    figures = json.loads((tmp_path / "out").read_text())["device"]
    assert [list(found) for found in figures.values()] == [["prefill", "decode"]] * 4
    assert output.count(b"tokens/s") == 4
