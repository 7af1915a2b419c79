"""Each family's config.json, as transformers 4 or 5 writes it, read into a `ModelConfig`."""

from collections.abc import Callable, Mapping
from typing import Any

from neuron_mixtral import validation
from neuron_mixtral.config import ModelConfig, RopeScaling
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
}
_WINDOWED = ("mixtral", "mistral")


def read_config(raw: Raw) -> ModelConfig:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise CheckpointError(
            f"model_type {validation.brief(family)} is not supported; "
            f"the supported ones are {', '.join(_DEFAULTS)}"
        )
    raw = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, **_DEFAULTS[family], **raw}
    _refuse_unsupported(raw)

    def count(key: str, default: int | None = None) -> int:
        return _field(raw, key, default, validation.integer, 1)

    def scalar(key: str) -> float:
        return _field(raw, key, 1.0, validation.number, 1e-30)

    hidden, heads = count("hidden_size"), count("num_attention_heads")
    head_dim = count("head_dim", hidden // heads)
    is_sparse, is_granite = "num_local_experts" in _DEFAULTS[family], family == "granitemoe"
    has_window = family in _WINDOWED and raw.get("sliding_window") is not None
    theta, scaling = _rope(raw)
    pad_id = _field(raw, "pad_token_id", -1, validation.integer, -1)
    return ModelConfig(
        family=family,
        vocab_size=count("vocab_size"),
        hidden_size=hidden,
        layers=count("num_hidden_layers"),
        heads=heads,
        kv_heads=count("num_key_value_heads", heads),
        head_dim=head_dim,
        ffn_size=count("intermediate_size"),
        experts=count("num_local_experts") if is_sparse else 1,
        experts_per_token=count("num_experts_per_tok") if is_sparse else 1,
        norm_eps=_field(raw, "rms_norm_eps", None, validation.number, 0),
        sliding_window=count("sliding_window") if has_window else None,
        attention_scale=scalar("attention_multiplier") if is_granite else head_dim**-0.5,
        embedding_scale=scalar("embedding_multiplier") if is_granite else 1.0,
        residual_scale=scalar("residual_multiplier") if is_granite else 1.0,
        logit_scale=1 / scalar("logits_scaling") if is_granite else 1.0,
        rope_theta=theta,
        rope_scaling=scaling,
        tied_embeddings=_field(raw, "tie_word_embeddings", False, validation.boolean),
        trained_positions=_field(raw, "max_position_embeddings", 0, validation.integer, 0) or None,
        eos_token_ids=eos_ids(raw),
        pad_token_id=pad_id if pad_id >= 0 else None,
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


def _refuse_unsupported(raw: Raw) -> None:
    supported = {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
        "quantization_config": (),
    }
    for key, values in supported.items():
        if raw.get(key) is not None and raw[key] not in values:
            raise CheckpointError(
                f"the config's {key} = {validation.brief(raw[key])} is not supported"
            )


def _rope(raw: Raw) -> tuple[float, RopeScaling | None]:
    nested = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(nested, Mapping):
        raise CheckpointError(f"the config's rotary settings are not an object: {nested!r}")
    _refuse_unsupported(nested)
    rope = {"rope_theta": raw["rope_theta"], **(raw.get("rope_parameters") or {}), **nested}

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
