import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from neuron_mixtral.compile import graphs
from neuron_mixtral.compile.lowering import Lowerer
from tests import models

# The tests run in two processes on what may be two cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["NEURON_MIXTRAL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def lowerer():
    """One tracing process for the whole run, since each takes seconds to start."""

    class Kept(Lowerer):
        def close(self):
            pass

    kept = Kept()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "Lowerer", lambda: kept)
        yield kept
    Lowerer.close(kept)


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    return models.random_model(tmp_path_factory.mktemp("mixtral"))


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    return models.random_model(tmp_path_factory.mktemp("windowed"), sliding_window=8)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A random Mixtral with the real Mixtral tokenizer."""
    saved = models.random_model(tmp_path_factory.mktemp("talker"), vocab_size=32000, eos_token_id=2)
    models.add_mixtral_tokenizer(saved.path)
    return saved
