"""How each family of language models differs from Llama. Biases are not listed: any in a checkpoint are used."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Variant:
    """One family's weight names and architectural options. The defaults are Llama's."""

    config_type: str  # the transformers config that supplies defaults
    translate_config: Callable[[dict[str, Any]], dict[str, Any]] = dict  # renames config keys for it

    # The names of the weights. Several names in one field are fused into one matmul.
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
    head_norms: tuple[str, ...] = ()  # QK-norm, applied to each query head and each key head
    branch_norms: tuple[str, ...] = ()  # applied to the outputs of attention and the MLP, before the residual add

    qkv_grouped: bool = False  # the fused weight is ordered by KV head: its query heads, its key, its value
    rope_interleaved: bool = False  # RoPE rotates dimension 2i with 2i + 1, instead of i with i + pairs
    mrope_sections: tuple[int, ...] = ()  # the default mrope_section: how many pairs use time, row and column
    has_mla_and_moe: bool = False  # DeepSeek-V3's multi-head latent attention and mixture of experts


def _from_chatglm(config: dict[str, Any]) -> dict[str, Any]:
    """Translates ChatGLM's config keys to those of transformers' GLM."""
    kv_heads_key = "multi_query_group_num" if config.get("multi_query_attention") else "num_attention_heads"
    names = {
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_hidden_layers": "num_layers",
        "intermediate_size": "ffn_hidden_size",
        "num_key_value_heads": kv_heads_key,
        "head_dim": "kv_channels",
        "vocab_size": "padded_vocab_size",
        "max_position_embeddings": "seq_length",
        "rms_norm_eps": "layernorm_epsilon",
    }
    translated = {standard: config[chatglm] for standard, chatglm in names.items()}
    return translated | {"rope_theta": 10000.0 * config.get("rope_ratio", 1)}


_GLM = Variant("glm", gate_up=("mlp.gate_up_proj",), rope_interleaved=True)
_GLM4 = replace(_GLM, config_type="glm4", branch_norms=("post_self_attn_layernorm", "post_mlp_layernorm"))

VARIANTS = {
    "llama": Variant("llama"),
    "qwen2": Variant("qwen2"),
    "qwen3": Variant("qwen3", head_norms=("self_attn.q_norm", "self_attn.k_norm")),
    "qwen2_vl": Variant("qwen2_vl_text", mrope_sections=(16, 24, 24)),
    "glm": _GLM,
    "chatglm": replace(
        _GLM,
        translate_config=_from_chatglm,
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
    "glm4v": replace(_GLM4, config_type="glm4v_text", mrope_sections=(8, 12, 12)),
    "deepseek_v3": Variant("deepseek_v3", has_mla_and_moe=True),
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
