"""Where each family and format keeps each of our tensors."""

from typing import NamedTuple


class Stored(NamedTuple):
    name: str  # may hold {layer}, and {expert} if each expert is a tensor of its own
    part: int = 0  # which of `parts` equal pieces along the output axis
    parts: int = 1
    adjacent_pairs: bool = False  # rotary pairs are neighbouring rows, not half a head apart


# A role, to the places where it may be. The first that a checkpoint has is used.
Names = dict[str, list[Stored]]


def _under(prefix: str, **roles: str | Stored | list[str | Stored]) -> Names:
    table: Names = {}
    for role, places in roles.items():
        listed = places if isinstance(places, list) else [places]
        stored = [Stored(place) if isinstance(place, str) else place for place in listed]
        table[role] = [place._replace(name=prefix + place.name) for place in stored]
    return table


HUB = _under(
    "", embedding="model.embed_tokens.weight", norm="model.norm.weight", head="lm_head.weight"
) | _under(
    "model.layers.{layer}.",
    attention_norm="input_layernorm.weight",
    q="self_attn.q_proj.weight",
    k="self_attn.k_proj.weight",
    v="self_attn.v_proj.weight",
    q_bias="self_attn.q_proj.bias",
    k_bias="self_attn.k_proj.bias",
    v_bias="self_attn.v_proj.bias",
    out="self_attn.o_proj.weight",
    ffn_norm="post_attention_layernorm.weight",
    # In order: classic Mixtral, transformers 5's fused Mixtral, Granite's two forms, dense.
    router=[
        "block_sparse_moe.gate.weight",
        "mlp.gate.weight",
        "block_sparse_moe.router.layer.weight",
        "block_sparse_moe.router.weight",
    ],
    gate=[
        "block_sparse_moe.experts.{expert}.w1.weight",
        Stored("mlp.experts.gate_up_proj", 0, 2),
        Stored("block_sparse_moe.input_linear.weight", 0, 2),
        Stored("block_sparse_moe.experts.gate_up_proj", 0, 2),
        "mlp.gate_proj.weight",
    ],
    up=[
        "block_sparse_moe.experts.{expert}.w3.weight",
        Stored("mlp.experts.gate_up_proj", 1, 2),
        Stored("block_sparse_moe.input_linear.weight", 1, 2),
        Stored("block_sparse_moe.experts.gate_up_proj", 1, 2),
        "mlp.up_proj.weight",
    ],
    down=[
        "block_sparse_moe.experts.{expert}.w2.weight",
        "mlp.experts.down_proj",
        "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.experts.down_proj",
        "mlp.down_proj.weight",
    ],
)
