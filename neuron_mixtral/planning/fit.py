"""Fits a chip's `Efficiency` to measured times."""

import math
from collections.abc import Sequence

from neuron_mixtral.compile.cost import Work
from neuron_mixtral.core.hardware import Chip, Efficiency

# Each constant's range. None may put an expected time below the floor.
_LOWEST, _HIGHEST = Efficiency(1e-6, 1e-6, 58e-6, 1e-6, 1e-6), Efficiency(1, 1, 1, 10, 1)
# How hard a constant is held to its first value. Only one that no sample tells of stays there.
_PULL = 1e-3

Sample = tuple[Sequence[Work], float]  # steps, and the seconds that they took together


def fit(samples: Sequence[Sample], chip: Chip, start: Efficiency, held: str = "") -> Efficiency:
    """By least squares on the logarithms, so that each sample's relative error counts alike.

    `held` names a constant that keeps its value in `start`.
    """

    def loss(guess: Efficiency) -> float:
        times = ((sum(w.seconds(chip, guess) for w in steps), taken) for steps, taken in samples)
        drift = sum(math.log(a / b) ** 2 for a, b in zip(guess, start, strict=True) if b)
        return sum(math.log(modelled / taken) ** 2 for modelled, taken in times) + _PULL * drift

    def scaled(guess: Efficiency, index: int, factor: float) -> Efficiency:
        value = min(max(guess[index] * factor, _LOWEST[index]), _HIGHEST[index])
        return guess._replace(**{Efficiency._fields[index]: value})

    best, factor = start._replace(step_seconds=max(start.step_seconds, 1e-4)), 2.0
    while factor > 1.002:  # move one constant at a time, by ever smaller factors
        free = [index for index, name in enumerate(best._fields) if name != held]
        moves = [scaled(best, index, f) for index in free for f in (factor, 1 / factor)]
        if loss(move := min(moves, key=loss)) < loss(best) - 1e-9:
            best = move
        else:
            factor **= 0.5
    return best
