"""What `chiasm bench` sends. Every prompt and picture is new, so no cache has seen it."""

import io
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from chiasm.errors import InvalidRequestError
from chiasm.http_client import read_file

QUESTION = "Describe this image."
SECOND_QUESTION = "Which colours stand out?"


def story_prompt() -> str:
    return f"{random.randrange(10**5, 10**6)} is your story's number. Write a long story about a lighthouse keeper."


def new_prefix() -> str:
    return f"{random.randrange(10**5, 10**6)} is this picture's number."


def load_picture(path: Path | None) -> Image.Image:
    if path is None:
        return Image.effect_mandelbrot((600, 400), (-2, -1, 1, 1), 100).convert("RGB")
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(read_file(path)))).convert("RGB")
    except OSError as error:
        raise InvalidRequestError(f"{path} is not an image, or is damaged.") from error


def unseen_png(picture: Image.Image) -> bytes:
    """The picture with its lowest bits redrawn, which is new to a cache of files, of pixels or of tiles."""
    pixels = np.asarray(picture)
    file = io.BytesIO()
    Image.fromarray(pixels ^ np.random.default_rng().integers(0, 2, pixels.shape, np.uint8)).save(file, "PNG")
    return file.getvalue()
