"""Runs the Neuron compiler as a command: HLO in, NEFF out."""

import importlib.metadata
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from neuron_mixtral.core.hardware import Chip
from neuron_mixtral.errors import CompileError

log = logging.getLogger(__name__)

INSTALL = (
    'pip install --extra-index-url https://pip.repos.neuron.amazonaws.com "neuronx-cc>=2.22,<3"'
)
# What AWS's ModelBuilder passes by default, all of it public.
DEFAULT_FLAGS = (
    "--model-type=transformer",
    "--auto-cast=none",
    "--enable-saturate-infinity",
    "-O1",
)
_ALIASES = {"-O": "--optlevel", "-lnc": "--logical-nc-config", "--lnc": "--logical-nc-config"}
# These are for the cache of AWS's framework wrapper. The compiler itself does not know them.
_WRAPPER_OPTIONS = ("--cache_dir", "--no_cache", "--retry_failed_compilation")
_SIGNAL_HINTS = {
    signal.SIGKILL: "the host most likely ran out of memory; try fewer --jobs",
    signal.SIGABRT: "most likely a bug in the compiler",
    signal.SIGSEGV: "most likely a bug in the compiler",
}


@dataclass(frozen=True)
class Compiler:
    executable: str
    version: str
    target: str
    flags: tuple[str, ...]

    @staticmethod
    def find(chip: Chip) -> "Compiler":
        flags = compiler_flags(chip, os.environ.get("NEURON_CC_FLAGS", ""))
        executable = shutil.which("neuronx-cc", path=search_path())
        if executable is None:
            raise CompileError(
                f"neuronx-cc is not on PATH. {_placeholder_notice()}Install it with: {INSTALL}\n"
                "`compile --hlo-only` and the sim backend work without it."
            )
        executable = os.path.abspath(executable)
        try:
            ran = subprocess.run([executable, "--version"], capture_output=True, timeout=300)
        except (OSError, subprocess.TimeoutExpired) as fault:
            raise CompileError(f"cannot run {executable} --version: {fault}") from fault
        output = (ran.stdout + ran.stderr).decode(errors="replace")
        match = re.search(r"NeuronX Compiler version (\S+)", output)
        if ran.returncode or not match:
            raise CompileError(
                f"{executable} --version did not name a NeuronX Compiler version, but said "
                f"{output.strip()[-500:]!r}. {_placeholder_notice()}Install it with: {INSTALL}"
            )
        return Compiler(executable, match[1], chip.target, flags)

    def compile(self, name: str, hlo: Path, neff: Path, log_file: Path) -> None:
        log_file.parent.mkdir(parents=True, exist_ok=True)
        # The compiler litters its working directory, and two runs must not share one.
        with tempfile.TemporaryDirectory(dir=neff.parent) as work, log_file.open("wb") as output:
            detail = Path(work) / "log-neuron-cc.txt"
            command = [
                *(self.executable, "compile", str(hlo), "--framework", "XLA"),
                *("--target", self.target, "--output", str(neff), "--logfile", str(detail)),
                *self.flags,
            ]
            output.write(f"{shlex.join(command)}\n".encode(errors="replace"))
            output.flush()
            status = subprocess.run(
                command,
                cwd=work,
                env={**os.environ, "PATH": search_path()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            ).returncode
            said = log_file.read_text(errors="replace").splitlines()[1:]
            if detail.exists():
                output.write(detail.read_bytes())
        if status == 0 and neff.exists() and neff.stat().st_size:
            return
        if status < 0:
            hint = next((f": {h}" for s, h in _SIGNAL_HINTS.items() if s == -status), "")
            how = f"was killed by signal {-status}{hint}"
        else:
            how = f"exited with status {status}" if status else "succeeded but wrote no NEFF"
        telling = [line for line in said if "NCC_" in line][:3] or said[-3:]
        raise CompileError(
            "\n".join([f"graph {name}: neuronx-cc {how}. Its log is {log_file}", *telling])
        )


def compiler_flags(chip: Chip, user_flags: str) -> tuple[str, ...]:
    """Our defaults, with those in NEURON_CC_FLAGS added or taking their place."""
    try:
        words = shlex.split(user_flags)
    except ValueError as fault:
        raise CompileError(f"cannot read NEURON_CC_FLAGS: {fault}") from None
    options: list[list[str]] = []  # each with the values that follow it
    for word in words:
        if word.startswith("-") or not options:
            options.append([])
        options[-1].append(word)

    ours = {
        "--framework": "XLA",
        "--target": chip.target,
        "--logical-nc-config": str(chip.physical_cores),
        "--output": None,
        "--logfile": None,
    }
    kept = []
    for option in options:
        name = _option_name(option[0])
        if name in _WRAPPER_OPTIONS:
            log.warning("%s in NEURON_CC_FLAGS does not apply here; see --cache-dir", name)
        elif name not in ours:
            kept.append(option)
        elif option[-1].rpartition("=")[2] != ours[name]:
            raise CompileError(
                f"NEURON_CC_FLAGS has {shlex.join(option)}, but {name} is set by neuron-mixtral"
                + (f", to {ours[name]}" if ours[name] else "")
            )
    replaced = {_option_name(option[0]) for option in kept}
    flags = [flag for flag in DEFAULT_FLAGS if _option_name(flag) not in replaced]
    if chip.physical_cores > 1:
        flags.append(f"--logical-nc-config={chip.physical_cores}")
    return (*flags, *(word for option in kept for word in option))


def _option_name(word: str) -> str:
    name = "-O" if word.startswith("-O") else word.partition("=")[0]
    return _ALIASES.get(name, name)


def search_path() -> str:
    """PATH, then this interpreter's own scripts, for an environment that was not activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])


def _placeholder_notice() -> str:
    """PyPI has empty packages under the Neuron names."""
    try:
        version = importlib.metadata.version("neuronx-cc")
    except importlib.metadata.PackageNotFoundError:
        return ""
    return (
        f"The installed neuronx-cc {version} has no working compiler, so it is probably PyPI's "
        "empty placeholder: run pip uninstall neuronx-cc first. "
    )
