"""Which files stand for a checkpoint in the container."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from neuron_mixtral.checkpoint.location import SMALL_FILES
from neuron_mixtral.checkpoint.opening import Checkpoint, FolderCheckpoint
from neuron_mixtral.core import files
from neuron_mixtral.text import pretrained
from neuron_mixtral.text.files import read_object
from neuron_mixtral.text.tokenizer import Tokenizer


def checkpoint_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """The files that loading reads, and so no code and no second copy of the weights."""
    weights, folder = checkpoint.tensors().files, checkpoint.location.folder
    tokenizer = checkpoint.tokenizer()  # a damaged one should fail here, not in the container
    if not isinstance(checkpoint, FolderCheckpoint):
        return {path.name if len(weights) > 1 else "model.gguf": path for path in weights}
    names = {path.name for path in weights}
    left_out = [
        index
        for index in folder.glob("*.index.json")
        if not names.issuperset(read_object(index).get("weight_map", {}).values())
    ]
    written = {}
    if tokenizer and not checkpoint.has_native_tokenizer:
        # The image's transformers may read these files otherwise than this one, or not at all.
        left_out += pretrained.files_in(folder)
        written = _saved(tokenizer)
    small = [path for pattern in SMALL_FILES for path in folder.glob(pattern)]
    kept = [path for path in [*small, *weights] if path not in left_out]
    return {path.relative_to(folder).as_posix(): path for path in kept} | written


def _saved(tokenizer: Tokenizer) -> dict[str, Path]:
    folder = Path(tempfile.mkdtemp(prefix="neuron-mixtral-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    tokenizer.save(folder)
    for path in folder.iterdir():
        # An upload is named after its files' sizes and times. With a time that follows from the
        # contents, the same tokenizer gives the same name, and an interrupted upload resumes.
        seconds = int(files.sha256(path)[:7], 16)
        os.utime(path, (seconds, seconds))
    return {path.name: path for path in folder.iterdir()}
