"""What a family's file provides. `chiasm.models.registry` names the file."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image
from torch import Tensor

from chiasm.errors import StartupError
from chiasm.models.checkpoint import Checkpoint
from chiasm_encoder.media.scan import Clip
from chiasm_encoder.media.tiles import Tile, TileSpec, cut_tiles
from chiasm_kernels.reference import Kernels


class Slots(NamedTuple):
    """One unit's place in the prompt. The other fields are those of `PositionGrid`, for M-RoPE."""

    size: int
    columns: int = 0
    time: int = 0
    shares_origin: bool = False


@dataclass(frozen=True)
class ImageLayout:
    """The same object gives the slots and the tiles, so they cannot disagree."""

    segments: list[str | Slots]  # marker text, and each unit in turn
    tiles: list[TileSpec]  # one for each unit

    def cut(self, image: Image.Image) -> list[Image.Image]:
        return cut_tiles(image, self.tiles)


@dataclass(frozen=True)
class VideoLayout:
    segments: list[str | Slots]
    groups: list[list[int]]  # each unit's frames
    frame: TileSpec  # what is done to every frame


class VideoLimits(NamedTuple):
    frames: int
    tiles: int | None = None  # for each frame
    unit_slots: int | None = None
    is_sampled: bool = False  # as in `Scan`


class VisionModel(Protocol):
    hidden_size: int
    pixel_bytes: float  # of working memory

    def lay_out(self, width: int, height: int, max_tiles: int | None) -> ImageLayout: ...

    def lay_out_video(self, clip: Clip, limits: VideoLimits) -> VideoLayout: ...

    def embed(self, tiles: Sequence[Tile], rebalance: Callable[[], None], depth: int | None = None) -> Sequence[Tensor]:
        """[slots, hidden_size] for each tile. Calls `rebalance` between operations.

        `depth` runs only that many blocks, which is enough to warm the kernels.
        """


def load_vision_model(checkpoint: Checkpoint, kernels: Kernels) -> VisionModel:
    if checkpoint.family.vision is None:
        raise StartupError(f"{checkpoint.name} is a text-only model, which needs no encoder.")
    module = importlib.import_module(f"{__name__}.{checkpoint.family.vision.module}")
    model: VisionModel = module.Model(checkpoint, kernels)
    return model


def thinned(frames: Sequence[int], most: int) -> list[int]:
    """Still spread over the whole clip."""
    return [frames[index] for index in np.linspace(0, len(frames) - 1, min(most, len(frames))).round().astype(int)]
