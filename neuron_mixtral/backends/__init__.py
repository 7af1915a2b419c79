"""The ways to run a step: compiled graphs on Neuron or on XLA's CPU, and eager torch."""
