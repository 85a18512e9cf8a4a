"""The one path from a video's bytes to upright RGB frames. Only the frame in hand is ever kept."""

import io
from array import array
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import av
from PIL import Image

from chiasm.errors import ChiasmError, InvalidRequestError
from chiasm_encoder.families import Clip

# Playlists and scripts such as HLS and concat name other files, so they are not on this list.
_CONTAINERS = ("mp4", "mov", "matroska", "webm", "avi", "mpegts", "mpeg", "flv", "ogg", "asf", "gif")
_OPTIONS = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "none"}
_FRAMES_A_DECODER_MAY_DROP = 4
_MISSING_SECONDS = 1  # that a header may claim beyond the last frame
_TURNS = {90: Image.Transpose.ROTATE_90, 180: Image.Transpose.ROTATE_180, 270: Image.Transpose.ROTATE_270}


@dataclass(frozen=True)
class Scan:
    clip: Clip
    corrections: list[str]
    starts: "array[float] | None"  # each frame's time, if they are not evenly spaced

    def shown_at(self, even_frame: int) -> int:
        """The real frame that is on screen when this one of an evenly spaced clip would be."""
        if self.starts is None:
            return even_frame
        return bisect_right(self.starts, (even_frame + 0.01) / self.clip.rate) - 1


def scan(data: bytes, max_pixels: int) -> Scan:
    """Reads every packet, and decodes only the first frame, which says how the phone was held."""
    with _opened(data) as (container, stream):
        _require_size(stream.width, stream.height, max_pixels)
        times, last = array("d"), 0.0
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise _damaged("it ends in the middle of a frame")
            if packet.size and not packet.is_discard:
                time = packet.pts if packet.pts is not None else packet.dts
                times.append(float((time or 0) * packet.time_base))
                last = float((packet.duration or 0) * packet.time_base)
        declared_rate = float(stream.average_rate or stream.guessed_rate or 25)
        declared_end = _declared_end(container, stream)
    if not times:
        raise _damaged("it has no frames")
    if max(times) + last < declared_end - max(_MISSING_SECONDS, 2 / declared_rate):
        raise _damaged(f"it ends after {max(times):.1f} of {declared_end:.1f} seconds")

    first = min(times)
    starts = array("d", (time - first for time in sorted(times)))
    rate = len(starts) / (starts[-1] + (last or starts[-1] / (len(starts) - 1))) if starts[-1] else declared_rate
    rate = declared_rate if abs(rate / declared_rate - 1) < 0.01 else rate  # timestamps are rounded
    is_even = not starts[-1] or all(abs(start * rate - index) < 0.5 for index, start in enumerate(starts))
    with closing(_frames(data, max_pixels)) as frames:
        if (frame := next(frames, None)) is None:
            raise _damaged("no frame can be decoded")
    turn = frame.rotation % 360
    size = (frame.height, frame.width) if turn in (90, 270) else (frame.width, frame.height)
    applies = {f"turned upright ({turn} degrees)": turn in _TURNS, "variable frame rate, sampled by time": not is_even}
    return Scan(
        Clip(*size, len(starts), rate), [text for text, holds in applies.items() if holds], None if is_even else starts
    )


class FrameReader:
    """Decodes onwards from the last frame asked for, and starts again for an earlier one."""

    def __init__(self, data: bytes, scanned: Scan, max_pixels: int) -> None:
        self._scan = scanned
        self._open = partial(_frames, data, max_pixels)
        self._frames = self._open()
        self._position = -1
        self._frame: av.VideoFrame | None = None

    def read(self, even_frame: int) -> Image.Image:
        wanted = self._scan.shown_at(even_frame)
        if wanted < self._position:
            self._frames, self._position = self._open(), -1
        while self._position < wanted and (frame := next(self._frames, None)) is not None:
            self._frame, self._position = frame, self._position + 1
        if self._frame is None or wanted - self._position > _FRAMES_A_DECODER_MAY_DROP:
            raise _damaged(f"only {self._position + 1} of {self._scan.clip.frames} frames can be decoded")
        image, turn = Image.fromarray(self._frame.to_ndarray(format="rgb24")), _TURNS.get(self._frame.rotation % 360)
        return image if turn is None else image.transpose(turn)


def _declared_end(container: av.container.InputContainer, stream: av.VideoStream) -> float:
    """The container's own length counts only if no other stream can be the longer."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _frames(data: bytes, max_pixels: int) -> Generator[av.VideoFrame, None, None]:
    with _opened(data) as (container, stream):
        stream.codec_context.thread_count = 1  # the tower needs the cores
        for frame in container.decode(stream):
            _require_size(frame.width, frame.height, max_pixels)
            yield frame


@contextmanager
def _opened(data: bytes) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    try:
        container = av.open(
            io.BytesIO(data), "r", container_options=_OPTIONS, io_open=_refuse, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError, ValueError) as error:
        known = ", ".join(_CONTAINERS)
        raise InvalidRequestError(f"The file is not a whole video in a known container ({known}).") from error
    try:
        with container:
            streams = [
                each for each in container.streams.video if av.stream.Disposition.attached_pic not in each.disposition
            ]
            if not streams or streams[0].codec_context is None:
                raise InvalidRequestError("The file has no video stream that can be decoded.")
            yield container, streams[0]
    except (ChiasmError, MemoryError):
        raise
    except (av.FFmpegError, OSError) as error:
        raise _damaged(error.strerror or type(error).__name__) from error


def _refuse(url: str, *_: object) -> NoReturn:
    raise PermissionError("A video may not refer to other files.")


def _require_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequestError(
            f"A frame has {width}x{height} pixels, more than the limit of {max_pixels} (--max-image-pixels)."
        )


def _damaged(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"The video is damaged or incomplete: {cause}.")
