"""Ours against transformers-neuronx, each running the same program in its own environment."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from neuron_mixtral.backends.neuron import libnrt

PROGRAM = Path(__file__).with_name("sampling_program.py")


def run(options: Namespace) -> dict[str, Any]:
    if options.model is None:
        print("Skipped: on a Neuron device, pass --model and --peer-python")
        return {}
    where = "on Neuron" if libnrt.device_files() else "on the CPU, as there is no Neuron device"
    libraries = {
        "neuron_mixtral.compat": sys.executable,
        "transformers_neuronx": options.peer_python,
    }
    figures = {}
    for library, python in libraries.items():
        if python is None:
            print(f"Skipping {library}: no --peer-python was given")
            continue
        for batch in (1, 8):  # a process each, since cores are not given back before it ends
            arguments = PROGRAM, library, options.model, options.tp_degree, batch
            output = subprocess.check_output([python, *map(str, arguments)], text=True)
            figures[f"{library}, batch {batch}"] = found = json.loads(output.splitlines()[-1])
            rates = ", ".join(f"{name} {rate:.1f}" for name, rate in found.items())
            print(f"{library}, batch {batch}, {where}, tokens/s: {rates}", flush=True)
    return figures
