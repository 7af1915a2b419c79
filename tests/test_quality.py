import pytest

from tests import models, quality


@pytest.mark.slow
def test_int8_keeps_granites_perplexity_in_half_the_memory():
    wide, narrow = (quality.measure(models.GRANITE, quantize) for quantize in (None, "int8"))
    assert len(wide.likeliest) > 3000
    assert wide.perplexity < 40  # so that the two do not agree on nonsense
    assert narrow.perplexity == pytest.approx(wide.perplexity, rel=0.01)
    assert narrow.weight_bytes < 0.53 * wide.weight_bytes
