"""The `neuron` backend: NEFFs on NeuronCores, through libnrt."""
