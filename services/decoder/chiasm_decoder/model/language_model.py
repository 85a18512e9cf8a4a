"""The language model, with its KV cache."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.checkpoint import Checkpoint
from chiasm_decoder.model.config import ModelConfig
from chiasm_decoder.model.layer import Layer
from chiasm_kernels.modules import load_rms_norm
from chiasm_kernels.reference import CacheShape, Kernels, LayerCache, PagedBatch
from chiasm_kernels.shard import WHOLE, Shard
from chiasm_kernels.weights import Weights

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ModelInput:
    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows, 3]: time, row and column, which are equal for text
    embeddings: list[tuple[int, Tensor]]  # a first row, and what replaces the token embeddings from there on
    paged: PagedBatch
    sampled_rows: Tensor

    def converted(self, convert: Callable[[Any], Any]) -> "ModelInput":
        """With that done to each tensor."""
        paged = {name: convert(value) for name, value in vars(self.paged).items() if not isinstance(value, int)}
        return ModelInput(
            convert(self.token_ids),
            convert(self.positions),
            [(first_row, convert(rows)) for first_row, rows in self.embeddings],
            replace(self.paged, **paged),
            convert(self.sampled_rows),
        )


class LanguageModel:
    """One rank's part: some of the heads, of each MLP's width and of the vocabulary."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, kernels: Kernels, shard: Shard = WHOLE) -> None:
        self.shard = shard
        self.config = config
        self.kernels = kernels
        body, name = Weights(checkpoint).among(*checkpoint.family.bodies), config.variant.head
        head = Weights(checkpoint).among(name, f"language_model.{name}")
        shape = (config.vocabulary, config.hidden_size)
        self._share = -(-config.vocabulary // shard.size)  # of the vocabulary; the last rank may have less
        own = slice(shard.rank * self._share, (shard.rank + 1) * self._share)
        table = (body / config.variant.embedding).get("weight", *shape)[own]
        self._embedding = table.to(kernels.device, kernels.storage_dtype(table.dtype), copy=True)
        self._layers = [
            Layer(kernels, each, config, i, shard)
            for i, each in enumerate(body.layers(config.variant.layers, config.layers))
        ]
        self._dense = [layer.dense for layer in self._layers if layer.dense]  # all, or none
        norm = load_rms_norm(kernels, body / config.variant.final_norm, config.hidden_size, config.norm_eps)
        is_tied = config.ties_embeddings and "weight" not in head
        self._head = kernels.linear(table if is_tied else head.matrix(*shape, torch.arange(shape[0])[own]), norm=norm)
        self._frequencies = config.rope_frequencies.to(kernels.device)
        self._axes = config.rope_axes.to(kernels.device)
        self._caches: list[LayerCache] = []

    def block_bytes(self, block_size: int) -> int:
        return len(self._layers) * self.kernels.cache_block_bytes(self._cache_shape(block_size))

    def working_bytes(self, tokens: int, sequences: int) -> int:
        """The most that a step takes: a layer's activations, one matrix unpacked, and logits that are sorted."""
        sizes, shape = self.config, self._cache_shape(1)
        row = 4 * sizes.hidden_size + (4 * sizes.heads * shape.head_dim + 3 * sizes.mlp_size) // self.shard.size
        matrix = 2 * sizes.hidden_size * sizes.mlp_size // self.shard.size
        return (tokens * row + matrix) * self.kernels.dtype.itemsize + 40 * sequences * sizes.vocabulary

    def make_cache(self, blocks: int, block_size: int) -> None:
        self._caches = [self.kernels.layer_cache(blocks, self._cache_shape(block_size)) for _ in self._layers]

    def forward(self, step: ModelInput, rebalance: Callable[[], None]) -> Tensor:
        """Float32 logits for the sampled rows. Calls `rebalance` between layers."""
        rebalance()
        hidden = self._embed(step)
        angles = step.positions.index_select(1, self._axes) * self._frequencies
        cos, sin = angles.cos() * self.config.rope_scale, angles.sin() * self.config.rope_scale
        if self._dense:
            layers = _between(zip(self._dense, self._caches, strict=True), rebalance)
            self.kernels.run_layers(layers, hidden, cos, sin, step.paged, self.config.head_dim)
        else:
            for layer, cache in _between(zip(self._layers, self._caches, strict=True), rebalance):
                layer.update(hidden, cache, cos, sin, step.paged)
        logits = self._head(hidden.index_select(0, step.sampled_rows))
        if self.shard.size > 1 and len(logits):
            padded = functional.pad(logits, (0, self._share - logits.shape[1]))
            logits = self.shard.side_by_side(padded)[:, : self.config.vocabulary].contiguous()
        return logits.float()

    def _embed(self, step: ModelInput) -> Tensor:
        if self.shard.size == 1:
            hidden = self.kernels.activations(self._embedding.index_select(0, step.token_ids))
        else:
            places = step.token_ids - self.shard.rank * self._share
            nearest = places.clamp(0, len(self._embedding) - 1)
            hidden = self.kernels.activations(self._embedding.index_select(0, nearest)) * (places == nearest)[:, None]
        for first_row, rows in step.embeddings:
            hidden[first_row : first_row + len(rows)] = rows
        return self.shard.sum(hidden)

    def _cache_shape(self, block_size: int) -> CacheShape:
        if self.config.variant.is_deepseek:
            return CacheShape(block_size, 1, self.config.head_dim + self.config.published.kv_lora_rank, is_latent=True)
        return CacheShape(block_size, len(self.shard.part(self.config.kv_heads)), self.config.head_dim)


def _between(items: Iterable[_Item], action: Callable[[], None]) -> Iterator[_Item]:
    for item in items:
        yield item
        action()
