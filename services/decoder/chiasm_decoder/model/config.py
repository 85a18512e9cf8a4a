"""The sizes of a checkpoint's language model. What the decoder cannot compute is refused here."""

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

# Within the checkpoint's context, these give the same frequencies at every length.
_ROPE_SCALINGS = ("linear", "dynamic", "yarn", "llama3")
_NOT_THE_MODELS = {"model_type", "vision_config", "auto_map"}


@dataclass(frozen=True)
class ModelConfig:
    variant: Variant
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    context_reason: str  # if it is less than the checkpoint claims
    norm_eps: float
    ties_embeddings: bool
    rope_frequencies: Tensor  # [pairs]
    rope_scale: float
    rope_axes: Tensor  # [pairs]: whether each follows time, row or column
    published: Any  # transformers' config, for what only one family reads


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    given = {key: copy.deepcopy(value) for key, value in checkpoint.text_config.items() if key not in _NOT_THE_MODELS}
    language = checkpoint.family.language or checkpoint.text_config.get("model_type", "llama")
    if language not in VARIANTS:
        raise StartupError(f"{checkpoint.name} has a {language!r} language model, which is not supported.")
    variant = VARIANTS[language]
    try:
        config: Any = AutoConfig.for_model(variant.config_type, **variant.translate(given))
    except Exception as error:  # transformers validates with many kinds of exception
        raise StartupError(f"The config.json of {checkpoint.name} is not valid: {error}") from error
    if config.hidden_act != "silu":
        raise StartupError(f"{checkpoint.name} uses the activation {config.hidden_act!r}, which is not supported.")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise StartupError(f"{checkpoint.name} uses sliding-window attention, which is not supported.")
    if variant.is_deepseek and (given.get("scoring_func", "sigmoid"), given.get("moe_layer_freq", 1)) != ("sigmoid", 1):
        raise StartupError(f"{checkpoint.name} routes to its experts in a way that is not supported.")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rope(checkpoint.name, config, head_dim)
    sections = (
        config.rope_parameters.get("mrope_section", variant.rope_sections)
        if variant.rope_sections
        else [len(frequencies)]
    )
    if sum(sections) != len(frequencies):
        raise StartupError(f"The mrope_section of {checkpoint.name} must add up to {len(frequencies)}.")
    context, context_reason = _context(config, given)
    return ModelConfig(
        variant=variant,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        context=context,
        context_reason=context_reason,
        norm_eps=float(config.rms_norm_eps),
        ties_embeddings=any(each.get("tie_word_embeddings") for each in (given, checkpoint.config)),
        rope_frequencies=frequencies,
        rope_scale=scale,
        rope_axes=torch.repeat_interleave(torch.tensor(sections)) % 3,
        published=config,
    )


def require_divisible(config: ModelConfig, ranks: int) -> None:
    """KV heads may also be fewer than the ranks, which then share them."""

    def fits(size: int) -> bool:
        shares_kv_heads = not (config.kv_heads % size and size % config.kv_heads)
        return shares_kv_heads and not config.heads % size and not config.mlp_size % size

    if not fits(ranks):
        raise StartupError(
            f"--tensor-parallel-size {ranks} does not divide this model's {config.heads} heads, {config.kv_heads} KV "
            f"heads and MLP of {config.mlp_size}. These do: {', '.join(map(str, filter(fits, range(1, 65))))}."
        )


def _context(config: Any, given: dict[str, Any]) -> tuple[int, str]:
    context, rope = config.max_position_embeddings, config.rope_parameters
    if rope["rope_type"] == "yarn":  # makers who add it leave max_position_embeddings as it was
        context = max(context, int(rope.get("original_max_position_embeddings", context) * (rope.get("factor") or 1)))
    if chunks := given.get("dual_chunk_attention_config"):
        plain = min(chunks.get(key) or context for key in ("chunk_size", "original_max_position_embeddings"))
        if plain < context:
            return plain, "beyond that it needs dual-chunk attention, which is not supported"
    return context, ""


def _rope(name: str, config: Any, head_dim: int) -> tuple[Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind in _ROPE_SCALINGS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
        return frequencies, scale
    if kind != "default":
        raise StartupError(f"{name} uses the RoPE scaling {kind!r}, which is not supported.")
    rotated = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    return 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated), 1.0
