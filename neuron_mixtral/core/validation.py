"""Checks of single values, with messages that name the value and its range."""

import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from neuron_mixtral.errors import NeuronMixtralError

ErrorType = type[NeuronMixtralError]


def brief(value: object) -> str:
    """A value as a message may quote it: escaped, and short however large it is."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    return reprlib.repr(value)


def integer(error: ErrorType, name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    if type(value) is int and low <= value <= high:  # quick, for long lists of ids
        return value
    is_whole = isinstance(value, float) and value.is_integer()  # data frames write 3 as 3.0
    if isinstance(value, bool) or not (is_whole or isinstance(value, Integral)):
        raise error(f"{name} must be an integer, not {brief(value)}")
    if not low <= int(value) <= high:
        bound = f"at least {low}" if int(value) < low else f"at most {high}"
        raise error(f"{name} must be {bound}, not {brief(value)}")
    return int(value)


def number(error: ErrorType, name: str, value: Any, low: float, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise error(f"{name} must be a number, not {brief(value)}")
    if not low <= value <= min(high, 1e30):  # type: ignore[operator]  # NaN fails too
        bound = f"from {low:g} to {high:g}" if high < math.inf else f"finite and at least {low:g}"
        raise error(f"{name} must be {bound}, not {brief(value)}")
    return float(value)


def boolean(error: ErrorType, name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise error(f"{name} must be true or false, not {brief(value)}")
    return value


def choice(error: ErrorType, name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise error(f"{name} must be one of {', '.join(allowed)}, not {brief(value)}")
    return value


def text(error: ErrorType, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise error(f"{name} must be a string, not {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as fault:
        raise error(f"{name} is not valid Unicode: a lone surrogate at {fault.start}") from None
    return value
