"""Random adapters saved by PEFT, which is also the reference for their answers."""

import copy

import torch

from tests.models import Saved

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def random_adapter(base, folder, seed=0, spread=0.12, **config):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, **config})
    model = get_peft_model(copy.deepcopy(base.reference), config).eval()
    model.peft_config["default"].base_model_name_or_path = str(base.path)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, spread)
    model.save_pretrained(folder)
    return Saved(folder, model)
