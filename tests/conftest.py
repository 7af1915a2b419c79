import functools
import json
import os
import shutil
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from neuron_mixtral.backends import sim
from neuron_mixtral.backends.eager import EagerRunner
from neuron_mixtral.backends.neuron import libnrt
from neuron_mixtral.compile import graphs
from neuron_mixtral.compile.lowering import Lowerer
from neuron_mixtral.loading import loader
from tests import models, standins

# The tests run in two processes on what may be two cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Compiling for `sim` takes most of the tests' time, and its speed does not matter to them.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_opt_preset=FAST_COMPILE"
)
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
torch.set_num_threads(1)
# A background job inherits SIGINT as ignored, and the tests need Ctrl-C to interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# No test may reach AWS, whatever this machine is logged in to.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-2",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

# Many tests load the same graphs.
sim.compile_for_cpu = functools.lru_cache(24)(sim.compile_for_cpu)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# These run first, in this order: a trained model while both processes are still small, and the
# longest files early, so that the two end together.
FIRST = "trained", "parity", "pages", "adapters", "serve_operation", "verify", "scripts", "device"
# `-m quick`: these take about a minute together.
QUICK = {"batching", "experts", "chat", "stops", "reasoning", "structured", "checkpoints"}
QUICK |= {"bad_input", "published", "replica_pool", "serve_clients", "serve_on_call", "text_files"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def subject(item):
        return item.path.stem.removeprefix("test_")

    items.sort(
        key=lambda item: FIRST.index(subject(item)) if subject(item) in FIRST else len(FIRST)
    )
    for item in items:
        if subject(item) in QUICK and not item.get_closest_marker("slow"):
            item.add_marker("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One for the whole run: the folders of its processes lie side by side."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["NEURON_MIXTRAL_CACHE"] = str(shared / "compile-cache")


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
def one_layer(tmp_path_factory):
    return models.random_model(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A random Mixtral with the real Mixtral tokenizer."""
    saved = models.random_model(tmp_path_factory.mktemp("talker"), vocab_size=32000, eos_token_id=2)
    models.add_mixtral_tokenizer(saved.path)
    return saved


@pytest.fixture(params=["torch", "sim", "eager"])
def backend(request, monkeypatch):
    if request.param == "neuron":
        request.getfixturevalue("sdk")
    if request.param == "eager":  # the code that runs on CUDA, here on the CPU
        monkeypatch.setattr(loader, "torch_runner", EagerRunner)
        return "torch"
    return request.param


@pytest.fixture(scope="session")
def sdk_environment(tmp_path_factory):
    return standins.install(tmp_path_factory.mktemp("sdk"))


@pytest.fixture
def sdk(sdk_environment, tmp_path_factory, monkeypatch):
    """The stand-in compiler and runtime. Gives a function that lists the compiles so far."""
    folder = tmp_path_factory.mktemp("runtime")
    calls = folder / "calls.jsonl"
    calls.touch()
    own = {
        # A copy, since a library can be started only once.
        "NEURON_MIXTRAL_LIBNRT": shutil.copy(sdk_environment["NEURON_MIXTRAL_LIBNRT"], folder),
        "STAND_IN_CALLS": calls,
        "NEURON_RT_EXEC_TIMEOUT": 60,
    }
    for name, value in (sdk_environment | own).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(libnrt, "_runtime", None)
    return lambda: [json.loads(line) for line in calls.read_text().splitlines()]
