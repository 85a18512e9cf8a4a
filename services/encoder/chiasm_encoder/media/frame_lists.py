"""Reads a video that is given as a list of images, in the form that `chiasm.media.FRAME_LIST_PREFIX` describes."""

import binascii
from collections.abc import Callable
from typing import TypeVar

import pybase64
from PIL import Image

from chiasm.errors import InvalidRequestError
from chiasm.media import FRAME_LIST_PREFIX
from chiasm_encoder.media import images
from chiasm_encoder.media.scan import Clip, Scan

_Result = TypeVar("_Result")

_FRAMES_PER_SECOND = 1  # as vLLM assumes


def is_frame_list(data: bytes) -> bool:
    return data.startswith(FRAME_LIST_PREFIX)


class FrameList:
    """Reads a list of base64 images as a video, with the same methods as `videos.FrameReader`."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        self._frames = data.rstrip(b",").split(b",")[1:]
        self._max_pixels = max_pixels

    def scan(self) -> Scan:
        """Reads every frame's header, and no pixels."""
        if not self._frames:
            raise InvalidRequestError("The video's list of frames is empty.")
        first = self._with_frame(0, images.measure)
        corrections = dict.fromkeys(first.corrections)
        for index in range(1, len(self._frames)):
            header = self._with_frame(index, images.measure)
            if header.size != first.size:
                sizes = ["{}x{}".format(*each.size) for each in (header, first)]
                raise InvalidRequestError(
                    f"Frame {index + 1} has {sizes[0]} pixels and the first has {sizes[1]}. "
                    "All frames must have the same size."
                )
            corrections |= dict.fromkeys(header.corrections)
        clip = Clip(*first.size, len(self._frames), _FRAMES_PER_SECOND)
        return Scan(clip, list(corrections), transpose=None, starts=None, index=None, is_sampled=True)

    def read(self, frame: int) -> Image.Image:
        return self._with_frame(frame, images.decode)

    def count_damaged_frames(self) -> int:
        """Returns 0, because a frame that cannot be read fails the request and is never skipped."""
        return 0

    def _with_frame(self, index: int, read: Callable[[bytes, int], _Result]) -> _Result:
        """Calls `read` on one frame's bytes, and adds the frame's number to any error."""
        text = self._frames[index].rstrip(b"=")
        try:
            return read(pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True), self._max_pixels)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"Frame {index + 1}: {error}") from error
        except binascii.Error as error:
            raise InvalidRequestError(f"Frame {index + 1} is not valid base64: {error}.") from error
