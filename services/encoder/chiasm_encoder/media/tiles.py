"""How a unit's pixels are made from an image or a frame. It is plain data, so that a worker process can follow it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Tile: TypeAlias = NDArray[np.uint8]  # one unit's pixels: [frames, height, width, 3]
Size: TypeAlias = tuple[int, int]  # width and height


class TileSpec(NamedTuple):
    """The image is resized to each of `sizes` in turn, and then cropped to `box` if there is one."""

    sizes: tuple[Size, ...]
    resample: Image.Resampling = Image.Resampling.BICUBIC
    box: tuple[int, int, int, int] | None = None

    @property
    def pixels(self) -> int:
        left, top, right, bottom = self.box or (0, 0, *self.sizes[-1])
        return (right - left) * (bottom - top)

    def grid(self, side: int) -> "list[TileSpec]":
        """Its result cut into squares, row by row."""
        width, height = self.sizes[-1]
        corners = [(left, top) for top in range(0, height, side) for left in range(0, width, side)]
        return [self._replace(box=(left, top, left + side, top + side)) for left, top in corners]


def cut_tiles(image: Image.Image, specs: Sequence[TileSpec]) -> list[Image.Image]:
    """A resize that several tiles have in common is done once."""
    resized: dict[tuple[Size, ...], Image.Image] = {(): image}
    tiles = []
    for sizes, resample, box in specs:
        for count in range(1, len(sizes) + 1):
            if sizes[:count] not in resized:
                resized[sizes[:count]] = resized[sizes[: count - 1]].resize(sizes[count - 1], resample)
        tiles.append(resized[sizes].crop(box) if box else resized[sizes])
    return tiles
