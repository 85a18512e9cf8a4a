"""Describes a video before its frames are decoded. The encoder's main process uses it without importing FFmpeg."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image


class Clip(NamedTuple):
    """A video's size and length, as if its frames were evenly spaced."""

    width: int
    height: int
    frames: int
    rate: float

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


class SeekIndex(NamedTuple):
    """The timestamps of frames and keyframes, in the stream's time base and in presentation order."""

    frame_times: NDArray[np.int64]
    keyframe_times: NDArray[np.int64]


@dataclass(frozen=True)
class Scan:
    """What reading a video's packets and first frame reveals."""

    clip: Clip
    corrections: list[str]
    transpose: Image.Transpose | None  # makes a frame upright
    starts: NDArray[np.float64] | None  # each frame's time in seconds, if they are not evenly spaced
    index: SeekIndex | None  # None if timestamps do not identify the frames, which must then be counted
    is_sampled: bool = False  # the client has already sampled the frames, so all of them are wanted

    def shown_at(self, even_frame: int) -> int:
        """Maps a frame number of the evenly spaced `clip` to the real frame that is on screen at that time."""
        if self.starts is None:
            return even_frame
        return int(np.searchsorted(self.starts, (even_frame + 0.01) / self.clip.rate, "right")) - 1
