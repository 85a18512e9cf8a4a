"""The code that runs inside a media worker. Each worker reads one file: either its header or its tiles."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from chiasm.system.resources import return_freed_memory
from chiasm_encoder.media import images
from chiasm_encoder.media.frame_lists import FrameList, is_frame_list
from chiasm_encoder.media.scan import Scan
from chiasm_encoder.media.tiles import Tile, TileSpec, cut_tiles

if TYPE_CHECKING:
    from chiasm_encoder.media.videos import FrameReader


class MediaDecoder:
    """The object whose methods `MediaPool` calls in a worker process."""

    def __init__(self, max_pixels: int, for_video: bool) -> None:
        self._max_pixels = max_pixels
        if for_video:  # so that a server with no video never loads FFmpeg
            from chiasm_encoder.media import videos

            self._videos = videos

    def measure_image(self, data: bytes) -> images.Header:
        return images.measure(data, self._max_pixels)

    def open_image(self, data: bytes, specs: Sequence[TileSpec]) -> None:
        """Decodes an image and keeps its tiles. The full image is freed."""
        self._tiles = cut_tiles(images.decode(data, self._max_pixels), specs)
        return_freed_memory()

    def image_tile(self, unit: int) -> Tile:
        return np.asarray(self._tiles[unit])[None]

    def scan_video(self, data: bytes) -> Scan:
        if is_frame_list(data):
            return FrameList(data, self._max_pixels).scan()
        return self._videos.scan(data, self._max_pixels)

    def open_video(self, data: bytes, scan: Scan) -> None:
        self._reader: FrameList | FrameReader
        if is_frame_list(data):
            self._reader = FrameList(data, self._max_pixels)
        else:
            self._reader = self._videos.FrameReader(data, scan, self._max_pixels)

    def count_damaged_frames(self) -> int:
        return self._reader.count_damaged_frames()

    def video_tile(self, frames: Sequence[int], spec: TileSpec) -> Tile:
        return np.stack([np.asarray(cut_tiles(self._reader.read(frame), [spec])[0]) for frame in frames])
