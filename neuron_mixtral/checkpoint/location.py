"""Where a checkpoint's files are: a folder, or a repository on the Hugging Face Hub."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from neuron_mixtral.errors import CheckpointError
from neuron_mixtral.text import pretrained

# Where AutoGPTQ and AutoAWQ wrote their settings before config.json had a place for them.
QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# Configuration, tokenizer and weight indexes. Never code.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "params.json",
    *QUANTIZER_FILES,
    "*.index.json",
    *pretrained.FILES,
    "tokenizer.model.*",
    "*.tiktoken",
)


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})


class Location:
    """Opening one fetches only the small files, so that checks come before any large download."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        path = Path(source).expanduser()
        self.on_hub = not os.path.exists(path)
        if not self.on_hub:
            if revision is not None:
                raise CheckpointError(f"revision applies to hub ids, but {source} is a local path")
            self.name, self.revision, self.folder = str(path.absolute()), None, path
            return
        if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
            raise CheckpointError(f"{str(source)!r} does not exist, and is not a hub id")
        self.name, self.revision = source, revision
        self.folder = self._download(SMALL_FILES, _NoBar)
        self.revision = self.folder.name  # the commit, so that later downloads match these files

    def fetch(self, names: Sequence[str]) -> None:
        """Make sure that these files are in `folder`, if the source has them."""
        if self.on_hub and not all((self.folder / name).exists() for name in names):
            self._download([glob.escape(name) for name in names])

    def _download(self, patterns: Sequence[str], bar: Any = None) -> Path:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=list(patterns), tqdm_class=bar
                )
            )
        except hub_errors.GatedRepoError as fault:
            raise CheckpointError(
                f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then set HF_TOKEN or run `hf auth login`"
            ) from fault
        except hub_errors.RevisionNotFoundError as fault:
            raise CheckpointError(f"{self.name} has no revision {self.revision!r}") from fault
        except hub_errors.RepositoryNotFoundError as fault:
            raise CheckpointError(
                f"{self.name!r} is neither a local path nor a model on the Hugging Face Hub. "
                "If it is private, set HF_TOKEN."
            ) from fault
        except Exception as fault:  # the HTTP library, and so its errors, differ by hub version
            reason = str(fault.__cause__ or fault).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.name!r} is not a local path, and could not be fetched from the Hugging "
                f"Face Hub: {reason}"
            ) from fault
