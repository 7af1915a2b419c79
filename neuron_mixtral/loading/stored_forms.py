"""Which of a checkpoint's weights stay as they are stored. It says which do not."""

import logging

import torch

from neuron_mixtral.checkpoint.opening import Checkpoint
from neuron_mixtral.checkpoint.tensors import Mapped
from neuron_mixtral.model.codecs import Int4
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.model.weights import matrix_codecs

log = logging.getLogger(__name__)


def choose(
    layout: Layout, checkpoint: Checkpoint | None, backend: str, device: torch.device
) -> Mapped:
    """The weights that are used where they lie in their files. Only the CPU's kernels can."""
    if checkpoint is None:
        return {}
    if backend != "torch" or device.type != "cpu" or layout.settings.quantize:
        announce(layout, checkpoint)
        return {}
    from neuron_mixtral.backends.cpu.loading import mappable

    blocks = checkpoint.blocks()
    mapped, expanded = mappable(layout, blocks)
    if expanded:
        log.warning(
            "%d weights are expanded to %s: the CPU has no kernel for a type among %s",
            *(len(expanded), layout.settings.dtype, _kinds(expanded)),
        )
    return mapped


def announce(layout: Layout, checkpoint: Checkpoint) -> None:
    """For weights that are all read into `layout`."""
    settings = layout.settings
    if blocks := checkpoint.blocks():
        log.warning(
            "The checkpoint's %s weights are %s",
            _kinds(blocks),
            f"quantised again, to {settings.quantize}"
            if settings.quantize
            else f"expanded to {settings.dtype}; only the CPU runs them as they are",
        )
    codecs = matrix_codecs(layout.config, settings)._asdict()
    wider = [role for role, codec in codecs.items() if not isinstance(codec, Int4)]
    if settings.quantize == "int4" and wider != ["head"]:
        log.warning(
            "These stay at 8 bits, as their inputs do not come in groups of 32: %s",
            ", ".join(wider[:-1]),
        )


def _kinds(blocks: Mapped) -> str:
    return ", ".join(sorted({matrix.kind for each in blocks.values() for matrix in each}))
