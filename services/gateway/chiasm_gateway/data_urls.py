"""Reads the bytes out of a data URL, however loosely it was written."""

import binascii
import re
from contextlib import suppress
from functools import partial
from urllib.parse import unquote_to_bytes

import pybase64  # it releases the GIL, and is some thirty times as fast as the standard library

from chiasm.errors import InvalidRequestError
from chiasm.tasks import run_in_thread

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SLICE = re.compile(r".{1,65536}(?<!%)(?<!%.)|.+", re.DOTALL)  # never ends inside an escape


def is_data_url(url: str) -> bool:
    return url[:100].lstrip()[:5].lower() == "data:"


async def read_data_url(url: str, place: str) -> bytes:
    """The media type is not consulted: the encoder finds the format from the bytes."""
    if (start := url.find(",") + 1) == 0:
        raise InvalidRequestError(f"{place} has no comma. Write it as data:image/png;base64,iVBOR...", param=place)
    header = url[max(0, start - 1025) : start - 1]
    is_base64 = "base64" in (parameter.strip().lower() for parameter in header.partition(":")[2].split(";"))
    if is_base64:
        with suppress(ValueError):
            return await run_in_thread(len(url), lambda: pybase64.b64decode(url[start:], validate=True))

    # Escapes are slow to undo. Between two slices, other requests get their turn, and this one can be cancelled.
    data = bytearray()
    for found in _SLICE.finditer(url, start):
        piece = await run_in_thread(len(url), partial(unquote_to_bytes, found[0]))
        data += piece.translate(_URL_SAFE, b" \t\r\n") if is_base64 else piece
    if not is_base64:
        return bytes(data)
    try:
        return await run_in_thread(len(data), partial(_decode_unpadded, data))
    except binascii.Error as error:
        raise InvalidRequestError(f"{place} is not valid base64: {error}.", param=place) from error


def _decode_unpadded(data: bytearray) -> bytes:
    data = data.rstrip(b"=")
    data += b"=" * (-len(data) % 4)
    return pybase64.b64decode(data, validate=True)
