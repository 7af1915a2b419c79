"""Checked values from a config, with errors that name their keys."""

from collections.abc import Callable, Mapping
from typing import Any

from neuron_mixtral.errors import CheckpointError

Raw = Mapping[str, Any]


def field(raw: Raw, key: str, default: Any, rule: Callable[..., Any], *bounds: float) -> Any:
    """A null value counts as absent."""
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise CheckpointError(f"the config has no {key}")
    return rule(CheckpointError, f"the config's {key}", value, *bounds)
