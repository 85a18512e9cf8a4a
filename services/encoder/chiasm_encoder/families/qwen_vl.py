"""Qwen2-VL and Qwen2.5-VL. The later tower attends within windows in most blocks, and counts time in seconds."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from chiasm.models.checkpoint import Checkpoint
from chiasm_encoder.families import ImageLayout, Slots, VideoLayout, VideoLimits, dynamic_resolution, vit
from chiasm_encoder.media.scan import Clip
from chiasm_encoder.media.tiles import Tile
from chiasm_kernels.modules import Mlp, load_layer_norm, load_rms_norm
from chiasm_kernels.reference import Kernels
from chiasm_kernels.weights import Weights

_FRAMES_PER_SECOND = 2
_IMAGE_PIXELS, _FRAME_PIXELS = (4 * 28**2, 1280 * 28**2), (128 * 28**2, 768 * 28**2)  # the makers' fewest and most


class Model:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        tower = {"num_heads": 16, "depth": 32} | checkpoint.config.get("vision_config", {})
        self._image, self._video = checkpoint.preprocessing("image"), checkpoint.preprocessing("video")
        self.hidden_size: int = checkpoint.text_config["hidden_size"]
        if checkpoint.config["model_type"] == "qwen2_vl":
            width = tower.get("embed_dim", 1280)
            mlp_width, act = int(width * tower.get("mlp_ratio", 4)), tower.get("hidden_act", "quick_gelu")
            shape = vit.BlockShape(width, mlp_width, tower["num_heads"], 1e-6, act)
            self._global_blocks, self._window_pixels, self._ticks_per_second = range(tower["depth"]), 0, None
        else:
            width = tower["hidden_size"]
            mlp_width, act = tower.get("intermediate_size", 3420), tower.get("hidden_act", "silu")
            shape = vit.BlockShape(width, mlp_width, tower["num_heads"], 1e-6, act, uses_rms=True)
            self._global_blocks = tower.get("fullatt_block_indexes", (7, 15, 23, 31))
            self._window_pixels, self._ticks_per_second = (
                tower.get("window_size", 112),
                tower.get("tokens_per_second", 4),
            )

        weights = Weights(checkpoint).among("visual", "model.visual")
        self._patches = dynamic_resolution.Patches(kernels, weights, tower, width, self._image)
        self.pixel_bytes = shape.pixel_bytes(kernels, self._patches.size)
        self._blocks = [vit.Block(kernels, each, shape) for each in weights.layers("blocks", tower["depth"])]
        self._merged_width = merged = width * self._patches.merge**2
        self._final_norm = (load_rms_norm if shape.uses_rms else load_layer_norm)(
            kernels, weights / "merger.ln_q", width, 1e-6
        )
        self._project = Mlp(
            vit.projection(kernels, weights, "merger.mlp.0", merged, merged, activation="gelu"),
            vit.projection(kernels, weights, "merger.mlp.2", self.hidden_size, merged),
        )

    def lay_out(self, width: int, height: int, max_tiles: int | None) -> ImageLayout:
        bounds = dynamic_resolution.pixel_bounds(self._image, *_IMAGE_PIXELS)
        return self._patches.fit(width, height, *bounds, max_tiles).as_image()

    def lay_out_video(self, clip: Clip, limits: VideoLimits) -> VideoLayout:
        group = self._patches.frames
        wanted = max(clip.seconds * self._video.get("fps", _FRAMES_PER_SECOND), self._video.get("min_frames", 4))
        count = max(
            1, int(min(wanted, self._video.get("max_frames", 768), limits.frames, clip.frames)) // group * group
        )
        if limits.is_sampled and count < clip.frames < min(count + group, limits.frames):
            count = clip.frames  # with the last one repeated
        groups = self._patches.group([index * clip.frames // count for index in range(count)])
        canvas = self._patches.fit(clip.width, clip.height, *self._frame_bounds(), limits.tiles, limits.unit_slots)

        ticks = self._ticks_per_second * group / (count / clip.frames * clip.rate) if self._ticks_per_second else 1
        times = (torch.arange(len(groups)) * ticks).int().tolist()  # in float32, as transformers rounds them
        segments: list[str | Slots] = [
            canvas.slots._replace(time=time, shares_origin=i > 0) for i, time in enumerate(times)
        ]
        return VideoLayout(segments, groups, canvas.tile)

    def _frame_bounds(self) -> tuple[int, int]:
        """Most checkpoints give video no limit of its own, or a copy of the far higher one for images."""
        fewest, most = dynamic_resolution.pixel_bounds(self._video, *_FRAME_PIXELS)
        if most == dynamic_resolution.pixel_bounds(self._image, *_IMAGE_PIXELS)[1]:
            most = min(most, _FRAME_PIXELS[1])
        return fewest, most

    def embed(self, tiles: Sequence[Tile], rebalance: Callable[[], None], depth: int | None = None) -> Sequence[Tensor]:
        places = [self._patches.places(tile) for tile in tiles]
        lengths, whole = list(map(len, places)), torch.cat(places)
        cells = whole // (self._window_pixels // self._patches.size or len(whole))
        owners, side = torch.repeat_interleave(torch.tensor(lengths)), len(whole)
        windows, order = ((owners * side + cells[:, 0]) * side + cells[:, 1]).sort(stable=True)
        hidden, scope = (
            self._patches.embed(tiles)[self._patches.upload(order)],
            self._patches.scope(whole[order], lengths),
        )
        windowed = scope._replace(lengths=windows.unique_consecutive(return_counts=True)[1].tolist())
        for index, block in enumerate(self._blocks[:depth]):
            block.update(hidden, scope if index in self._global_blocks else windowed, rebalance)
        merged = self._final_norm(hidden[self._patches.upload(order.argsort())]).view(-1, self._merged_width)
        return self._project(merged).split_with_sizes([length // self._patches.merge**2 for length in lengths])
