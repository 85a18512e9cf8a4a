"""Reads the bytes out of a data URL, however loosely it was written."""

import binascii
import re
import secrets
from contextlib import suppress
from functools import partial
from urllib.parse import unquote_to_bytes

import pybase64  # it releases the GIL, and is some thirty times as fast as the standard library

from chiasm.errors import InvalidRequestError
from chiasm.media import FRAME_LIST_PREFIX
from chiasm.system.resources import MIB
from chiasm.tasks import run_in_thread

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_URL_MEMBER = re.compile(rb'url" ?: ?"(?=data:)')  # neither quote is escaped, so this is no part of a string
_IMAGE_STARTS = ("/9j/", "iVBORw0K")  # of JPEG and PNG, in base64
_SLICE = re.compile(r".{1,65536}(?<!%)(?<!%.)|.+", re.DOTALL)  # never ends inside an escape


def cut_out_long_urls(body: bytes) -> tuple[bytes, dict[str, str]]:
    """Replaces each long data URL in a JSON body with a random name, and returns the URLs by those names.

    A JSON parser holds the GIL for all of its input, and takes several times as long as copying it does.
    """
    rest, urls, kept_from, position = [], {}, 0, 0
    while len(body) - position > MIB and (found := _URL_MEMBER.search(body, position)):
        start, end = found.end(), body.find(b'"', found.end())
        position = max(start, end)
        if end - start > MIB and body.find(b"\\", start, end) < 0:
            with suppress(UnicodeDecodeError):  # which the parser reports
                urls[name := secrets.token_hex()] = str(memoryview(body)[start:end], "utf-8")
                rest += [body[kept_from:start], name.encode()]
                kept_from = end
    return b"".join([*rest, body[kept_from:]]), urls


def is_data_url(url: str) -> bool:
    return url[:100].lstrip()[:5].lower() == "data:"


async def read_data_url(url: str, place: str, *, is_video: bool = False) -> bytes:
    """The media type is not consulted: the encoder finds the format from the bytes.

    A video that is a list of frames, as vLLM takes it, stays in base64, and the encoder decodes those that it needs.
    """
    if (start := url.find(",") + 1) == 0:
        raise InvalidRequestError(f"{place} has no comma. Write it as data:image/png;base64,iVBOR...", param=place)
    header = url[max(0, start - 1025) : start - 1]
    is_base64 = "base64" in (parameter.strip().lower() for parameter in header.partition(":")[2].split(";"))
    is_frame_list = is_video and is_base64 and (url.startswith(_IMAGE_STARTS, start) or url.find(",", start) >= 0)
    if is_base64 and not is_frame_list:
        with suppress(ValueError):
            return await run_in_thread(len(url), partial(_decode_plain, url, start))

    # Escapes are slow to undo. Between two slices, other requests get their turn, and this one can be cancelled.
    data = bytearray(FRAME_LIST_PREFIX if is_frame_list else b"")
    for found in _SLICE.finditer(url, start):
        piece = await run_in_thread(len(url), partial(unquote_to_bytes, found[0]))
        data += piece.translate(_URL_SAFE, b" \t\r\n") if is_base64 else piece
    if is_frame_list or not is_base64:
        return bytes(data)
    try:
        return await run_in_thread(len(data), partial(_decode_unpadded, data))
    except binascii.Error as error:
        raise InvalidRequestError(f"{place} is not valid base64: {error}.", param=place) from error


def _decode_plain(url: str, start: int) -> bytes:
    """In slices, because cutting the payload out of the URL would copy all of it with the GIL held."""
    if url.find("=", start, -2) >= 0:
        raise ValueError("padding before the end")
    slices = (url[each : each + MIB] for each in range(start, len(url), MIB))
    return b"".join([pybase64.b64decode(each, validate=True) for each in slices])


def _decode_unpadded(data: bytearray) -> bytes:
    data = data.rstrip(b"=")
    data += b"=" * (-len(data) % 4)
    return pybase64.b64decode(data, validate=True)
