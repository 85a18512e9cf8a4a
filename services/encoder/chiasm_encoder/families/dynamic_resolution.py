"""What Qwen-VL and GLM-4.1V share: a picture at its own resolution, paired frames and rotary positions in 2-D."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from chiasm_encoder.families import ImageLayout, Slots, vit
from chiasm_encoder.media.tiles import Tile, TileSpec
from chiasm_kernels.reference import Kernels
from chiasm_kernels.transfers import upload
from chiasm_kernels.weights import Weights

CLIP_COLOURS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}

_TILE_PIXELS = 448 * 448  # what a tile means for --max-tiles and for low detail
_MAX_ASPECT = 200


class PatchGrid:
    """A size in slots."""

    def __init__(self, columns: int, rows: int, slot_pixels: int) -> None:
        self.slots = Slots(columns * rows, columns)
        self.tile = TileSpec(((columns * slot_pixels, rows * slot_pixels),))

    def as_image(self) -> ImageLayout:
        return ImageLayout([self.slots], [self.tile])


class Patches:
    def __init__(
        self, kernels: Kernels, weights: Weights, tower: Mapping[str, Any], width: int, processor: Mapping[str, Any]
    ) -> None:
        self.size: int = tower.get("patch_size", 14)
        self.merge: int = tower.get("spatial_merge_size", 2)
        self.frames: int = tower.get("temporal_patch_size", 2)
        self._kernels = kernels
        self._pixels = vit.Pixels(kernels, CLIP_COLOURS | dict(processor))
        self._embed = vit.convolution(
            kernels, weights / "patch_embed.proj", width, 3, self.frames, self.size, self.size
        )
        pairs = width // tower["num_heads"] // 4  # for each of the two axes
        theta = (tower.get("rope_parameters") or {}).get("rope_theta", 10000.0)
        self._frequencies = 1 / theta ** (torch.arange(pairs, device=kernels.device) / pairs)

    def fit(
        self,
        width: float,
        height: float,
        fewest: float,
        most: float,
        max_tiles: int | None,
        max_slots: int | None = None,
    ) -> PatchGrid:
        """Whole slots, with an area in pixels within the bounds. A strip that the makers would refuse is squeezed."""
        step = self.size * self.merge
        most = min(most, (max_tiles or math.inf) * _TILE_PIXELS, (max_slots or math.inf) * step**2)
        sides = min(width, height * _MAX_ASPECT), min(height, width * _MAX_ASPECT)
        counts = [round(side / step) for side in sides]
        if math.prod(counts) * step**2 > most:
            shrink = math.sqrt(math.prod(sides) / most)
            counts = [math.floor(side / shrink / step) for side in sides]
        elif math.prod(counts) * step**2 < min(fewest, most):
            growth = math.sqrt(min(fewest, most) / math.prod(sides))
            counts = [math.ceil(side * growth / step) for side in sides]
        return PatchGrid(max(1, counts[0]), max(1, counts[1]), step)

    def group(self, frames: Sequence[int]) -> list[list[int]]:
        """The last frame is repeated to fill its group."""
        padded = [*frames, *[frames[-1]] * (-len(frames) % self.frames)]
        return [padded[start : start + self.frames] for start in range(0, len(padded), self.frames)]

    def embed(self, tiles: Sequence[Tile]) -> Tensor:
        """A row for each patch, tile after tile, and those of one slot together."""
        return self._embed(self._kernels.activations(torch.cat([self._flatten(tile) for tile in tiles])))

    def places(self, tile: Tile) -> Tensor:
        """Each patch's (row, column), on the host."""
        axes = (torch.arange(side // self.size) for side in tile.shape[1:3])
        return vit.merge_squares(torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)[None], self.merge).view(
            -1, 2
        )

    def scope(self, places: Tensor, lengths: list[int]) -> vit.Scope:
        angles = (self.upload(places)[:, :, None] * self._frequencies).flatten(1)
        return vit.Scope(lengths, angles.cos(), angles.sin())

    def upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self._kernels.device)

    def _flatten(self, tile: Tile) -> Tensor:
        pixels = self._pixels([tile]).expand(self.frames, -1, -1, -1)
        # [frames, slot row, row in it, y, slot column, column in it, x, colour]
        split: Tensor = pixels.unflatten(2, (-1, self.merge, self.size)).unflatten(1, (-1, self.merge, self.size))
        return split.permute(1, 4, 2, 5, 7, 0, 3, 6).flatten(4).flatten(0, 3)


def pixel_bounds(processor: Mapping[str, Any], fewest: int, most: int) -> tuple[int, int]:
    """Checkpoints of different ages say this in three ways."""
    size = processor.get("size", {})
    return (
        processor.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or fewest,
        processor.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or most,
    )
