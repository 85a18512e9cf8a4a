"""Reads the bytes out of a data URL, however loosely it was written."""

import binascii
from urllib.parse import unquote_to_bytes

from chiasm.errors import InvalidRequestError
from chiasm.machine import MIB

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url[:100].lstrip()[:5].lower() == "data:"


def read_data_url(url: str, place: str) -> bytes:
    """The media type is not consulted: the encoder finds the format from the bytes."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise InvalidRequestError(f"{place} has no comma. Write it as data:image/png;base64,iVBOR...", param=place)
    data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    if "base64" not in (parameter.strip().lower() for parameter in header[-1024:].partition(":")[2].split(";")):
        return data

    # In slices, between which other threads get the GIL.
    pieces, rest = [], b""
    try:
        for start in range(0, len(data), MIB):
            rest += data[start : start + MIB].translate(_URL_SAFE, b" \t\r\n")
            whole = max(0, len(rest) // 4 * 4 - 4)
            pieces.append(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        rest = rest.rstrip(b"=")
        return b"".join([*pieces, binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)])
    except binascii.Error as error:
        raise InvalidRequestError(f"{place} is not valid base64: {error}.", param=place) from error
