"""The one path from a video's bytes to upright RGB frames. Only the frame in hand is ever kept."""

import io
from array import array
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from typing import NoReturn

import av
from av.container import InputContainer
from PIL import Image

from chiasm.errors import InvalidRequestError
from chiasm_encoder.families import Clip
from chiasm_encoder.pictures import to_rgb

# Playlists and scripts such as HLS and concat name other files, so they are not on this list.
_CONTAINERS = ("mp4", "mov", "matroska", "webm", "avi", "mpegts", "mpeg", "flv", "ogg", "asf", "gif")
_OPTIONS = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "none"}
_FRAMES_A_DECODER_MAY_DROP = 4
_MISSING_SECONDS = 1  # that a header may claim beyond the last packet

_TURNS = {  # by the corner of the display matrix that maps (x, y)
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


@dataclass(frozen=True)
class Scan:
    clip: Clip
    corrections: list[str]
    turn: Image.Transpose | None
    starts: "array[float] | None"  # each frame's time, if they are not evenly spaced

    def shown_at(self, even_frame: int) -> int:
        """The real frame that is on screen when this one of an evenly spaced clip would be."""
        if self.starts is None:
            return even_frame
        return bisect_right(self.starts, (even_frame + 0.01) / self.clip.rate) - 1


@dataclass
class _Packets:
    times: "array[float]" = field(default_factory=lambda: array("d"))  # of the frames that will be shown
    last_duration: float = 0
    end: float = 0  # of any stream
    has_keyframe: bool = False
    is_damaged: bool = False
    ends_damaged: bool = False


def scan(data: bytes, max_pixels: int) -> Scan:
    """Reads every packet, and decodes only the first frame, which says how the phone was held."""
    with _opened(data) as (container, stream):
        _require_size(stream.width, stream.height, max_pixels)
        declared_rate, pixel_aspect = float(stream.average_rate or 25), stream.sample_aspect_ratio or 1
        packets = _read_packets(container, stream)
        _require_whole(data, container, stream, packets, declared_rate)
    with closing(_frames(data, max_pixels)) as frames:
        if (frame := next(frames, None)) is None:
            raise _damaged("no frame can be decoded")

    first = min(packets.times)
    starts = array("d", (time - first for time in sorted(packets.times)))
    length = starts[-1] and starts[-1] + (packets.last_duration or starts[-1] / (len(starts) - 1))
    rate = len(starts) / length if length else declared_rate
    rate = declared_rate if abs(rate / declared_rate - 1) < 0.01 else rate  # timestamps are rounded
    is_even = not length or all(abs(start * rate - index) < 0.5 for index, start in enumerate(starts))

    corner, size = _display_corner(frame), (max(1, round(frame.width * pixel_aspect)), frame.height)
    width, height = size[::-1] if corner in _TURNS and not corner[0] else size
    applies = {
        "turned upright": corner in _TURNS,
        "stretched to square pixels": pixel_aspect != 1,
        "variable frame rate, sampled by time": not is_even,
        "damaged in places": packets.is_damaged,
    }
    corrections = [text for text, holds in applies.items() if holds]
    return Scan(Clip(width, height, len(starts), rate), corrections, _TURNS.get(corner), None if is_even else starts)


class FrameReader:
    """Decodes onwards from the last frame asked for, and starts again for an earlier one."""

    def __init__(self, data: bytes, scanned: Scan, max_pixels: int) -> None:
        self._scan = scanned
        self._open = partial(_frames, data, max_pixels)
        self._frames = self._open()
        self._position = -1
        self._frame: av.VideoFrame | None = None

    def read(self, even_frame: int) -> Image.Image:
        """In the file's own pixels, which may not be square."""
        wanted = self._scan.shown_at(even_frame)
        if wanted < self._position:
            self._frames, self._position = self._open(), -1
        while self._position < wanted and (frame := next(self._frames, None)) is not None:
            self._frame, self._position = frame, self._position + 1
        if self._frame is None or wanted - self._position > _FRAMES_A_DECODER_MAY_DROP:
            raise _damaged(f"only {self._position + 1} of {self._scan.clip.frames} frames can be decoded")
        has_alpha = any(component.is_alpha for component in self._frame.format.components)
        try:
            image = to_rgb(Image.fromarray(self._frame.to_ndarray(format="rgba" if has_alpha else "rgb24")))
        except (av.FFmpegError, OSError) as error:
            raise InvalidRequestError("The video's colour space cannot be converted to RGB.") from error
        return image if self._scan.turn is None else image.transpose(self._scan.turn)


def _read_packets(container: InputContainer, stream: av.VideoStream) -> _Packets:
    found = _Packets()
    for packet in container.demux():
        if not packet.size or not packet.time_base:
            continue
        ticks = packet.dts if packet.pts is None else packet.pts
        time, duration = (float((each or 0) * packet.time_base) for each in (ticks, packet.duration))
        found.end = max(found.end, time + duration)
        if packet.stream_index == stream.index:
            found.has_keyframe |= packet.is_keyframe  # a capture may begin with frames that cannot be decoded
            found.is_damaged |= packet.is_corrupt
            found.ends_damaged = packet.is_corrupt
            if found.has_keyframe and not packet.is_discard:
                found.times.append(time)
                found.last_duration = duration
    return found


def _require_whole(
    data: bytes, container: InputContainer, stream: av.VideoStream, packets: _Packets, rate: float
) -> None:
    if not packets.times:
        raise _damaged("it has no frames")
    if packets.ends_damaged or (container.format.name == "gif" and not data.rstrip(b"\0").endswith(b";")):
        raise _damaged("it ends in the middle of a frame")
    # FFmpeg shortens a cut AVI's duration to what is there, and leaves its count of frames.
    declared = stream.frames / rate if container.format.name == "avi" else (container.duration or 0) / av.time_base
    if packets.end < declared - max(_MISSING_SECONDS, 2 / rate):
        raise _damaged(f"it ends after {packets.end:.1f} of {declared:.1f} seconds")


def _display_corner(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    matrix = array("i", bytes(side_data))
    scale = max(1, abs(matrix[0]), abs(matrix[1]))
    a, b, c, d = (max(-1, min(1, round(matrix[index] / scale))) for index in (0, 1, 3, 4))
    return a, b, c, d


def _frames(data: bytes, max_pixels: int) -> Generator[av.VideoFrame, None, None]:
    with _opened(data) as (container, stream):
        stream.codec_context.thread_count = 1  # the tower needs the cores
        for packet in dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream)):
            for frame in stream.decode(packet):
                _require_size(frame.width, frame.height, max_pixels)
                yield frame


@contextmanager
def _opened(data: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        container = av.open(
            io.BytesIO(data), "r", container_options=_OPTIONS, io_open=_refuse, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError, ValueError) as error:
        known = ", ".join(_CONTAINERS)
        raise InvalidRequestError(f"The file is not a whole video in a known container ({known}).") from error
    try:
        with container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [each for each in container.streams.video if cover_art not in each.disposition]
            if not streams or streams[0].codec_context is None:
                raise InvalidRequestError("The file has no video stream that can be decoded.")
            yield container, streams[0]
    except (av.FFmpegError, OSError) as error:
        raise _damaged(error.strerror or type(error).__name__) from error


def _refuse(url: str, *_: object) -> NoReturn:
    raise PermissionError("A video may not refer to other files.")


def _require_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        limit = f"the limit of {max_pixels} (--max-image-pixels)"
        raise InvalidRequestError(f"A frame has {width}x{height} pixels, more than {limit}.")


def _damaged(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"The video is damaged or incomplete: {cause}.")
