"""What a family's file provides. `chiasm.families` names the file."""

import importlib
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from chiasm.checkpoint import Checkpoint
from chiasm.errors import StartupError
from chiasm_kernels.plain import Kernels

Tile = NDArray[np.uint8]  # [height, width, 3]


class Layout(Protocol):
    """How one image is cut. The same object gives the slots and the tiles, so they cannot disagree."""

    @property
    def segments(self) -> list[str | int]:
        """Marker text, and for each unit in turn its number of slots."""

    def cut(self, image: Image.Image) -> list[Tile]: ...


class VisionModel(Protocol):
    hidden_size: int

    def lay_out(self, width: int, height: int, max_tiles: int | None) -> Layout: ...

    def embed(self, tiles: Sequence[Tile], rebalance: Callable[[], None]) -> Sequence[Tensor]:
        """[slots, hidden_size] for each tile. Calls `rebalance` between operations."""

    def warm_up(self) -> None:
        """Run every kernel once."""


def load_vision_model(checkpoint: Checkpoint, kernels: Kernels) -> VisionModel:
    if checkpoint.family.vision is None:
        raise StartupError(f"{checkpoint.name} is a text-only model, which needs no encoder.")
    module = importlib.import_module(f"{__name__}.{checkpoint.family.vision.module}")
    model: VisionModel = module.Model(checkpoint, kernels)
    return model
