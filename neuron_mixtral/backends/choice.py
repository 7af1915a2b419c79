"""Chooses a backend and a torch device, and reports hardware that cannot be used."""

import importlib.util
import logging

import torch

from neuron_mixtral.backends.neuron import libnrt
from neuron_mixtral.core import validation
from neuron_mixtral.errors import BackendError, SettingsError

log = logging.getLogger(__name__)


def choose_backend(backend: str) -> str:
    """With a device present, a runtime that fails is an error: `auto` never falls back."""
    if backend == "auto":
        devices = libnrt.device_files()
        backend = "neuron" if devices else "torch"
        reason = f"found {devices[0]}" if devices else "no Neuron device was found"
        log.info("Using the %s backend: %s", backend, reason)
    if backend == "sim" and not _has_jax():
        raise _unusable('the sim backend needs jax: in a checkout, run pip install ".[sim]"')
    if backend == "neuron":
        try:
            libnrt.runtime()
        except BackendError as fault:
            raise _unusable(str(fault)) from fault
    return backend


def choose_device(backend: str, device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cpu")
    if backend != "torch":
        raise SettingsError(f"device applies to the torch backend, not to {backend}")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise SettingsError(f"device must be cpu, cuda or cuda:N, not {validation.brief(device)}")
    if chosen.type == "cuda":
        try:
            # A real product: a GPU that this build of torch has no code for fails only here.
            probe = torch.ones(8, 8, device=chosen)
            (probe @ probe).cpu()
        except (RuntimeError, AssertionError) as fault:
            reason = str(fault).strip().partition("\n")[0]
            raise _unusable(f"torch cannot use {chosen}: {reason}") from fault
    return chosen


def _has_jax() -> bool:
    return importlib.util.find_spec("jax") is not None


def _unusable(reason: str) -> BackendError:
    working = "torch on the cpu" + (", sim" if _has_jax() else "")
    return BackendError(f"{reason}\nBackends that work on this machine: {working}.")
