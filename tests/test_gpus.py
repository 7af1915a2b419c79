"""Layers spread over several GPUs, which are played by labels on the CPU's tensors."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from neuron_mixtral import NeuronMixtralError
from neuron_mixtral.compat.steps import Stepper
from neuron_mixtral.core.options import Options
from neuron_mixtral.core.step import Row
from neuron_mixtral.loading import loader
from tests import models

CPU = torch.device("cpu")


def home(tensor):
    return getattr(tensor, "home", CPU)


class Gpus(TorchFunctionMode):
    """Refuses what CUDA would: an operation on tensors of two devices, or NumPy on a GPU's."""

    def __init__(self):
        super().__init__()
        self.products = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if function == torch.Tensor.device.__get__:
            return home(args[0])
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        homes = {home(each) for each in tensors if each.dim() or home(each) != CPU}
        assert len(homes) < 2, f"{name} has tensors on {homes}"
        target = next(iter(homes), CPU)
        assert name != "numpy" or target == CPU
        if name == "cpu" or (name == "to" and isinstance(args[-1], torch.device)):
            result, target = args[0].clone(), args[-1] if name == "to" else CPU
        else:
            if kwargs.get("device") is not None:
                target, kwargs["device"] = torch.device(kwargs["device"]), CPU
            result = function(*args, **kwargs)
        self.products[str(target)] += name == "einsum"
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                each.home = target
        return result


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    shape = models.IN_GROUPS | {"num_hidden_layers": 3}
    return models.random_model(tmp_path_factory.mktemp("deep"), **shape)


def load(saved, monkeypatch, device, free=(2**30,) * 4, **options):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu.index or 0], 0))
    sizes = {"batch_size": 2, "max_length": 32, "dtype": "float32"}
    return loader.load(saved.path, Options(backend="torch", device=device, **sizes, **options))


@pytest.mark.parametrize(
    ("device", "quantize"),
    [("cuda", None), ("cuda:0,cuda:1", "int4"), ("cuda:2, cuda:0,cuda:1", None)],
)
def test_every_gpu_works_and_the_answer_is_transformers(deep, monkeypatch, device, quantize):
    reference, [prompt] = models.rounded(deep, quantize), models.prompts(10)
    with Gpus() as gpus:
        stepper = Stepper(load(deep, monkeypatch, device, quantize=quantize))
        stepper.logits([Row(0, 0, prompt[:-1])], [0])
        [found] = stepper.logits([Row(0, 9, prompt[-1:])], [0])
    assert found == pytest.approx(reference.logits(prompt)[-1].numpy(), abs=1e-3)
    assert set(+gpus.products) == set(device.replace(" ", "").split(","))


def test_each_gpu_needs_room_for_its_own_share_only(deep, monkeypatch):
    whole = (deep.path / "model.safetensors").stat().st_size
    with Gpus():
        load(deep, monkeypatch, "cuda:0,cuda:1", (whole * 0.9, whole * 0.5))
        with pytest.raises(NeuronMixtralError, match="but cuda:1 has"):
            load(deep, monkeypatch, "cuda:0,cuda:1", (whole * 9, whole * 0.3))


@pytest.mark.parametrize(
    ("device", "message"),
    [
        *(
            (each, "different GPUs such as")
            for each in ("cuda:0,cuda:0", "cpu,cuda:0", "cuda,cuda:1")
        ),
        ("cuda:0,", "different GPUs such as"),
        ("cuda:0,cuda:1,cuda:2,cuda:3", "names 4 GPUs, but the model has 3 layers"),
    ],
)
def test_a_bad_list_is_refused(deep, monkeypatch, device, message):
    with Gpus(), pytest.raises(NeuronMixtralError, match=message):
        load(deep, monkeypatch, device)
