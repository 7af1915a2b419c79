"""Reads a checkpoint's text files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from neuron_mixtral.errors import CheckpointError, RequestError
from neuron_mixtral.text.lines import decode


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as fault:
        raise CheckpointError(f"cannot read {path}: {fault.strerror}") from fault
    except RequestError as fault:
        raise CheckpointError(str(fault)) from None


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ValueError as fault:
        raise CheckpointError(f"cannot read {path}: {fault}") from fault
    except RecursionError:
        raise CheckpointError(f"cannot read {path}: it is nested too deeply") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def read_optional_object(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}
