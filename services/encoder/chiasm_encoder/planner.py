"""Plans how a file is encoded: its token layout, and how to read the pixels of each of its units."""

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
from chiasm_encoder.families import PlaceholderTokens, VideoLimits, VisionModel
from chiasm_encoder.media.pool import ImageReader, MediaPool, VideoReader
from chiasm_encoder.tile_queue import TileReader

_Header = TypeVar("_Header")

_HEADER_CACHE_BYTES = 32 * MIB  # an hour of video takes 1 or 2 MiB


@dataclass(frozen=True)
class MediaPlan:
    """One file's token layout (`segments`), and a factory for readers of its tiles."""

    size: tuple[int, int]  # width and height, once upright
    corrections: list[str]
    segments: list[str | PlaceholderTokens]
    new_reader: Callable[[], TileReader]
    frames: int = 0

    async def find_damage(self) -> list[str]:
        """Returns the corrections to a video that only decoding its frames can find."""
        with closing(self.new_reader()) as reader:
            return await reader.find_damage() if isinstance(reader, VideoReader) else []


class MediaPlanner:
    """Builds a `MediaPlan` from a file's header and the model's preprocessing rules."""

    def __init__(self, model: VisionModel, pool: MediaPool, options: EncoderOptions) -> None:
        self._model = model
        self._pool = pool
        self._options = options
        self._headers = ByteCache(_HEADER_CACHE_BYTES)  # a file is planned for Plan, and again for Encode

    async def plan(self, data: bytes, media_ref: Media, salt: str = "") -> MediaPlan:
        """Plans a file, whose digest is in `media_ref`. It decodes no pixels, except a video's first frame."""
        max_tiles = 1 if media_ref.detail == DETAIL_LOW else self._options.max_tiles
        key = (salt, media_ref.digest, media_ref.kind)
        if media_ref.kind != KIND_VIDEO:
            header = await self._cached(key, self._pool.measure_image, data)
            layout = self._model.lay_out(*header.size, max_tiles)
            new_reader = partial(ImageReader, self._pool, data, header.size, layout.tiles)
            return MediaPlan(header.size, header.corrections, layout.segments, new_reader)

        scan = await self._cached(key, self._pool.scan_video, data)
        limit = self._options.max_video_frames
        limits = VideoLimits(
            min(media_ref.max_frames or limit, limit), max_tiles, media_ref.max_unit_slots or None, scan.is_sampled
        )
        video = self._model.lay_out_video(scan.clip, limits)
        frames = len({frame for group in video.groups for frame in group})
        new_video_reader = partial(VideoReader, self._pool, data, scan, video.groups, video.frame)
        return MediaPlan(scan.clip[:2], scan.corrections, video.segments, new_video_reader, frames)

    async def _cached(self, key: Hashable, read: Callable[[bytes], Awaitable[_Header]], data: bytes) -> _Header:
        if pickled := self._headers.get(key):
            return cast(_Header, pickle.loads(pickled))
        header = await read(data)
        self._headers.put(key, pickle.dumps(header))
        return header
