"""A fork copies no threads, so a library that has started some hangs or aborts in the child."""

import os

from neuron_mixtral.errors import BackendError

ADVICE = "Fork before any model is loaded, or use multiprocessing's 'spawn' start method."

_owners: dict[str, int] = {}  # the process in which each backend first ran


def claim(backend: str) -> None:
    """Call before using a backend. Refuses one that was already running when the process forked."""
    if _owners.setdefault(backend, os.getpid()) != os.getpid():
        raise BackendError(
            f"the {backend} backend ran in this process's parent, and cannot start again after a "
            f"fork. {ADVICE}"
        )
