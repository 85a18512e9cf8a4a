"""One file laid out for the model, and a way to get the pixels of each of its units."""

import pickle
from collections.abc import Awaitable, Callable, Hashable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

from chiasm.settings import EncoderOptions
from chiasm.system.resources import MIB
from chiasm.v1.common_pb2 import DETAIL_LOW, KIND_VIDEO, Media
from chiasm_encoder.cache import ByteCache
from chiasm_encoder.families import Slots, VideoLimits, VisionModel
from chiasm_encoder.media.pool import ImageReader, MediaPool, VideoReader
from chiasm_encoder.tile_queue import TileReader

_Header = TypeVar("_Header")

_HEADER_CACHE_BYTES = 32 * MIB  # an hour of video takes one or two


@dataclass(frozen=True)
class Source:
    size: tuple[int, int]  # upright
    corrections: list[str]
    segments: list[str | Slots]
    new_reader: Callable[[], TileReader]
    frames: int = 0

    async def find_damage(self) -> list[str]:
        """Returns the corrections to a video that only decoding its frames can find."""
        with closing(self.new_reader()) as reader:
            return await reader.find_damage() if isinstance(reader, VideoReader) else []


class Sources:
    def __init__(self, model: VisionModel, pool: MediaPool, options: EncoderOptions) -> None:
        self._model = model
        self._pool = pool
        self._options = options
        self._headers = ByteCache(_HEADER_CACHE_BYTES)  # a file is opened for its plan, and again for its units

    async def open(self, data: bytes, named: Media, salt: str = "") -> Source:
        """`named` has the file's digest. No pixels are decoded, but for a video's first frame."""
        max_tiles = 1 if named.detail == DETAIL_LOW else self._options.max_tiles
        key = (salt, named.digest, named.kind)
        if named.kind != KIND_VIDEO:
            header = await self._cached(key, self._pool.measure_image, data)
            layout = self._model.lay_out(*header.size, max_tiles)
            new_reader = partial(ImageReader, self._pool, data, header.size, layout.tiles)
            return Source(header.size, header.corrections, layout.segments, new_reader)

        scan, limit = await self._cached(key, self._pool.scan_video, data), self._options.max_video_frames
        limits = VideoLimits(
            min(named.max_frames or limit, limit), max_tiles, named.max_unit_slots or None, scan.is_sampled
        )
        video = self._model.lay_out_video(scan.clip, limits)
        frames = len({frame for group in video.groups for frame in group})
        new_video_reader = partial(VideoReader, self._pool, data, scan, video.groups, video.frame)
        return Source(scan.clip[:2], scan.corrections, video.segments, new_video_reader, frames)

    async def _cached(self, key: Hashable, read: Callable[[bytes], Awaitable[_Header]], data: bytes) -> _Header:
        if pickled := self._headers.get(key):
            return cast(_Header, pickle.loads(pickled))
        header = await read(data)
        self._headers.put(key, pickle.dumps(header))
        return header
