"""Reading a checkpoint's JSON files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from neuron_mixtral.errors import CheckpointError


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except (OSError, ValueError) as fault:
        raise CheckpointError(f"cannot read {path}: {fault}") from fault
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content
