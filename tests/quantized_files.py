"""Writes a saved model as AWQ, GPTQ, compressed-tensors or FP8, from the formats' descriptions.

Each writer takes a matrix [N, K], and gives its tensors and the values that they stand for.
"""

import json
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests import models


def words(fields, bits):
    """Each row's fields, filling 32-bit words from their low bits."""
    stream = (fields.numpy().astype(np.uint8)[..., None] >> np.arange(bits) & 1).astype(np.uint8)
    packed = np.packbits(stream.reshape(len(fields), -1), axis=-1, bitorder="little")
    packed = np.pad(packed, ((0, 0), (0, -packed.shape[1] % 4)))
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


@dataclass
class Integers:
    bits: int = 4
    group: int = 32
    act_order: bool = False
    symmetric: bool = False
    scale_type = torch.float16

    def rounded(self, weight):
        """q [N, K]; zeros and scales [N, groups]; each input's group; and their values."""
        inputs, top = weight.shape[1], 2**self.bits - 1
        groups = torch.arange(inputs) // (inputs if self.group == -1 else self.group)
        groups = groups[torch.randperm(inputs)] if self.act_order else groups
        peaks = [weight[:, groups == g].abs().amax(-1) for g in groups.unique()]
        scale = (torch.stack(peaks, dim=1) * 2 / top).to(self.scale_type)
        zero = 2 ** (self.bits - 1) + torch.randint(-1, 2, scale.shape) * (not self.symmetric)
        q = ((weight / scale[:, groups]).round() + zero[:, groups]).clamp(0, top)
        return q, zero, scale, groups.int(), (q - zero[:, groups]) * scale[:, groups].float()


class Awq(Integers):
    def config(self):
        return {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": self.group}

    def write(self, weight):
        q, zero, scale, _, values = self.rounded(weight)
        order = torch.arange(len(q)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        qweight, qzeros = (words(each[order].T, 4) for each in (q, zero))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, values


class Gptq(Integers):
    version, lowered = "gptq", 1

    def config(self):
        own = {"bits": self.bits, "group_size": self.group, "desc_act": self.act_order}
        return {"quant_method": "gptq", "checkpoint_format": self.version, **own}

    def write(self, weight):
        q, zero, scale, groups, values = self.rounded(weight)
        packed = {
            "qweight": words(q, self.bits).T,
            "qzeros": words(zero.T - self.lowered, self.bits),
        }
        return packed | {"scales": scale.T, "g_idx": groups, "bias": torch.zeros(len(q))}, values


class GptqV2(Gptq):
    version, lowered = "gptq_v2", 0


def compressed_config(format_, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format_, "config_groups": groups}


class Packed(Integers):
    scale_type = torch.float32

    def config(self):
        grouped = {"strategy": "group", "group_size": self.group}
        return compressed_config(
            "pack-quantized",
            num_bits=self.bits,
            symmetric=self.symmetric,
            actorder="group" if self.act_order else None,
            **({"strategy": "channel"} if self.group == -1 else grouped),
        )

    def write(self, weight):
        q, zero, scale, groups, values = self.rounded(weight)
        parts = {"packed": words(q, self.bits), "scale": scale, "shape": torch.tensor(q.shape)}
        parts |= {} if self.symmetric else {"zero_point": words(zero.T, self.bits).T}
        parts |= {"g_idx": groups} if self.act_order else {}
        return {f"weight_{name}": part for name, part in parts.items()}, values


@dataclass
class Fp8:
    by: str  # "tensor", "channel" or "block"

    def config(self):
        if self.by == "channel":
            return compressed_config("float-quantized", num_bits=8, type="float", strategy=self.by)
        return {
            "quant_method": "fp8",
            "weight_block_size": [32, 64] if self.by == "block" else None,
        }

    def write(self, weight):
        rows, columns = {"tensor": weight.shape, "channel": (1, 512), "block": (32, 64)}[self.by]
        scale = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)
        scale = scale[0] / 448
        each = torch.kron(scale, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
        narrow = (weight / each).to(torch.float8_e4m3fn)
        name = "weight_scale_inv" if self.by == "block" else "weight_scale"
        parts = {"weight": narrow, name: scale.squeeze() if self.by == "tensor" else scale}
        return parts | {"input_scale": torch.ones(())}, narrow.float() * each


def write_quantized(source, folder, writer, edit=None):
    """Quantise the matrices of each layer but its router. Gives the values that they stand for."""
    torch.manual_seed(0)
    floats, stored = load_file(source / "model.safetensors"), {}
    for name, tensor in floats.items():
        is_kept = tensor.dim() == 1 or name.endswith(".gate.weight")
        if is_kept or not any(mark in name for mark in (".layers.", ".h.")):
            stored[name] = tensor
            continue
        parts, floats[name] = writer.write(tensor)
        stored |= {name.removesuffix("weight") + k: v.contiguous() for k, v in parts.items()}
    stored |= {name: tensor for name, tensor in floats.items() if name.endswith(".bias")}
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = writer.config()
    if edit:
        edit(stored, config["quantization_config"])
    save_file(stored, models.config_only(folder, config) / "model.safetensors")
    return floats


def quantized(saved, folder, writer, edit=None):
    """The checkpoint, with transformers' model of the same values as its reference."""
    floats = write_quantized(saved.path, folder / "quantized", writer, edit)
    plain = models.config_only(
        folder / "plain", json.loads((saved.path / "config.json").read_text())
    )
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    return models.Saved(folder / "quantized", models.trained_model(plain).reference)
