"""The language model's forward pass over a paged KV cache, for one tensor-parallel rank."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.checkpoint import Checkpoint
from chiasm_decoder.model.config import ModelConfig
from chiasm_decoder.model.layer import DecoderLayer
from chiasm_kernels.modules import load_rms_norm
from chiasm_kernels.reference import CacheShape, Kernels, LayerCache, PagedBatch
from chiasm_kernels.shard import UNSHARDED, Shard
from chiasm_kernels.weights import Weights

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ModelInput:
    """The tensors for one step. Its rows are the scheduled tokens of all sequences, concatenated."""

    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows, 3]: M-RoPE's time, row and column, which are all equal for text
    # Media embeddings, as (first row, [tokens, hidden_size]). They replace the token embeddings of those rows.
    embeddings: list[tuple[int, Tensor]]
    paged: PagedBatch
    sampled_rows: Tensor  # the indices of the rows that need logits

    def map_tensors(self, convert: Callable[[Any], Any]) -> "ModelInput":
        """Returns a copy with `convert` applied to every tensor."""
        paged = {name: convert(value) for name, value in vars(self.paged).items() if not isinstance(value, int)}
        return ModelInput(
            convert(self.token_ids),
            convert(self.positions),
            [(first_row, convert(rows)) for first_row, rows in self.embeddings],
            replace(self.paged, **paged),
            convert(self.sampled_rows),
        )


class LanguageModel:
    """One rank's part of the model: a slice of the attention heads, of each MLP and of the vocabulary."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, kernels: Kernels, shard: Shard = UNSHARDED) -> None:
        self.shard = shard
        self.config = config
        self.kernels = kernels
        body = Weights(checkpoint).first_present(*checkpoint.family.weight_prefixes)
        head = Weights(checkpoint).first_present(config.variant.head, f"language_model.{config.variant.head}")
        shape = (config.vocab_size, config.hidden_size)
        self._vocab_per_rank = -(-config.vocab_size // shard.size)  # the last rank may have fewer
        own = slice(shard.rank * self._vocab_per_rank, (shard.rank + 1) * self._vocab_per_rank)
        table = (body / config.variant.embedding).get("weight", *shape)[own]
        self._embedding = table.to(kernels.device, kernels.storage_dtype(table.dtype), copy=True)
        self._layers = [
            DecoderLayer(kernels, each, config, i, shard)
            for i, each in enumerate(body.layers(config.variant.layers, config.layers))
        ]
        self._dense = [layer.dense for layer in self._layers if layer.dense]  # either all layers or none
        norm = load_rms_norm(kernels, body / config.variant.final_norm, config.hidden_size, config.norm_eps)
        is_tied = config.tie_word_embeddings and "weight" not in head
        head_weight = table if is_tied else head.matrix(*shape, torch.arange(config.vocab_size)[own])
        self._lm_head = kernels.linear(head_weight, norm=norm)
        self._frequencies = config.rope_frequencies.to(kernels.device)
        self._axes = config.rope_axes.to(kernels.device)
        self._caches: list[LayerCache] = []

    def block_bytes(self, block_size: int) -> int:
        """Returns the memory that one KV cache block takes on this rank, over all layers."""
        return len(self._layers) * self.kernels.cache_block_bytes(self._cache_shape(block_size))

    def working_bytes(self, tokens: int, sequences: int) -> int:
        """Returns a bound on a step's memory: one layer's activations, one dequantized weight, and sorted logits."""
        sizes, shape = self.config, self._cache_shape(1)
        row = 4 * sizes.hidden_size + (4 * sizes.heads * shape.head_dim + 3 * sizes.mlp_size) // self.shard.size
        matrix = 2 * sizes.hidden_size * sizes.mlp_size // self.shard.size
        return (tokens * row + matrix) * self.kernels.dtype.itemsize + 40 * sequences * sizes.vocab_size

    def allocate_kv_cache(self, blocks: int, block_size: int) -> None:
        """Allocates the KV cache. Call it before `forward`."""
        self._caches = [self.kernels.layer_cache(blocks, self._cache_shape(block_size)) for _ in self._layers]

    def forward(self, step: ModelInput, between_layers: Callable[[], None]) -> Tensor:
        """Runs one step and returns float32 logits, [len(sampled_rows), vocabulary].

        `between_layers` is called at the start and after each layer.
        """
        between_layers()
        hidden = self._embed(step)
        angles = step.positions.index_select(1, self._axes) * self._frequencies
        cos, sin = angles.cos() * self.config.rope_scale, angles.sin() * self.config.rope_scale
        if self._dense:
            layers = _call_after_each(zip(self._dense, self._caches, strict=True), between_layers)
            self.kernels.run_layers(layers, hidden, cos, sin, step.paged, self.config.head_dim)
        else:
            for layer, cache in _call_after_each(zip(self._layers, self._caches, strict=True), between_layers):
                layer.forward_in_place(hidden, cache, cos, sin, step.paged)
        logits = self._lm_head(hidden.index_select(0, step.sampled_rows))
        if self.shard.size > 1 and len(logits):
            padded = functional.pad(logits, (0, self._vocab_per_rank - logits.shape[1]))
            logits = self.shard.all_gather(padded)[:, : self.config.vocab_size].contiguous()
        return logits.float()

    def _embed(self, step: ModelInput) -> Tensor:
        """Returns the input embeddings, [rows, hidden_size].

        Each rank looks up the tokens in its slice of the vocabulary, has zeros for the others, and all-reduces the
        result.
        """
        if self.shard.size == 1:
            hidden = self.kernels.as_activations(self._embedding.index_select(0, step.token_ids))
        else:
            local_ids = step.token_ids - self.shard.rank * self._vocab_per_rank
            clamped_ids = local_ids.clamp(0, len(self._embedding) - 1)
            is_local = local_ids == clamped_ids
            hidden = self.kernels.as_activations(self._embedding.index_select(0, clamped_ids)) * is_local[:, None]
        for first_row, rows in step.embeddings:
            hidden[first_row : first_row + len(rows)] = rows
        return self.shard.all_reduce(hidden)

    def _cache_shape(self, block_size: int) -> CacheShape:
        if self.config.variant.has_mla_and_moe:
            width = self.config.head_dim + self.config.hf_config.kv_lora_rank  # the RoPE key and the latent
            return CacheShape(block_size, 1, width, is_latent=True)
        return CacheShape(block_size, len(self.shard.local_range(self.config.kv_heads)), self.config.head_dim)


def _call_after_each(items: Iterable[_Item], action: Callable[[], None]) -> Iterator[_Item]:
    for item in items:
        yield item
        action()
