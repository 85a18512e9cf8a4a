"""GLM-4.1V. Each pair of frames is shown as a picture followed by its time, and all share one budget of pixels."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.checkpoint import Checkpoint
from chiasm_encoder.families import ImageLayout, Slots, VideoLayout, VideoLimits, dynamic_resolution, thinned, vit
from chiasm_encoder.media.scan import Clip
from chiasm_encoder.media.tiles import Tile
from chiasm_kernels.modules import load_gated_mlp, load_layer_norm, load_rms_norm
from chiasm_kernels.reference import Kernels
from chiasm_kernels.weights import Weights

_TOWER_DEFAULTS = {
    "depth": 24,
    "hidden_size": 1536,
    "num_heads": 12,
    "image_size": 336,
    "rms_norm_eps": 1e-5,
    "out_hidden_size": 4096,
    "intermediate_size": 13696,
    "hidden_act": "silu",
}


class Model:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        tower = _TOWER_DEFAULTS | checkpoint.config.get("vision_config", {})
        self._image, self._video = checkpoint.preprocessing("image"), checkpoint.preprocessing("video")
        width, out, eps = tower["hidden_size"], tower["out_hidden_size"], tower["rms_norm_eps"]
        self.hidden_size: int = out

        weights = Weights(checkpoint).among("model.visual", "visual")
        self._patches = dynamic_resolution.Patches(kernels, weights, tower, width, self._image)
        side, merge = tower["image_size"] // self._patches.size, self._patches.merge
        positions = weights.get("embeddings.position_embedding.weight", side**2, width)
        self._positions = positions.to(kernels.device, torch.float32, copy=True).T.unflatten(1, (side, side))[None]
        self._first_norm = load_rms_norm(kernels, weights / "post_conv_layernorm", width, eps)
        shape = vit.BlockShape(width, out, tower["num_heads"], eps, tower["hidden_act"], uses_rms=True)
        self.pixel_bytes = shape.pixel_bytes(kernels, self._patches.size)
        self._blocks = [vit.Block(kernels, each, shape) for each in weights.layers("blocks", tower["depth"])]
        self._final_norm = load_rms_norm(kernels, weights / "post_layernorm", width, eps)
        self._downsample = vit.convolution(kernels, weights / "downsample", out, width, merge, merge)
        self._project = vit.projection(kernels, weights, "merger.proj", out, out)
        self._projection_norm = load_layer_norm(kernels, weights / "merger.post_projection_norm", out)
        self._mlp = load_gated_mlp(kernels, weights / "merger", out, tower["intermediate_size"])

    def lay_out(self, width: int, height: int, max_tiles: int | None) -> ImageLayout:
        return self._fit(width, height, 1, self._image, 15000, max_tiles).as_image()

    def lay_out_video(self, clip: Clip, limits: VideoLimits) -> VideoLayout:
        rate, longest = self._video.get("fps", 2), self._video.get("max_duration", 300)
        if clip.seconds <= longest:
            places = [index * clip.rate / rate for index in range(max(1, math.floor(clip.seconds * rate)))]
        else:
            places = list(np.linspace(0, clip.seconds, int(longest * rate)) * clip.rate)
        frames = sorted({min(clip.frames - 1, math.ceil(place)) for place in places})
        groups = self._patches.group(thinned(frames, max(1, limits.frames - limits.frames % self._patches.frames)))
        canvas = self._fit(clip.width, clip.height, len(groups), self._video, 60000, limits.tiles, limits.unit_slots)
        segments: list[str | Slots] = []
        for group in groups:
            segments += ["<|begin_of_image|>", canvas.slots, f"<|end_of_image|>{int(group[0] / clip.rate)}"]
        return VideoLayout(segments, groups, canvas.tile)

    def embed(self, tiles: Sequence[Tile], rebalance: Callable[[], None], depth: int | None = None) -> Sequence[Tensor]:
        places = [self._patches.places(tile) for tile in tiles]
        centres = torch.cat([(each + 0.5) / (each.amax(dim=0) + 1) * 2 - 1 for each in places])  # from -1 to 1
        grid = self._patches.upload(centres.flip(1))[None, None]  # (x, y)
        positions = functional.grid_sample(self._positions, grid, "bicubic", "border", False)
        hidden = self._first_norm(self._patches.embed(tiles))
        hidden += positions[0, :, 0].T
        scope, square = self._patches.scope(torch.cat(places), list(map(len, places))), self._patches.merge**2
        for block in self._blocks[:depth]:
            block.update(hidden, scope, rebalance)
        squares = self._final_norm(hidden).unflatten(0, (-1, square)).transpose(1, 2).flatten(1)
        slots = self._mlp(functional.gelu(self._projection_norm(self._project(self._downsample(squares)))))
        return slots.split_with_sizes([length // square for length in scope.lengths])

    def _fit(
        self,
        width: int,
        height: int,
        groups: int,
        processor: Mapping[str, Any],
        default_slots: int,
        *limits: int | None,
    ) -> dynamic_resolution.PatchGrid:
        """The processor's bounds are on the pixels of all frames together."""
        fewest, most = dynamic_resolution.pixel_bounds(processor, 112**2, default_slots * 28**2)
        growth = max(1, self._patches.size * self._patches.merge / min(width, height))
        frames = groups * self._patches.frames
        return self._patches.fit(int(width * growth), int(height * growth), fewest / frames, most / frames, *limits)
