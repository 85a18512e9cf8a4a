"""JSON that is written as it grows. A long reply as Python objects would take ten times the memory of its text."""

from collections.abc import Iterator
from typing import Any

import orjson

from chiasm.net.admission import ReplyBuffer


class GrowingString:
    def __init__(self, buffer: ReplyBuffer) -> None:
        self.inner = bytearray()  # the JSON between the quotes
        self._buffer = buffer

    def __bool__(self) -> bool:
        return bool(self.inner)

    def add(self, text: str) -> None:
        written = orjson.dumps(text)[1:-1]
        self._buffer.add(len(written))
        self.inner += written


class GrowingArray:
    def __init__(self, buffer: ReplyBuffer) -> None:
        self.inner = bytearray()  # the JSON between the brackets
        self._buffer = buffer

    def add(self, items: list[Any]) -> None:
        if items:
            written = (b"," if self.inner else b"") + orjson.dumps(items)[1:-1]
            self._buffer.add(len(written))
            self.inner += written


def json_parts(value: Any) -> Iterator[bytes | bytearray]:
    """Serializes a value that may hold the two classes above, without copying what they have written."""
    if isinstance(value, GrowingString):
        yield from (b'"', value.inner, b'"')
    elif isinstance(value, GrowingArray):
        yield from (b"[", value.inner, b"]")
    elif isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", orjson.dumps(key))
            yield from json_parts(item)
        yield b"}"
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from json_parts(item)
        yield b"]"
    else:
        yield orjson.dumps(value)
