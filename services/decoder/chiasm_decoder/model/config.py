"""The sizes of a checkpoint's language model. What the decoder cannot compute is refused here."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from chiasm.checkpoint import Checkpoint
from chiasm.errors import StartupError
from chiasm_decoder.model.variants import VARIANTS, Variant

# Within the checkpoint's context, these give the same frequencies at every length.
_ROPE_SCALINGS = ("linear", "dynamic", "yarn", "llama3")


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
    norm_eps: float
    ties_embeddings: bool
    rope_frequencies: Tensor  # [pairs]
    rope_scale: float


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    variant = VARIANTS[checkpoint.family.language]
    given = copy.deepcopy(checkpoint.text_config)
    if (model_type := given.pop("model_type", checkpoint.family.language)) != checkpoint.family.language:
        raise StartupError(f"{checkpoint.name} has a {model_type!r} language model, which is not supported.")
    try:
        config: Any = AutoConfig.for_model(variant.config_type, **given)
    except Exception as error:  # transformers validates with many kinds of exception
        raise StartupError(f"The config.json of {checkpoint.name} is not valid: {error}") from error
    if config.hidden_act != "silu":
        raise StartupError(f"{checkpoint.name} uses the activation {config.hidden_act!r}, which is not supported.")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise StartupError(f"{checkpoint.name} uses sliding-window attention, which is not supported.")
    if given.get("dual_chunk_attention_config"):
        raise StartupError(f"{checkpoint.name} uses dual-chunk attention, which is not supported.")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rope(checkpoint.name, config, head_dim)
    return ModelConfig(
        variant=variant,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        norm_eps=float(config.rms_norm_eps),
        ties_embeddings=config.tie_word_embeddings,
        rope_frequencies=frequencies,
        rope_scale=scale,
    )


def _rope(name: str, config: Any, head_dim: int) -> tuple[Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind in _ROPE_SCALINGS:
        return ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
    if kind != "default":
        raise StartupError(f"{name} uses the RoPE scaling {kind!r}, which is not supported.")
    rotated = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    return 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated), 1.0
