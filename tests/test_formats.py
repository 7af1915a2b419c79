"""What users stored must keep opening. The files in `data/format-N` are never made again."""

import shutil
from pathlib import Path

import pytest

from neuron_mixtral import NeuronMixtral
from neuron_mixtral.compile.cache import Cache, key_of

STORED = Path(__file__).parent / "data" / "format-1"


def test_an_artifact_of_format_1_runs():
    with NeuronMixtral.from_pretrained(STORED / "artifact", backend="sim") as model:
        done = model.generate([[3, 4, 5, 6, 7, 8], [9]], max_new_tokens=8)
    assert done[0].token_ids == [0, 28, 22, 28, 14, 1, 8, 0]  # from transformers


def test_a_cache_of_format_1_is_found_under_the_same_keys(tmp_path):
    cache = Cache(shutil.copytree(STORED / "cache", tmp_path / "cache"))
    [listed] = cache.entries()
    entry = cache.obtain("hlo", listed.folder.name, lambda _: pytest.fail("it was built again"))
    assert entry.info["graph"] == "b2-w1-c4"
    assert key_of(b"graph", "inf2", "2.26", "-O1") == "5b72006c6431e4daa2fc2d9b91cac328"
