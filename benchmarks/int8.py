"""What int8 costs Granite in quality."""

from argparse import Namespace

from tests import models, quality


def run(_: Namespace) -> dict[str, float]:
    wide, narrow = (quality.measure(models.GRANITE, quantize) for quantize in (None, "int8"))
    agreeing = sum(a == b for a, b in zip(wide.likeliest, narrow.likeliest, strict=True))
    figures = {
        "tokens": len(wide.likeliest),
        "perplexity in bfloat16": wide.perplexity,
        "perplexity in int8": narrow.perplexity,
        "top-1 agreement": agreeing / len(wide.likeliest),
        "share of the memory": narrow.weight_bytes / wide.weight_bytes,
    }
    print(*(f"{name}: {value:.5g}" for name, value in figures.items()), sep="\n")
    return figures
