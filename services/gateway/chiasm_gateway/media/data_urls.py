"""Decodes data URLs, leniently: base64 may be URL-safe, unpadded, percent-encoded or broken into lines."""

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
# Matches a JSON key that ends in "url", up to its value. Neither quote is escaped, so it cannot be inside a string.
_URL_MEMBER = re.compile(rb'url" ?: ?"(?=data:)')
_IMAGE_STARTS = ("/9j/", "iVBORw0K")  # how JPEG and PNG files begin, in base64
_SLICE = re.compile(r".{1,65536}(?<!%)(?<!%.)|.+", re.DOTALL)  # a slice never ends inside a percent escape


def cut_out_long_urls(body: bytes) -> tuple[bytes, dict[str, str]]:
    """Replaces each long data URL in a JSON body with a random name, and returns the URLs by those names.

    This keeps them from the JSON parser, which holds the GIL throughout and is several times slower than a copy.
    """
    rest, urls, kept_from, position = [], {}, 0, 0
    while len(body) - position > MIB and (found := _URL_MEMBER.search(body, position)):
        start, end = found.end(), body.find(b'"', found.end())
        position = max(start, end)
        if end - start > MIB and body.find(b"\\", start, end) < 0:
            with suppress(UnicodeDecodeError):  # the URL stays in the body, and the JSON parser reports the error
                name = secrets.token_hex()
                urls[name] = str(memoryview(body)[start:end], "utf-8")
                rest += [body[kept_from:start], name.encode()]
                kept_from = end
    return b"".join([*rest, body[kept_from:]]), urls


def is_data_url(url: str) -> bool:
    return url[:100].lstrip()[:5].lower() == "data:"


async def read_data_url(url: str, param: str, *, is_video: bool = False) -> bytes:
    """Returns the bytes of a data URL. `param` names the URL in errors.

    The media type is ignored, because the encoder detects the format from the bytes. A video given as comma-separated
    frames, as vLLM accepts it, stays in base64, and the encoder decodes only the frames that it needs.
    """
    start = url.find(",") + 1
    if start == 0:
        raise InvalidRequestError(f"{param} has no comma. Write it as data:image/png;base64,iVBOR...", param=param)
    header = url[max(0, start - 1025) : start - 1]
    is_base64 = "base64" in (parameter.strip().lower() for parameter in header.partition(":")[2].split(";"))
    is_frame_list = is_video and is_base64 and (url.startswith(_IMAGE_STARTS, start) or url.find(",", start) >= 0)
    if is_base64 and not is_frame_list:
        with suppress(ValueError):
            return await run_in_thread(len(url), partial(_decode_standard, url, start))

    # The slow path, for anything but standard base64. Undoing percent escapes takes long, so it is done in slices:
    # between two of them, other requests get their turn and this one can be cancelled.
    data = bytearray(FRAME_LIST_PREFIX if is_frame_list else b"")
    for found in _SLICE.finditer(url, start):
        piece = await run_in_thread(len(url), partial(unquote_to_bytes, found[0]))
        data += piece.translate(_URL_SAFE, b" \t\r\n") if is_base64 else piece
    if is_frame_list or not is_base64:
        return bytes(data)
    try:
        return await run_in_thread(len(data), partial(_decode_unpadded, data))
    except binascii.Error as error:
        raise InvalidRequestError(f"{param} is not valid base64: {error}.", param=param) from error


def _decode_standard(url: str, start: int) -> bytes:
    """Decodes standard base64 in slices, because cutting out the whole payload would copy it with the GIL held."""
    if url.find("=", start, -2) >= 0:
        raise ValueError("padding before the end")
    slices = (url[each : each + MIB] for each in range(start, len(url), MIB))
    return b"".join([pybase64.b64decode(each, validate=True) for each in slices])


def _decode_unpadded(data: bytearray) -> bytes:
    data = data.rstrip(b"=")
    data += b"=" * (-len(data) % 4)
    return pybase64.b64decode(data, validate=True)
