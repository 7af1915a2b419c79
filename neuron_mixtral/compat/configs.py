"""transformers-neuronx's options. Each is honoured, refused, or warned of as tuning only."""

import warnings
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.core.settings import DTYPES
from neuron_mixtral.errors import SettingsError

_TUNING = {
    *("attention_layout", "collectives_layout", "cache_layout", "group_query_attention"),
    *("sequence_parallel_norm", "sequence_parallel_norm_threshold", "shard_over_sequence"),
    *("duplicate_q_weight_sos", "on_device_embedding", "compilation_worker_count"),
    *("fuse_qkv", "fuse_mlp", "fused_rmsnorm_qkv", "fused_rmsnorm_mlp", "bf16_rms_norm"),
    *("qkv_tiling", "weight_tiling", "attn_output_transposed", "mlp_out_weight_transpose"),
    *("mlp_in_weight_tiling_permute_order", "mlp_out_weight_tiling_permute_order"),
}
# These would change results, so only their defaults are accepted.
_FIXED = {
    **dict.fromkeys(("sparse_attn", "kv_cache_quant", "on_device_generation", "all_reduce_dtype")),
    **dict.fromkeys(("log_softmax_scores", "output_all_logits"), False),
    **dict.fromkeys(("is_eagle_target", "is_eagle_draft"), False),
    "has_pre_attention_norm": True,
}


class GQA(Enum):
    """Values of `group_query_attention`. They chose how heads were split, never the answer."""

    SHARD_OVER_HEADS = "shard-over-heads"
    SHARD_OVER_BATCH = "shard-over-batch"
    REPLICATED_HEADS = "replicated-heads"
    ALL_GATHER_HEADS = "all-gather-heads"


class Layout(Enum):
    """Values of the `*_layout` options: the order of the hidden, sequence and batch axes."""

    HSB = "HSB"
    BSH = "BSH"
    SBH = "SBH"


def sort_options(
    given: Mapping[str, Any], tuning: Collection[str], fixed: Mapping[str, Any]
) -> None:
    for name, value in given.items():
        if name in tuning:
            if value is not None and value is not False:
                message = f"{name} only tuned transformers-neuronx, and has no effect here"
                warnings.warn(message, stacklevel=3)
        elif name not in fixed:
            raise SettingsError(f"unknown option {name!r}")
        elif value != fixed[name]:
            raise SettingsError(
                f"{name}={validation.brief(value)} would change the results, and is not supported"
            )


class ContinuousBatchingConfig:
    def __init__(
        self,
        *,
        batch_size_for_shared_caches: int | None = None,
        max_num_seqs: int | None = None,
        **others: Any,
    ) -> None:
        tuning = "max_model_len", "optimized_paged_attention"
        sort_options(others, tuning, {"enable_chunked_prefill": False})
        slots = batch_size_for_shared_caches if max_num_seqs is None else max_num_seqs
        slots = validation.integer(SettingsError, "batch_size_for_shared_caches", slots, 1)
        if batch_size_for_shared_caches not in (None, slots):
            raise SettingsError("max_num_seqs and batch_size_for_shared_caches disagree")
        self.batch_size_for_shared_caches = self.max_num_seqs = slots


class QuantizationConfig:
    """Per-channel int8 weights, which is the one kind that is supported."""

    def __init__(
        self, quant_dtype: str = "s8", dequant_dtype: str | None = None, **others: Any
    ) -> None:
        fixed = {"quantize_method": "vector_dynamic", "quantize_attn": True, "no_quantize_list": []}
        sort_options({"quant_dtype": quant_dtype, **others}, (), {"quant_dtype": "s8", **fixed})
        self.quant_dtype, self.dequant_dtype = quant_dtype, dequant_dtype


class NeuronConfig:
    def __init__(
        self,
        *,
        continuous_batching: ContinuousBatchingConfig | None = None,
        quant: QuantizationConfig | None = None,
        padding_side: str = "left",
        cast_logits_dtype: str = "float32",
        use_2d_cache_ids: bool = False,
        lhs_aligned: bool = False,
        **others: Any,
    ) -> None:
        sort_options(others, _TUNING, _FIXED)
        if not isinstance(continuous_batching, ContinuousBatchingConfig | None):
            raise SettingsError("continuous_batching must be our ContinuousBatchingConfig")
        if not isinstance(quant, QuantizationConfig | None):
            raise SettingsError("quant must be our QuantizationConfig")
        validation.choice(SettingsError, "padding_side", padding_side, ("left", "right"))
        validation.choice(SettingsError, "cast_logits_dtype", cast_logits_dtype, DTYPES)
        is_right = continuous_batching or use_2d_cache_ids or lhs_aligned
        self.continuous_batching, self.quant = continuous_batching, quant
        self.padding_side = "right" if is_right else padding_side
        self.cast_logits_dtype = cast_logits_dtype
