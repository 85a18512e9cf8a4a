"""What is known of a video before its frames are decoded. The encoder's own process holds it, without FFmpeg."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image


class Clip(NamedTuple):
    """A video as if its frames were evenly spaced."""

    width: int
    height: int
    frames: int
    rate: float

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


class SeekIndex(NamedTuple):
    """In the stream's own unit of time, and in the order shown."""

    frame_times: NDArray[np.int64]
    keyframe_times: NDArray[np.int64]


@dataclass(frozen=True)
class Scan:
    clip: Clip
    corrections: list[str]
    turn: Image.Transpose | None
    starts: NDArray[np.float64] | None  # each frame's time in seconds, if they are not evenly spaced
    index: SeekIndex | None  # None if timestamps do not tell the frames apart, so that they must be counted
    is_sampled: bool = False  # the client has chosen its frames, so each of them is wanted

    def shown_at(self, even_frame: int) -> int:
        """The real frame that is on screen when this one of an evenly spaced clip would be."""
        if self.starts is None:
            return even_frame
        return int(np.searchsorted(self.starts, (even_frame + 0.01) / self.clip.rate, "right")) - 1
