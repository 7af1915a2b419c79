"""How well a model predicts `data/prose.txt`, which was written for this project by a model."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from neuron_mixtral.compat.steps import Stepper
from neuron_mixtral.core.options import Options
from neuron_mixtral.core.step import Row
from neuron_mixtral.loading import loader

PROSE = Path(__file__).parent / "data" / "prose.txt"


class Quality(NamedTuple):
    perplexity: float
    likeliest: list[int]
    weight_bytes: int


def measure(source, quantize, dtype=None):
    """Each paragraph is a row, and every token after its first is scored."""
    paragraphs = PROSE.read_text().strip().split("\n\n")
    loaded = loader.load(
        source,
        Options(
            backend="torch",
            batch_size=len(paragraphs),
            max_length=256,
            quantize=quantize,
            dtype=dtype,
        ),
    )
    texts = [loaded.tokenizer.encode(paragraph, 256) for paragraph in paragraphs]
    stepper, surprise, likeliest = Stepper(loaded), 0.0, []
    for position in range(max(map(len, texts)) - 1):
        live = {slot: ids for slot, ids in enumerate(texts) if position + 1 < len(ids)}
        rows = [Row(slot, position, [ids[position]]) for slot, ids in live.items()]
        logprobs = torch.from_numpy(stepper.logits(rows, [0] * len(rows))).log_softmax(-1)
        surprise -= float(
            logprobs[range(len(rows)), [ids[position + 1] for ids in live.values()]].sum()
        )
        likeliest += logprobs.argmax(-1).tolist()
    loaded.runner.close()
    return Quality(math.exp(surprise / len(likeliest)), likeliest, loaded.layout.weight_bytes)
