"""The sliding window's lower bound."""

from typing import Any, TypeVar

from neuron_mixtral.core import validation
from neuron_mixtral.errors import SettingsError

Positions = TypeVar("Positions")


def window_start(positions: Positions, window: int | None) -> Positions:
    """The first position that a token at each of `positions` attends to.

    This is `max(0, position - window + 1)` element by element, and 0 with no window.
    `positions` is an int, or a tensor or array of any shape; the result has the same form.
    """
    values: Any = positions
    if window is None:
        return values * 0
    reach = validation.integer(SettingsError, "window", window, 1) - 1
    clipped: Any = values.clip(min=reach) if hasattr(values, "clip") else max(values, reach)
    return clipped - reach
