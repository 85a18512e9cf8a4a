"""One file laid out for the model, and the pixels of each of its units."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from chiasm.settings import EncoderOptions
from chiasm.v1.common_pb2 import DETAIL_LOW, KIND_VIDEO, Media
from chiasm_encoder import pictures
from chiasm_encoder.families import Slots, Tile, VideoLimits, VisionModel

if TYPE_CHECKING:
    from chiasm_encoder.videos import Scan

_REMEMBERED_SCANS = 32


@dataclass(frozen=True)
class Source:
    size: tuple[int, int]  # upright
    corrections: list[str]
    segments: list[str | Slots]
    cut: Callable[[int], Tile]  # decodes when first called; for one thread at a time
    frames: int = 0


class Sources:
    def __init__(self, model: VisionModel, options: EncoderOptions) -> None:
        self._model = model
        self._options = options
        self._scans: dict[Hashable, Scan] = {}  # a decoder may plan a video again and again to fit it

    def open(self, data: bytes, named: Media, salt: str = "") -> Source:
        max_tiles = 1 if named.detail == DETAIL_LOW else self._options.max_tiles
        if named.kind == KIND_VIDEO:
            return self._open_video(data, named, (salt, named.digest), max_tiles)
        header = pictures.measure(data, self._options.max_image_pixels)
        layout = self._model.lay_out(*header.size, max_tiles)
        tiles = cache(lambda: [np.asarray(tile)[None] for tile in layout.cut(pictures.decode(data))])
        return Source(header.size, header.corrections, layout.segments, lambda unit: tiles()[unit])

    def _open_video(self, data: bytes, named: Media, key: Hashable, max_tiles: int | None) -> Source:
        from chiasm_encoder import videos  # here, so that a server with no video never loads FFmpeg

        max_pixels, limit = self._options.max_image_pixels, self._options.max_video_frames
        scan = self._scans.get(key) or videos.scan(data, max_pixels)
        self._scans = dict([*self._scans.items(), (key, scan)][-_REMEMBERED_SCANS:])
        limits = VideoLimits(min(named.max_frames or limit, limit), max_tiles, named.max_unit_slots or None)
        layout = self._model.lay_out_video(scan.clip, limits)
        reader = videos.FrameReader(data, scan, max_pixels)

        def cut(unit: int) -> Tile:
            return np.stack([np.asarray(layout.resize(reader.read(frame))) for frame in layout.groups[unit]])

        frames = len({frame for group in layout.groups for frame in group})
        return Source(scan.clip[:2], scan.corrections, layout.segments, cut, frames)
