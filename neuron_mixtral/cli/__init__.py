"""The `neuron-mixtral` command. Commands import torch only when they run, so `--help` is quick."""
