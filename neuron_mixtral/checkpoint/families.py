"""Each family's config.json, as transformers 4 or 5 writes it, read into a `ModelConfig`."""

from collections.abc import Callable, Mapping
from typing import Any

from neuron_mixtral.checkpoint.schemes import read_scheme
from neuron_mixtral.core import validation
from neuron_mixtral.core.config import ModelConfig, RopeScaling
from neuron_mixtral.errors import CheckpointError

Raw = Mapping[str, Any]

# What transformers assumes for a key that is absent. It differs by family, and a wrong guess
# would give wrong text silently.
_DEFAULTS: dict[str, Raw] = {
    "mixtral": {
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 1.0},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "llama": {},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    "qwen": {"seq_length": 8192, "use_dynamic_ntk": True, "use_logn_attn": True},
}
# Our keys, and what the first Qwen has called them.
_QWEN_KEYS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "intermediate_size": "ffn_hidden_size",
    "max_position_embeddings": "n_positions",
    "head_dim": "kv_channels",
    "rms_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
# Our keys, and those of Mistral's params.json.
_NATIVE_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "head_dim": "head_dim",
    "rms_norm_eps": "norm_eps",
    "sliding_window": "sliding_window",
    "max_position_embeddings": "max_seq_len",
}


def read_config(raw: Raw) -> ModelConfig:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise CheckpointError(
            f"model_type {validation.brief(family)} is not supported; "
            f"the supported ones are {', '.join(_DEFAULTS)}"
        )
    if family == "qwen":
        raw = {**raw, **{ours: raw[old] for ours, old in _QWEN_KEYS.items() if old in raw}}
    if family == "mixtral" and "num_experts" in raw:  # transformers 5 takes this name too
        raw = {**raw, "num_local_experts": raw["num_experts"]}
    raw = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, **_DEFAULTS[family], **raw}
    _refuse_unsupported(raw)

    def count(key: str, default: int | None = None) -> int:
        return _field(raw, key, default, validation.integer, 1)

    def scalar(key: str) -> float:
        return _field(raw, key, 1.0, validation.number, 1e-30)

    hidden, heads = count("hidden_size"), count("num_attention_heads")
    head_dim = count("head_dim", hidden // heads)
    is_sparse, is_granite = "num_local_experts" in _DEFAULTS[family], family == "granitemoe"
    is_first_qwen = family == "qwen"
    rescales = is_first_qwen and (raw["use_dynamic_ntk"] or raw["use_logn_attn"])
    theta, scaling = _rope(raw)
    scheme = read_scheme(raw)
    pad_id = _field(raw, "pad_token_id", -1, validation.integer, -1)
    return ModelConfig(
        family=family,
        vocab_size=count("vocab_size"),
        hidden_size=hidden,
        layers=count("num_hidden_layers"),
        heads=heads,
        kv_heads=count("num_key_value_heads", heads),
        head_dim=head_dim,
        ffn_size=count("intermediate_size") // (2 if is_first_qwen else 1),  # it counts both halves
        experts=count("num_local_experts") if is_sparse else 1,
        experts_per_token=count("num_experts_per_tok") if is_sparse else 1,
        norm_eps=_field(raw, "rms_norm_eps", None, validation.number, 0),
        sliding_window=count("sliding_window") if _has_window(raw) else None,
        qkv_bias=family in ("qwen", "qwen2"),
        attention_scale=scalar("attention_multiplier") if is_granite else head_dim**-0.5,
        embedding_scale=scalar("embedding_multiplier") if is_granite else 1.0,
        residual_scale=scalar("residual_multiplier") if is_granite else 1.0,
        logit_scale=1 / scalar("logits_scaling") if is_granite else 1.0,
        four_bits=scheme.four_bits if scheme else None,
        rope_theta=theta,
        rope_scaling=scaling,
        tied_embeddings=_field(raw, "tie_word_embeddings", False, validation.boolean),
        trained_positions=_field(raw, "max_position_embeddings", 0, validation.integer, 0) or None,
        position_limit=count("seq_length") if rescales else None,
        eos_token_ids=eos_ids(raw),
        pad_token_id=pad_id if pad_id >= 0 else None,
    )


def read_native_config(params: Raw) -> ModelConfig:
    """From Mistral's params.json."""
    raw = {ours: params.get(theirs) for ours, theirs in _NATIVE_KEYS.items()}
    experts = params.get("moe") or {}
    if not isinstance(experts, Mapping):
        raise CheckpointError(f"moe in params.json is not an object: {validation.brief(experts)}")
    for key in ("use_scaled_rope", "yarn", "vision_encoder", "lora", "quantization"):
        if params.get(key):
            raise CheckpointError(f"{key} in params.json is not supported")
    return read_config(
        {
            **raw,
            "model_type": "mixtral" if experts else "mistral",
            "num_local_experts": experts.get("num_experts"),
            "num_experts_per_tok": experts.get("num_experts_per_tok"),
            # The first releases state none: only Mistral-7B-v0.1 has a window, and it has 1e4.
            "rope_theta": params.get("rope_theta") or (1e4 if raw["sliding_window"] else 1e6),
            "eos_token_id": 2,
        }
    )


def eos_ids(raw: Raw) -> tuple[int, ...]:
    value = raw.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    return tuple(validation.integer(CheckpointError, "eos_token_id", id_, 0) for id_ in ids)


def _field(raw: Raw, key: str, default: Any, rule: Callable[..., Any], *bounds: float) -> Any:
    """A null value counts as absent."""
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise CheckpointError(f"the config has no {key}")
    return rule(CheckpointError, f"the config's {key}", value, *bounds)


def _has_window(raw: Raw) -> bool:
    family, kinds = raw["model_type"], raw.get("layer_types")
    is_set = raw.get("sliding_window") is not None
    if family == "qwen2":
        is_set = is_set and bool(raw.get("use_sliding_window"))
    elif is_set and family not in ("mixtral", "mistral"):
        _refuse_stray_window(raw)
        is_set = False
    if kinds is None:
        if family != "qwen2" or not is_set:
            return is_set
        first = _field(raw, "max_window_layers", None, validation.integer, 0)
        if 0 < first < _field(raw, "num_hidden_layers", None, validation.integer, 1):
            raise CheckpointError(
                "use_sliding_window on only some of the layers (max_window_layers) is not supported"
            )
        return first == 0
    # Mistral, which transformers then reads as Ministral, and Qwen2 obey the list. In the other
    # families it has to agree with the window.
    allowed = {"sliding_attention": True} if is_set else {}
    if not is_set or family != "mixtral":
        allowed["full_attention"] = False
    for kind, has_window in allowed.items():
        if isinstance(kinds, list) and kinds and all(each == kind for each in kinds):
            return has_window
    raise CheckpointError(
        f"the config's layer_types must be all {' or all '.join(allowed)}; a window on only some "
        "of the layers is not supported"
    )


def _refuse_stray_window(raw: Raw) -> None:
    """In a family with no window, transformers' cache obeys this key and its mask does not."""
    window = _field(raw, "sliding_window", None, validation.integer, 0)
    if 0 < window < _field(raw, "max_position_embeddings", 2048, validation.integer, 0):
        raise CheckpointError(
            f"the config's sliding_window is not supported for {raw['model_type']}; remove it, "
            "and use the sliding_window option if the model needs one"
        )


def _refuse_unsupported(raw: Raw) -> None:
    supported: dict[str, tuple[Any, ...]] = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
        "rotary_pct": (1,),
        "no_bias": (True,),
        "scale_attn_weights": (True,),
        "is_causal": (True,),
        "is_encoder_decoder": (False,),
        "attention_chunk_size": (),
        "per_layer_config": ({},),
        # These send transformers to other files.
        "configuration_files": (),
        "transformers_weights": (),
    }
    for key, values in supported.items():
        if raw.get(key) is not None and raw[key] not in values:
            raise CheckpointError(
                f"the config's {key} = {validation.brief(raw[key])} is not supported"
            )


def _rope(raw: Raw) -> tuple[float, RopeScaling | None]:
    for key in ("rope_scaling", "rope_parameters"):
        given = raw.get(key) or {}
        if not isinstance(given, Mapping) or any(isinstance(v, Mapping) for v in given.values()):
            raise CheckpointError(
                f"the config's {key} must be one object for all layers, not "
                f"{validation.brief(given)}"
            )
    parameters = raw.get("rope_parameters") or {}
    nested = raw.get("rope_scaling") or parameters
    _refuse_unsupported(nested)
    rope = {"rope_theta": raw["rope_theta"], **nested}
    if parameters.get("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
        raise CheckpointError(
            "the config has both rope_scaling and rope_parameters, and transformers would drop "
            "the rope_theta of the second; put all of it in rope_parameters"
        )
    if raw.get(key := "original_max_position_embeddings") is not None:
        rope[key] = raw[key]

    def positive(key: str) -> float:
        return _field(rope, key, None, validation.number, 1e-6)

    kind = nested.get("rope_type") or nested.get("type") or "default"
    if kind == "default":
        scaling = None
    elif kind == "linear":
        scaling = RopeScaling(kind, positive("factor"))
    elif kind == "llama3":
        scaling = RopeScaling(
            kind,
            positive("factor"),
            positive("low_freq_factor"),
            positive("high_freq_factor"),
            int(positive("original_max_position_embeddings")),
        )
    else:
        raise CheckpointError(
            f"rotary scaling {validation.brief(kind)} is not supported; linear and llama3 are"
        )
    return positive("rope_theta"), scaling
