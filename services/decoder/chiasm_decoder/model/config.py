"""Reads the language model's architecture from config.json, and rejects what the decoder does not support."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from chiasm.errors import StartupError
from chiasm.models.checkpoint import Checkpoint
from chiasm_decoder.model.variants import VARIANTS, Variant

# Within the checkpoint's context, these RoPE scalings give the same frequencies at every sequence length.
_ROPE_SCALINGS = ("linear", "dynamic", "yarn", "llama3")
_IGNORED_KEYS = {"model_type", "vision_config", "auto_map"}


@dataclass(frozen=True)
class ModelConfig:
    """The sizes of a language model, before any tensor-parallel split."""

    variant: Variant
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context: int  # the longest supported sequence, in tokens
    context_reason: str  # why `context` is less than the checkpoint claims, or empty
    norm_eps: float
    tie_word_embeddings: bool
    rope_frequencies: Tensor  # [pairs]: the inverse frequency of each pair of rotated dimensions
    rope_scale: float  # multiplies cos and sin
    rope_axes: Tensor  # [pairs]: the M-RoPE position that each pair uses: 0 for time, 1 for row, 2 for column
    hf_config: Any  # transformers' config object, for the fields that only one family reads


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    """Reads a checkpoint's text config with transformers' defaults. Raises StartupError if it is unsupported."""
    text_config = {
        key: copy.deepcopy(value) for key, value in checkpoint.text_config.items() if key not in _IGNORED_KEYS
    }
    language = checkpoint.family.language or checkpoint.text_config.get("model_type", "llama")
    if language not in VARIANTS:
        raise StartupError(f"{checkpoint.name} has a {language!r} language model, which is not supported.")
    variant = VARIANTS[language]
    try:
        config: Any = AutoConfig.for_model(variant.config_type, **variant.translate_config(text_config))
    except Exception as error:  # transformers validates with many kinds of exception
        raise StartupError(f"The config.json of {checkpoint.name} is not valid: {error}") from error
    if config.hidden_act != "silu":
        raise StartupError(f"{checkpoint.name} uses the activation {config.hidden_act!r}, which is not supported.")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise StartupError(f"{checkpoint.name} uses sliding-window attention, which is not supported.")
    if variant.has_mla_and_moe:
        scoring, frequency = text_config.get("scoring_func", "sigmoid"), text_config.get("moe_layer_freq", 1)
        if scoring != "sigmoid" or frequency != 1:
            raise StartupError(
                f"{checkpoint.name} uses expert routing that is not supported: "
                "scoring_func must be sigmoid, and moe_layer_freq must be 1."
            )

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rope_parameters(checkpoint.name, config, head_dim)
    if variant.mrope_sections:
        sections = config.rope_parameters.get("mrope_section", variant.mrope_sections)
    else:
        sections = [len(frequencies)]
    if sum(sections) != len(frequencies):
        raise StartupError(f"The mrope_section of {checkpoint.name} must add up to {len(frequencies)}.")
    context, context_reason = _max_context(config, text_config)
    return ModelConfig(
        variant=variant,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        context=context,
        context_reason=context_reason,
        norm_eps=float(config.rms_norm_eps),
        tie_word_embeddings=any(each.get("tie_word_embeddings") for each in (text_config, checkpoint.config)),
        rope_frequencies=frequencies,
        rope_scale=scale,
        rope_axes=torch.repeat_interleave(torch.tensor(sections)) % 3,
        hf_config=config,
    )


def require_divisible(config: ModelConfig, ranks: int) -> None:
    """Raises StartupError unless the model can be split over `ranks`.

    There may be fewer KV heads than ranks, in which case each KV head is replicated on several.
    """

    def fits(size: int) -> bool:
        kv_heads_fit = config.kv_heads % size == 0 or size % config.kv_heads == 0
        return kv_heads_fit and config.heads % size == 0 and config.mlp_size % size == 0

    if not fits(ranks):
        valid_sizes = ", ".join(str(size) for size in range(1, 65) if fits(size))
        raise StartupError(
            f"--tensor-parallel-size {ranks} does not divide this model's {config.heads} heads, {config.kv_heads} KV "
            f"heads and MLP size of {config.mlp_size}. Valid sizes: {valid_sizes}."
        )


def _max_context(config: Any, text_config: dict[str, Any]) -> tuple[int, str]:
    """Returns the longest supported context and, if that is less than the config claims, the reason."""
    context, rope = config.max_position_embeddings, config.rope_parameters
    if rope["rope_type"] == "yarn":  # model authors who add YaRN leave max_position_embeddings unchanged
        context = max(context, int(rope.get("original_max_position_embeddings", context) * (rope.get("factor") or 1)))
    if chunks := text_config.get("dual_chunk_attention_config"):
        unchunked = min(chunks.get(key) or context for key in ("chunk_size", "original_max_position_embeddings"))
        if unchunked < context:
            return unchunked, "beyond that it needs dual-chunk attention, which is not supported"
    return context, ""


def _rope_parameters(name: str, config: Any, head_dim: int) -> tuple[Tensor, float]:
    """Returns RoPE's inverse frequencies, [pairs], and the factor for its cos and sin."""
    kind = config.rope_parameters["rope_type"]
    if kind in _ROPE_SCALINGS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
        return frequencies, scale
    if kind != "default":
        raise StartupError(f"{name} uses the RoPE scaling {kind!r}, which is not supported.")
    rotary_dim = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    return 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim), 1.0
