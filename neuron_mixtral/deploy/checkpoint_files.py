"""Which files stand for a checkpoint in the container."""

from pathlib import Path

from neuron_mixtral.checkpoint.gguf_model import GgufCheckpoint
from neuron_mixtral.checkpoint.json_file import read_object
from neuron_mixtral.checkpoint.location import SMALL_FILES
from neuron_mixtral.checkpoint.opening import Checkpoint


def checkpoint_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """The files that loading reads, and so no code and no second copy of the weights."""
    weights, location = checkpoint.tensors().files, checkpoint.location
    if isinstance(checkpoint, GgufCheckpoint):
        return {path.name if len(weights) > 1 else "model.gguf": path for path in weights}
    small = [path for pattern in SMALL_FILES for path in location.folder.glob(pattern)]
    names = {path.name for path in weights}
    unused = [
        index
        for index in location.folder.glob("*.index.json")
        if not names.issuperset(read_object(index).get("weight_map", {}).values())
    ]
    return {path.name: path for path in [*small, *weights] if path not in unused}
