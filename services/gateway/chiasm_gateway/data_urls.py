"""Reads the bytes out of a data URL, however loosely it was written."""

import binascii
from urllib.parse import unquote_to_bytes

from chiasm.errors import InvalidRequestError

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_data_url(url: str, place: str) -> bytes:
    """The media type is not consulted: the encoder finds the format from the bytes."""
    header, comma, payload = url.lstrip().partition(",")
    if header[:5].lower() != "data:" or not comma:
        raise InvalidRequestError(f"{place} must be a data URL, such as data:image/png;base64,iVBOR...", param=place)
    data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    if "base64" not in (parameter.strip().lower() for parameter in header.split(";")[1:]):
        return data
    data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"{place} is not valid base64: {error}.", param=place) from error
