"""Mixtral on AWS Inferentia and Trainium.

The names in `__all__` are the public interface; every other module is internal.
"""

from typing import TYPE_CHECKING, Any

from neuron_mixtral.core.completion import Completion, Piece
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.errors import NeuronMixtralError
from neuron_mixtral.model.window import window_start
from neuron_mixtral.version import __version__ as __version__

if TYPE_CHECKING:
    from neuron_mixtral.api import NeuronMixtral

__all__ = [
    "Completion",
    "NeuronMixtral",
    "NeuronMixtralError",
    "Piece",
    "SamplingParams",
    "window_start",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` should not pay.
    if name == "NeuronMixtral":
        from neuron_mixtral.api import NeuronMixtral

        return NeuronMixtral
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
