"""The Mixtral and Mistral interface of transformers-neuronx. See docs/migrating.md."""

from neuron_mixtral.compat.configs import ContinuousBatchingConfig, NeuronConfig, QuantizationConfig
from neuron_mixtral.compat.model import MistralForSampling, MixtralForSampling

__all__ = [
    "ContinuousBatchingConfig",
    "MistralForSampling",
    "MixtralForSampling",
    "NeuronConfig",
    "QuantizationConfig",
]
