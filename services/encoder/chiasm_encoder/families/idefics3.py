"""Idefics3 and SmolVLM: a grid of square tiles and then an overview, through SigLIP and a pixel shuffle."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from chiasm.checkpoint import Checkpoint
from chiasm.errors import StartupError
from chiasm_encoder.families import Tile
from chiasm_encoder.vit import LayerNorm, SiglipLayer, load_linear
from chiasm_kernels.plain import Kernels
from chiasm_kernels.weights import Weights

_MARKER = "<fake_token_around_image>"
_LONGEST_EDGE_CAP = 4096

# What transformers assumes where a checkpoint is silent.
_TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
_PROCESSOR_DEFAULTS = {
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "resample": Image.Resampling.LANCZOS,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_resize": True,
    "do_image_splitting": True,
    "do_rescale": True,
    "do_normalize": True,
}


@dataclass(frozen=True)
class Grid:
    scaled_size: tuple[int, int]  # the makers resize twice, first to this, and the pixels depend on it
    columns: int
    rows: int
    tile_size: int
    slots: int
    resample: Image.Resampling

    @property
    def tiles(self) -> int:
        return 1 if self.rows == self.columns == 1 else self.rows * self.columns + 1

    @property
    def segments(self) -> list[str | int]:
        overview: list[str | int] = [f"{_MARKER}<global-img>", self.slots, _MARKER]
        if self.tiles == 1:
            return overview
        segments: list[str | int] = []
        for row in range(1, self.rows + 1):
            for column in range(1, self.columns + 1):
                segments += [f"{_MARKER}<row_{row}_col_{column}>", self.slots]
            segments.append("\n")
        return [*segments, "\n", *overview]

    def cut(self, image: Image.Image) -> list[Tile]:
        size = self.tile_size
        whole = image.resize(self.scaled_size, self.resample)
        whole = whole.resize((self.columns * size, self.rows * size), self.resample)
        overview = np.asarray(whole.resize((size, size), self.resample))
        if self.tiles == 1:
            return [overview]
        strips = np.vsplit(np.asarray(whole), self.rows)
        return [*(tile for strip in strips for tile in np.hsplit(strip, self.columns)), overview]


def _scale_to(width: int, height: int, longest: int, multiple: int) -> tuple[int, int]:
    """Keep the aspect ratio, rounding the shorter side up to a multiple."""
    shorter = int(longest / (width / height)) if width >= height else int(longest * (width / height))
    shorter = max(1, math.ceil(shorter / multiple) * multiple)
    return (longest, shorter) if width >= height else (shorter, longest)


class Model:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        tower = _TOWER_DEFAULTS | checkpoint.config.get("vision_config", {})
        self._processor = processor = (
            _PROCESSOR_DEFAULTS
            | checkpoint.read_json("preprocessor_config.json")
            | checkpoint.read_json("processor_config.json").get("image_processor", {})
        )
        self._tile_size, self._patch_size = tower["image_size"], tower["patch_size"]
        if tower["hidden_act"] != "gelu_pytorch_tanh":
            raise StartupError(f"The tower's activation {tower['hidden_act']!r} is not supported.")
        if processor["max_image_size"]["longest_edge"] != self._tile_size:
            raise StartupError(f"The processor's max_image_size must be the tower's image_size, {self._tile_size}.")

        self.hidden_size: int = checkpoint.text_config.get("hidden_size", 4096)
        self._kernels = kernels
        self._side = self._tile_size // self._patch_size
        self._shuffle = checkpoint.config.get("scale_factor", 2)
        mean, deviation = (processor["image_mean"], processor["image_std"]) if processor["do_normalize"] else (0, 1)
        self._mean, self._deviation = (torch.tensor(value, device=kernels.device) for value in (mean, deviation))

        width, eps, patch = tower["hidden_size"], tower["layer_norm_eps"], self._patch_size
        weights = Weights(checkpoint, "model.vision_model.")
        patches = weights / "embeddings.patch_embedding"
        self._embed_patches = kernels.linear(
            patches.get("weight", width, 3, patch, patch).flatten(1), patches.get("bias", width), many_rows=True
        )
        self._positions = kernels.activations(weights.get("embeddings.position_embedding.weight", self._side**2, width))
        self._layers = [
            SiglipLayer(kernels, layer, width, tower["intermediate_size"], tower["num_attention_heads"], eps)
            for layer in weights.layers("encoder.layers", tower["num_hidden_layers"])
        ]
        self._final_norm = LayerNorm(kernels, weights / "post_layernorm", width, eps)
        projector = Weights(checkpoint, "model.connector.modality_projection.proj.")
        self._project = load_linear(kernels, [projector], self.hidden_size, width * self._shuffle**2)

    def lay_out(self, width: int, height: int, max_tiles: int | None) -> Grid:
        processor, tile = self._processor, self._tile_size
        slots, resample = (self._side // self._shuffle) ** 2, Image.Resampling(processor["resample"])
        longest = processor["size"]["longest_edge"] if processor["do_resize"] else max(width, height)
        longest = min(longest, _LONGEST_EDGE_CAP)
        while True:
            scaled = _scale_to(width, height, longest, 2) if processor["do_resize"] else (width, height)
            across = math.ceil(longest / tile)
            if max_tiles == 1 or not processor["do_image_splitting"]:
                across = 1
            columns, rows = (math.ceil(side / tile) for side in _scale_to(*scaled, across * tile, 1))
            grid = Grid(scaled, columns, rows, tile, slots, resample)
            if max_tiles is None or grid.tiles <= max_tiles:
                return grid
            longest = (across - 1) * tile

    def embed(self, tiles: Sequence[Tile], rebalance: Callable[[], None]) -> Sequence[Tensor]:
        return self._embed(tiles, self._layers, rebalance)

    def warm_up(self) -> None:
        self._embed([np.zeros((self._tile_size, self._tile_size, 3), np.uint8)], self._layers[:1], lambda: None)

    def _embed(self, tiles: Sequence[Tile], layers: list[SiglipLayer], rebalance: Callable[[], None]) -> list[Tensor]:
        count, side, patch, shuffle = len(tiles), self._side, self._patch_size, self._shuffle
        pixels = torch.from_numpy(np.stack(tiles)).to(self._kernels.device).float()
        if self._processor["do_rescale"]:
            pixels *= self._processor["rescale_factor"]
        pixels = (pixels - self._mean) / self._deviation
        patches = pixels.view(count, side, patch, side, patch, 3).permute(0, 1, 3, 5, 2, 4)

        hidden = self._positions.repeat(count, 1)
        self._embed_patches.add_to(hidden, self._kernels.activations(patches).view(len(hidden), -1))
        for layer in layers:
            layer.update(hidden, count, rebalance)

        # Each square of shuffle x shuffle patches becomes one slot.
        squares = self._final_norm(hidden).view(count, side // shuffle, shuffle, side // shuffle, -1).transpose(2, 3)
        return list(self._project(squares.flatten(3).flatten(0, 2)).chunk(count))
