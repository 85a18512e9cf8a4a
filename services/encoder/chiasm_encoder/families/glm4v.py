"""GLM-4.1V. In a video, each pair of frames is an image followed by its timestamp, and all share one pixel limit."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.checkpoint import Checkpoint
from chiasm_encoder.families import (
    ImageLayout,
    PlaceholderTokens,
    VideoLayout,
    VideoLimits,
    dynamic_resolution,
    subsample_frames,
    vit,
)
from chiasm_encoder.media.scan import Clip
from chiasm_encoder.media.tiles import Tile
from chiasm_kernels.modules import load_gated_mlp, load_layer_norm, load_rms_norm
from chiasm_kernels.reference import Kernels
from chiasm_kernels.weights import Weights

_VISION_DEFAULTS = {
    "depth": 24,
    "hidden_size": 1536,
    "num_heads": 12,
    "image_size": 336,
    "rms_norm_eps": 1e-5,
    "out_hidden_size": 4096,
    "intermediate_size": 13696,
    "hidden_act": "silu",
}


class Glm4vVisionModel:
    """GLM-4.1V's `VisionModel`: a dynamic-resolution ViT with both interpolated position embeddings and 2-D RoPE."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        vision_config = _VISION_DEFAULTS | checkpoint.config.get("vision_config", {})
        self._image, self._video = checkpoint.preprocessing("image"), checkpoint.preprocessing("video")
        width, out, eps = vision_config["hidden_size"], vision_config["out_hidden_size"], vision_config["rms_norm_eps"]
        self.hidden_size: int = out

        weights = Weights(checkpoint).first_present("model.visual", "visual")
        self._patches = dynamic_resolution.PatchEmbedding(kernels, weights, vision_config, width, self._image)
        side, merge = vision_config["image_size"] // self._patches.size, self._patches.merge
        positions = weights.get("embeddings.position_embedding.weight", side**2, width)
        self._positions = positions.to(kernels.device, torch.float32, copy=True).T.unflatten(1, (side, side))[None]
        self._first_norm = load_rms_norm(kernels, weights / "post_conv_layernorm", width, eps)
        block_config = vit.BlockConfig(
            width, out, vision_config["num_heads"], eps, vision_config["hidden_act"], uses_rms=True
        )
        self.pixel_bytes = block_config.pixel_bytes(kernels, self._patches.size)
        self._blocks = [
            vit.Block(kernels, each, block_config) for each in weights.layers("blocks", vision_config["depth"])
        ]
        self._final_norm = load_rms_norm(kernels, weights / "post_layernorm", width, eps)
        self._downsample = vit.convolution(kernels, weights / "downsample", out, width, merge, merge)
        self._project = vit.projection(kernels, weights, "merger.proj", out, out)
        self._projection_norm = load_layer_norm(kernels, weights / "merger.post_projection_norm", out)
        self._mlp = load_gated_mlp(kernels, weights / "merger", out, vision_config["intermediate_size"])

    def lay_out(self, width: int, height: int, max_tiles: int | None) -> ImageLayout:
        return self._fit(width, height, 1, self._image, 15000, max_tiles).image_layout()

    def lay_out_video(self, clip: Clip, limits: VideoLimits) -> VideoLayout:
        rate, max_seconds = self._video.get("fps", 2), self._video.get("max_duration", 300)
        if clip.seconds <= max_seconds:
            frame_positions = [index * clip.rate / rate for index in range(max(1, math.floor(clip.seconds * rate)))]
        else:
            frame_positions = list(np.linspace(0, clip.seconds, int(max_seconds * rate)) * clip.rate)
        frames = sorted({min(clip.frames - 1, math.ceil(position)) for position in frame_positions})
        max_frames = max(1, limits.frames - limits.frames % self._patches.frames)  # whole groups, if possible
        groups = self._patches.group_frames(subsample_frames(frames, max_frames))
        patch_grid = self._fit(
            clip.width, clip.height, len(groups), self._video, 60000, limits.tiles, limits.unit_tokens
        )
        segments: list[str | PlaceholderTokens] = []
        for group in groups:
            segments += ["<|begin_of_image|>", patch_grid.tokens, f"<|end_of_image|>{int(group[0] / clip.rate)}"]
        return VideoLayout(segments, groups, patch_grid.tile)

    def embed(
        self, tiles: Sequence[Tile], between_layers: Callable[[], None], depth: int | None = None
    ) -> Sequence[Tensor]:
        coordinates = [self._patches.coordinates(tile) for tile in tiles]
        centres = torch.cat([(each + 0.5) / (each.amax(dim=0) + 1) * 2 - 1 for each in coordinates])  # from -1 to 1
        grid = self._patches.upload(centres.flip(1))[None, None]  # (x, y)
        positions = functional.grid_sample(self._positions, grid, "bicubic", "border", False)
        hidden = self._first_norm(self._patches.embed(tiles))
        hidden += positions[0, :, 0].T
        metadata = self._patches.attention_metadata(torch.cat(coordinates), list(map(len, coordinates)))
        square = self._patches.merge**2  # the patches in one token
        for block in self._blocks[:depth]:
            block.forward_in_place(hidden, metadata, between_layers)
        squares = self._final_norm(hidden).unflatten(0, (-1, square)).transpose(1, 2).flatten(1)
        embeddings = self._mlp(functional.gelu(self._projection_norm(self._project(self._downsample(squares)))))
        return embeddings.split_with_sizes([length // square for length in metadata.lengths])

    def _fit(
        self,
        width: int,
        height: int,
        groups: int,
        processor: Mapping[str, Any],
        default_max_tokens: int,
        *limits: int | None,
    ) -> dynamic_resolution.PatchGrid:
        """Returns the grid for each of `groups` frame groups. The processor's bounds cover all frames together."""
        min_pixels, max_pixels = dynamic_resolution.pixel_bounds(processor, 112**2, default_max_tokens * 28**2)
        growth = max(1, self._patches.size * self._patches.merge / min(width, height))
        frames = groups * self._patches.frames
        return self._patches.fit(
            int(width * growth), int(height * growth), min_pixels / frames, max_pixels / frames, *limits
        )


MODEL_CLASS = Glm4vVisionModel
