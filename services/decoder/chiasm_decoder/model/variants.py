"""How each family differs from Llama. Biases are not listed: they are used wherever a checkpoint has them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Variant:
    config_type: str  # the transformers config that supplies defaults
    translate: Callable[[dict[str, Any]], dict[str, Any]] = dict  # from the checkpoint's config to that one's

    # The names of the weights. Several names in one field are stacked into one product.
    layers: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    head_norms: tuple[str, ...] = ()  # on each head of the queries, and of the keys
    branch_norms: tuple[str, ...] = ()  # on what attention, and the MLP, add to the residual

    qkv_grouped: bool = False  # rows come by KV head: its queries, its key, its value
    rope_interleaved: bool = False  # dimension 2i turns with 2i + 1, and not i with i + pairs
    rope_sections: tuple[int, ...] = ()  # M-RoPE, unless the config differs: the pairs that follow time, row, column
    is_deepseek: bool = False  # latent attention and experts


def _from_chatglm(config: dict[str, Any]) -> dict[str, Any]:
    names = {
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_hidden_layers": "num_layers",
        "intermediate_size": "ffn_hidden_size",
        "num_key_value_heads": "multi_query_group_num"
        if config.get("multi_query_attention")
        else "num_attention_heads",
        "head_dim": "kv_channels",
        "vocab_size": "padded_vocab_size",
        "max_position_embeddings": "seq_length",
        "rms_norm_eps": "layernorm_epsilon",
    }
    return {ours: config[theirs] for ours, theirs in names.items()} | {
        "rope_theta": 10000.0 * config.get("rope_ratio", 1)
    }


_GLM = Variant("glm", gate_up=("mlp.gate_up_proj",), rope_interleaved=True)
_GLM4 = replace(_GLM, config_type="glm4", branch_norms=("post_self_attn_layernorm", "post_mlp_layernorm"))

VARIANTS = {
    "llama": Variant("llama"),
    "qwen2": Variant("qwen2"),
    "qwen3": Variant("qwen3", head_norms=("self_attn.q_norm", "self_attn.k_norm")),
    "qwen2_vl": Variant("qwen2_vl_text", rope_sections=(16, 24, 24)),
    "glm": _GLM,
    "chatglm": replace(
        _GLM,
        translate=_from_chatglm,
        layers="encoder.layers",
        final_norm="encoder.final_layernorm",
        head="transformer.output_layer",
        embedding="embedding.word_embeddings",
        qkv=("self_attention.query_key_value",),
        attention_out="self_attention.dense",
        gate_up=("mlp.dense_h_to_4h",),
        down="mlp.dense_4h_to_h",
    ),
    "glm4": _GLM4,
    "glm4v": replace(_GLM4, config_type="glm4v_text", rope_sections=(8, 12, 12)),
    "deepseek_v3": Variant("deepseek_v3", is_deepseek=True),
    "internlm2": Variant(
        "llama",
        head="output",
        embedding="tok_embeddings",
        attention_norm="attention_norm",
        qkv=("attention.wqkv",),
        attention_out="attention.wo",
        mlp_norm="ffn_norm",
        gate_up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        qkv_grouped=True,
    ),
}
