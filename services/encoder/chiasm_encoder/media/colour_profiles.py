"""Converts an image that has an ICC profile to sRGB, which is what a viewer shows."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space
_SRGB = ImageCms.createProfile("sRGB")
_LEVELS = np.linspace(0, 255, 16, dtype=np.uint8)
_SAMPLE_COLOURS = Image.fromarray(np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), -1).reshape(64, 64, 3))
_SRGB_TOLERANCE = 2  # the levels by which different vendors' sRGB profiles may differ


class Conversion(NamedTuple):
    transform: ImageCms.ImageCmsTransform | None
    correction: str = ""


def plan_conversion(image: Image.Image) -> Conversion:
    """Returns the transform to sRGB, without reading pixels. There is none for a profile that is effectively sRGB."""
    if not (data := image.info.get("icc_profile")):
        return Conversion(None)
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
        mode = _MODES.get(profile.profile.xcolor_space.strip())
        if mode != _colour_mode(image):
            return Conversion(None, "colour profile of another colour space ignored")
        transform = ImageCms.buildTransform(profile, _SRGB, _colour_mode(image), "RGB")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        return Conversion(None, "unreadable colour profile ignored")
    if mode != "CMYK":
        sample = _SAMPLE_COLOURS.convert(mode)
        if (
            np.abs(np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))).max()
            <= _SRGB_TOLERANCE
        ):
            return Conversion(None)
    return Conversion(transform, "converted to sRGB from its colour profile")


def to_srgb(image: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    """Applies the transform to an 8-bit image, possibly in place, and keeps its transparency."""
    alpha = None
    if image.has_transparency_data:
        alpha = (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")
    colours = image if image.mode == transform.input_mode else image.convert(transform.input_mode)
    in_place = colours.mode == "RGB" and not colours.readonly
    converted = transform.apply(colours, colours if in_place else None)
    if alpha:
        converted.putalpha(alpha)
    return converted


def _colour_mode(image: Image.Image) -> str:
    if image.mode in ("CMYK", "LAB"):
        return image.mode
    return "L" if Image.getmodebase(image.mode) == "L" else "RGB"
