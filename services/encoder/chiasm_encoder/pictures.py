"""The one path from a file's bytes to upright RGB pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from chiasm.errors import InvalidRequestError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

Image.MAX_IMAGE_PIXELS = None  # `measure` applies --max-image-pixels in its place


def measure(data: bytes, max_pixels: int) -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    with _opened(data) as image:
        width, height = reversed(image.size) if _orientation(image) in _SIDEWAYS else image.size
    if width * height > max_pixels:
        raise InvalidRequestError(
            f"The image has {width}x{height} pixels, more than the limit of {max_pixels} (--max-image-pixels)."
        )
    return width, height


def decode(data: bytes) -> Image.Image:
    """Transparency goes on white, and an animation gives its first frame."""
    with _opened(data) as image:
        turn = _TURNS.get(_orientation(image))
        pixels = _to_eight_bits(image)
        if pixels.has_transparency_data:
            pixels = Image.alpha_composite(Image.new("RGBA", pixels.size, "white"), pixels.convert("RGBA"))
        pixels = pixels.convert("RGB")
        return pixels if turn is None else pixels.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise InvalidRequestError(f"The file is not an image in a known format ({', '.join(_FORMATS)}).") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders report damage with many kinds of exception
        raise InvalidRequestError(f"The image is damaged or incomplete: {error}") from error


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow turns these itself
    # The base class's method reads only the header, where PNG's own would decode the pixels.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) else 1


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white = 65535 if image.mode != "F" else next(top for top in (1, 255, 65535, np.inf) if not values.max() > top)
    grey = Image.fromarray(np.nan_to_num(values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
