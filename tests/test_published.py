"""The expected times, against runs that others published."""

import pytest

from benchmarks import published
from neuron_mixtral.core.hardware import FITTED


@pytest.mark.parametrize("run", published.DENSE, ids=lambda run: f"{run.model}-{run.token_ms}")
def test_the_time_for_a_token_is_within_30_percent_and_above_the_floor(run):
    expected = run.token.expected(published.CHIP)
    assert expected * 1e3 == pytest.approx(run.token_ms, rel=0.3)
    assert run.token.floor(published.CHIP) < min(expected, run.token_ms / 1e3)


def test_the_constants_are_those_that_the_fit_gives():
    assert published.fitted() == pytest.approx(FITTED, rel=0.05)
