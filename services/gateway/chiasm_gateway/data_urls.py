"""Reads the bytes out of a data URL, however loosely it was written."""

import binascii
import re
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import pybase64  # it releases the GIL, and is some thirty times as fast as the standard library

from chiasm.errors import InvalidRequestError

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SLICE = re.compile(r".{1,65536}(?<!%)(?<!%.)|.+", re.DOTALL)  # never ends inside an escape


def is_data_url(url: str) -> bool:
    return url[:100].lstrip()[:5].lower() == "data:"


def read_data_url(url: str, place: str) -> bytes:
    """The media type is not consulted: the encoder finds the format from the bytes."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise InvalidRequestError(f"{place} has no comma. Write it as data:image/png;base64,iVBOR...", param=place)
    is_base64 = "base64" in (parameter.strip().lower() for parameter in header[-1024:].partition(":")[2].split(";"))
    if is_base64:
        with suppress(ValueError):
            return pybase64.b64decode(payload, validate=True)

    # In slices, between which other threads get the GIL.
    slices = [unquote_to_bytes(found[0]) for found in _SLICE.finditer(payload)]
    if not is_base64:
        return b"".join(slices)
    data = b"".join(piece.translate(_URL_SAFE, b" \t\r\n") for piece in slices).rstrip(b"=")
    try:
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"{place} is not valid base64: {error}.", param=place) from error
