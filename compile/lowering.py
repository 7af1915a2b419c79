"""Lowering programs to HLO, in a child process.

torch-xla reads its device from the environment once, loads the Neuron plugin if that is
installed, and clashes with jaxlib. A child keeps all of that out of the caller's process, and
gives the same bytes on every machine.
"""

import importlib.metadata
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import NamedTuple

from neuron_mixtral.compile import rules
from neuron_mixtral.core.graph import Program
from neuron_mixtral.errors import CompileError


class Lowered(NamedTuple):
    hlo: bytes
    inputs: list[str]
    outputs: list[str]


def tracer_version() -> str:
    try:
        return " ".join(importlib.metadata.version(name) for name in ("torch", "torch-xla"))
    except importlib.metadata.PackageNotFoundError:
        raise CompileError(
            "lowering needs torch-xla 2.9, which exists for Linux on x86-64 only. Compile on such "
            "a machine, or use the torch backend here."
        ) from None


class Lowerer:
    """Starts its child at the first program, so that a run with a warm cache starts none."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def lower(self, program: Program) -> Lowered:
        child = self._child or self._start()
        assert child.stdin and child.stdout
        try:
            pickle.dump(program, child.stdin)
            child.stdin.flush()
            answer = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = child.wait()
            self._log.seek(0)
            answer = f"its process ended with status {status}\n" + self._log.read()
        if isinstance(answer, str):
            raise CompileError(f"lowering graph {program.name} failed: {answer[-3000:]}")
        lowered, specs = Lowered(*answer), program.inputs()
        used = {name: specs[name] for name in lowered.inputs}
        rules.check(program.name, lowered.hlo, used, lowered.outputs, program.ranks)
        return lowered

    def close(self) -> None:
        if self._child:
            self._child.kill()
            with suppress(BrokenPipeError):
                self._child.communicate()
            self._log.close()
            self._child = None

    def _start(self) -> "subprocess.Popen[bytes]":
        # Variables such as XLA_USE_BF16 would change the graph behind the cache key's back.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("XLA_", "PJRT_", "PT_XLA_", "NEURON_"))
        }
        environment |= {"PJRT_DEVICE": "CPU", "PYTHONPATH": os.pathsep.join(sys.path)}
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "neuron_mixtral.compile.tracer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )
        return self._child
