"""Decodes a video file into upright RGB frames. Only the current frame is kept in memory."""

import io
import math
from array import array
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import dropwhile
from typing import NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from numpy.typing import NDArray
from PIL import Image

from chiasm.errors import InvalidRequestError
from chiasm_encoder.media.images import require_size, to_rgb
from chiasm_encoder.media.repairs import ends_after_whole_frame
from chiasm_encoder.media.scan import Clip, Scan, SeekIndex

# Playlist formats such as HLS and concat can refer to other files, so they are not allowed.
_CONTAINERS = ("mp4", "mov", "matroska", "webm", "avi", "mpegts", "mpeg", "flv", "ogg", "asf", "gif")
_OPTIONS = {"format_whitelist": ",".join(_CONTAINERS), "protocol_whitelist": "none"}
_FRAMES_A_DECODER_MAY_DROP = 4
# How far a substitute may be from the frame that it replaces. A bad keyframe loses all frames up to the next one.
_SUBSTITUTE_SECONDS = 10
_SHORT_CLIP_PIXELS = 2**29  # summed over all frames; about 20 seconds of 720p
_DECODING_ORDER_ONLY = ("avi", "asf")  # containers that store no presentation time for reordered frames
_MISSING_SECONDS = 1  # how much longer than its packets a header may claim the video is

_TRANSPOSES = {  # by the 2x2 corner of the display matrix that maps (x, y)
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


@dataclass(frozen=True)
class _Packets:
    """A video stream's packets. Times are in units of `time_base`."""

    time_base: Fraction
    times: NDArray[np.int64]  # of the frames that will be shown, in presentation order
    keyframe_times: NDArray[np.int64]  # in the file's order
    last_duration: int
    has_timestamps: bool
    is_damaged: bool
    ends_damaged: bool
    starts_without_keyframe: bool

    def seconds(self) -> NDArray[np.float64]:
        return self.times * float(self.time_base.numerator) / self.time_base.denominator

    def index(self, first_time: int | None) -> SeekIndex | None:
        """Returns the seek index, or None if the timestamps do not identify the frames.

        It starts at `first_time`, the first frame that can be decoded, which in a stream capture may not be the first
        to be shown.
        """
        if not self.has_timestamps or first_time is None:
            return None
        has_unique_times = np.diff(self.times).all()
        has_ordered_keyframes = (np.diff(self.keyframe_times) > 0).all()
        if not has_unique_times or not has_ordered_keyframes:
            return None
        times = self.times[self.times >= first_time]
        return SeekIndex(times, self.keyframe_times) if len(times) else None


def scan(data: bytes, max_pixels: int) -> Scan:
    """Reads a video's packets, and decodes only its first frame, which carries the rotation."""
    with _opened(data) as (container, stream):
        require_size("A frame", max_pixels, (stream.width, stream.height))
        declared_rate, pixel_aspect = float(stream.average_rate or 25), stream.sample_aspect_ratio or 1
        packets = _read_packets(container, stream)
        _require_whole(data, container, stream, packets, declared_rate)
    with (
        _opened(data) as (container, stream),
        closing(_decode(container.demux(stream), stream, max_pixels, set())) as frames,
    ):
        first_try = next(frames, None)
        frame = first_try or next(filter(None, frames), None)
        if frame is None:
            raise _damaged("no frame can be decoded")
    if not first_try and packets.has_timestamps and frame.pts is not None and frame.pts in packets.times[1:]:
        packets = replace(packets, times=packets.times[packets.times >= frame.pts], starts_without_keyframe=True)

    starts = packets.seconds()
    starts -= starts[0]
    last_start, last_duration = float(starts[-1]), float(packets.last_duration * packets.time_base)
    length = 0.0
    if last_start:  # a last frame without a duration gets the average one
        length = last_start + (last_duration or last_start / (len(starts) - 1))
    rate = len(starts) / length if length else declared_rate
    if abs(rate / declared_rate - 1) < 0.01:  # timestamps are rounded
        rate = declared_rate
    is_even = not length or bool((np.abs(starts * rate - np.arange(len(starts))) < 0.5).all())

    corner, size = _display_corner(frame), (max(1, round(frame.width * pixel_aspect)), frame.height)
    is_sideways = corner in _TRANSPOSES and not corner[0]
    width, height = size[::-1] if is_sideways else size
    applies = {
        "turned upright": corner in _TRANSPOSES,
        "stretched to square pixels": pixel_aspect != 1,
        "variable frame rate, sampled by time": not is_even,
        "damaged in places": packets.is_damaged,
        "frames before the first keyframe skipped": packets.starts_without_keyframe,
    }
    corrections = [text for text, holds in applies.items() if holds]
    clip = Clip(width, height, len(starts), rate)
    return Scan(clip, corrections, _TRANSPOSES.get(corner), None if is_even else starts, packets.index(frame.pts))


class FrameReader:
    """Decodes single frames, from the preceding keyframe or onwards from the last frame read, whichever is nearer.

    Seeking must give exactly the pixels that decoding from the start gives. So each frame is checked against the index,
    and at the first mismatch the reader restarts from the beginning and from then on only counts frames. A frame that
    cannot be decoded is skipped, and a neighbouring frame is used in its place.
    """

    def __init__(self, data: bytes, scanned: Scan, max_pixels: int) -> None:
        self.decoded_frames = 0
        self._damaged_times: set[int | None] = set()
        self._data = data
        self._scan = scanned
        self._max_pixels = max_pixels
        self._index = scanned.index
        self._file = ExitStack()
        self._reopen()

    def count_damaged_frames(self) -> int:
        """Counts the damaged frames: all of a short clip's, but in a long one only those decoded so far."""
        if math.prod(self._scan.clip[:3]) <= _SHORT_CLIP_PIXELS:
            self._reopen()
            # Damage beyond the frames that were read is no reason to fail.
            with suppress(InvalidRequestError), _reporting_damage():
                while frame := self._step():
                    if self._index and not self._matches_index(self._index, frame):
                        break
        return len(self._damaged_times)

    def read(self, even_frame: int) -> Image.Image:
        """Returns an upright frame, by its number in the evenly spaced clip. Non-square pixels are not stretched."""
        wanted = self._scan.shown_at(even_frame)
        with _reporting_damage():
            if self._index and not self._seek(self._index, min(wanted, len(self._index.frame_times) - 1)):
                self._index = None
                self._reopen()
            if not self._index:
                self._count_to(wanted)
        if self._damaged_times and self._frame is not None and self._index:
            if abs(wanted - self._position) > _SUBSTITUTE_SECONDS * self._scan.clip.rate:
                raise _damaged(f"no frame within {_SUBSTITUTE_SECONDS} seconds of frame {wanted + 1} can be decoded")
        elif self._frame is None or wanted - self._position > _FRAMES_A_DECODER_MAY_DROP:
            raise _damaged(f"only {self._position + 1} of {self._scan.clip.frames} frames can be decoded")
        has_alpha = any(component.is_alpha for component in self._frame.format.components)
        try:
            image = to_rgb(Image.fromarray(self._frame.to_ndarray(format="rgba" if has_alpha else "rgb24", threads=1)))
        except MemoryError:
            raise
        except (av.FFmpegError, OSError) as error:
            raise InvalidRequestError("The video's colour space cannot be converted to RGB.") from error
        return image if self._scan.transpose is None else image.transpose(self._scan.transpose)

    def _reopen(self) -> None:
        self._file.close()
        self._container, self._stream = self._file.enter_context(_opened(self._data))
        _discard_other_streams(self._container, self._stream)
        self._decode_from(self._container.demux(self._stream))

    def _decode_from(self, packets: "Iterator[av.Packet[av.VideoStream]]") -> None:
        self._frames = _decode(packets, self._stream, self._max_pixels, self._damaged_times)
        self._has_skipped, self._bad_in_a_row = False, 0
        self._frame: av.VideoFrame | None = None
        self._position = -1  # of that frame in the clip

    def _step(self) -> av.VideoFrame | None:
        """Decodes the next good frame, or returns None at the end."""
        for frame in self._frames:
            if frame is not None:
                self._frame, self._position, self._bad_in_a_row = frame, self._position + 1, 0
                self.decoded_frames += 1
                return frame
            self._has_skipped = True
            if not self._index:
                self._position, self._bad_in_a_row = self._position + 1, self._bad_in_a_row + 1
                if self._bad_in_a_row > _SUBSTITUTE_SECONDS * self._scan.clip.rate:
                    raise _damaged(f"no frame can be decoded for {_SUBSTITUTE_SECONDS} seconds")
        return None

    def _count_to(self, wanted: int) -> None:
        """Moves to a frame without the index, by decoding and counting every frame before it."""
        if wanted < self._position:
            self._reopen()
        while self._position < wanted and self._step():
            pass

    def _seek(self, index: SeekIndex, wanted: int, retries: int = 3) -> bool:
        """Moves to a frame, and returns whether every frame on the way matched the index."""
        keyframe = max(0, int(np.searchsorted(index.keyframe_times, index.frame_times[wanted], "right")) - 1)
        start = int(np.searchsorted(index.frame_times, index.keyframe_times[keyframe]))
        if not start - 1 <= self._position <= wanted:
            if not (keyframe and start):
                self._reopen()
            elif self._jump(*map(int, index.keyframe_times[keyframe - 1 : keyframe + 1])):
                self._position = start
            elif self._has_skipped and retries:  # the keyframe is bad, so use the frame before it
                self._position = len(index.frame_times)
                return self._seek(index, start - 1, retries - 1)
            else:
                return False
        while self._position < wanted:
            if not (frame := self._step()):
                return self._has_skipped and self._frame is not None
            if not self._matches_index(index, frame):
                return False
        return True

    def _matches_index(self, index: SeekIndex, frame: av.VideoFrame) -> bool:
        """Returns whether `frame` is the next in the index.

        After a bad packet it may be a later one, and the gap is skipped.
        """
        if self._has_skipped:
            found = max(self._position, int(np.searchsorted(index.frame_times, frame.pts or 0)))
            self._damaged_times.update(index.frame_times[self._position : found].tolist())
            self._position = found
        return self._position < len(index.frame_times) and frame.pts == index.frame_times[self._position]

    def _jump(self, earlier_time: int, time: int) -> bool:
        """Seeks to the keyframe at `time`, and returns whether it decodes as one.

        Containers seek imprecisely, so this seeks to `earlier_time` and skips the packets in between.
        """
        try:
            self._container.seek(earlier_time, stream=self._stream)
            packets = self._container.demux(self._stream)
            self._decode_from(dropwhile(lambda each: not each.is_keyframe or (each.pts or 0) < time, packets))
            while (frame := self._step()) and (frame.pts or 0) < time:
                pass
        except av.FFmpegError:
            return False
        # A stream with intra refresh flags packets as keyframes even though they depend on earlier frames.
        return frame is not None and frame.pts == time and frame.pict_type == PictureType.I


def _read_packets(container: InputContainer, stream: av.VideoStream) -> _Packets:
    """Collects the stream's timestamps without decoding.

    Its loop runs for every frame, so it does as little as it can.
    """
    _discard_other_streams(container, stream)
    times, keyframe_times = array("q"), array("q")
    last, has_timestamps, is_damaged, ends_damaged = None, True, False, False
    starts_without_keyframe = False
    for packet in container.demux(stream):
        if not packet.size:
            continue
        if (time := packet.pts) is None:
            time, has_timestamps = packet.dts or 0, False
        if packet.is_keyframe:
            keyframe_times.append(time)
        ends_damaged = packet.is_corrupt
        if ends_damaged:
            is_damaged = True
        if keyframe_times and not packet.is_discard:  # a capture may begin with frames that cannot be decoded
            times.append(time)
            last = packet
        elif not keyframe_times:
            starts_without_keyframe = True
    if last is None or not stream.time_base:
        raise _damaged("it has no frames")
    shown = np.sort(times)
    if container.format.name in _DECODING_ORDER_ONLY and stream.codec_context.has_b_frames:
        # FFmpeg reconstructs presentation times for some codecs. Times that are already sorted are in decoding order.
        has_timestamps = has_timestamps and not np.array_equal(shown, times)
    duration = last.duration or 0
    return _Packets(
        stream.time_base,
        shown,
        np.array(keyframe_times),
        duration,
        has_timestamps,
        is_damaged,
        ends_damaged,
        starts_without_keyframe,
    )


def _discard_other_streams(container: InputContainer, stream: av.VideoStream) -> None:
    for other in container.streams:
        if other.index != stream.index:
            other.discard = av.stream.Discard.all


def _require_whole(
    data: bytes, container: InputContainer, stream: av.VideoStream, packets: _Packets, rate: float
) -> None:
    """Raises if the file is truncated: it ends inside a frame, or well before its declared duration."""
    if packets.ends_damaged or (container.format.name == "gif" and not ends_after_whole_frame(data)):
        raise _damaged("it ends in the middle of a frame")
    # For a truncated AVI, FFmpeg shortens the duration to what is there, but keeps the declared frame count.
    declared = stream.frames / rate if container.format.name == "avi" else (container.duration or 0) / av.time_base
    least = declared - max(_MISSING_SECONDS, 2 / rate)
    video_end = (int(packets.times[-1]) + packets.last_duration) * packets.time_base
    if video_end < least and (end := _end_of_any_stream(data)) < least:  # the audio may last longer than the video
        raise _damaged(f"it ends after {end:.1f} of {declared:.1f} seconds")


def _end_of_any_stream(data: bytes) -> float:
    """Returns the time, in seconds, at which the file's longest stream ends."""
    with _opened(data) as (container, _):
        ends = []
        for packet in container.demux():
            if packet.size and packet.time_base:
                start = (packet.dts or 0) if packet.pts is None else packet.pts
                ends.append((start + (packet.duration or 0)) * float(packet.time_base))
        return max(ends, default=0)


def _display_corner(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """Returns the 2x2 part of the frame's display matrix that rotates and flips, with entries of -1, 0 or 1."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    matrix = array("i", bytes(side_data))
    scale = max(1, abs(matrix[0]), abs(matrix[1]))
    a, b, c, d = (max(-1, min(1, round(matrix[index] / scale))) for index in (0, 1, 3, 4))
    return a, b, c, d


def _decode(
    packets: "Iterator[av.Packet[av.VideoStream]]", stream: av.VideoStream, max_pixels: int, damaged: set[int | None]
) -> Generator[av.VideoFrame | None, None, None]:
    """Yields frames, and None for a packet that cannot be decoded.

    The timestamps of such packets, and of frames whose errors the codec concealed, are added to `damaged`.
    """
    for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
        try:
            frames = stream.decode(packet)
        except MemoryError:
            raise
        except av.FFmpegError:
            damaged.add(packet.dts if packet.pts is None else packet.pts)
            yield None
            continue
        for frame in frames:
            require_size("A frame", max_pixels, (frame.width, frame.height))
            if frame.is_corrupt:
                damaged.add(frame.pts)
            yield frame


@contextmanager
def _opened(data: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Opens a video, and yields its container and first video stream that is not cover art."""
    try:
        container = av.open(
            io.BytesIO(data), "r", container_options=_OPTIONS, io_open=_refuse_other_files, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError, ValueError) as error:
        known = ", ".join(_CONTAINERS)
        raise InvalidRequestError(f"The file is not a whole video in a known container ({known}).") from error
    with _reporting_damage(), container:
        cover_art = av.stream.Disposition.attached_pic
        streams = [each for each in container.streams.video if cover_art not in each.disposition]
        if not streams or streams[0].codec_context is None:
            raise InvalidRequestError("The file has no video stream that can be decoded.")
        streams[0].codec_context.thread_count = 1  # the vision tower needs the cores
        yield container, streams[0]


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (av.FFmpegError, OSError) as error:
        raise _damaged(error.strerror or type(error).__name__) from error


def _refuse_other_files(url: str, *_: object) -> NoReturn:
    raise PermissionError("A video may not refer to other files.")


def _damaged(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"The video is damaged or incomplete: {cause}.")
