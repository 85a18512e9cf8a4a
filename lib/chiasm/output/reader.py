"""Reading text that arrives in pieces, as if it were all there.

A parser is a generator that yields whenever it needs more text. It never sees where a piece ended, so how the
text was cut cannot change its result.
"""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Reading: TypeAlias = Generator[None, None, _Result]
Sink: TypeAlias = Callable[[str], object]


class Reader:
    def __init__(self) -> None:
        self.text = ""  # arrived and not yet taken
        self.position = 0  # how many characters have been taken
        self.has_ended = False
        self.record: list[str] | None = None  # while it is a list, it gets all that is taken

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.position += len(taken)
        if self.record is not None:
            self.record.append(taken)
        return taken

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while not self.text and not self.has_ended:
            yield
        return self.text[:1]

    def sees(self, *literals: str) -> Reading[str]:
        """The literal that comes next, or "". None may be the start of another."""
        while True:
            if found := next((literal for literal in literals if literal and self.text.startswith(literal)), ""):
                return found
            if self.has_ended or not any(literal.startswith(self.text) for literal in literals if literal):
                return ""
            yield

    def skip(self, *literals: str) -> Reading[str]:
        return self.take(len((yield from self.sees(*literals))))

    def space(self) -> Reading[str]:
        taken = ""
        while (yield from self.peek()).isspace():
            taken += self.take(len(self.text) - len(self.text.lstrip()))
        return taken

    def skip_loosely(self, literal: str) -> Reading[bool]:
        """Take a literal with any spacing, or as many of its words as are there."""
        for word in literal.split():
            yield from self.space()
            if not (yield from self.skip(word)):
                return False
        return True

    def until(self, sink: Sink, *markers: str, trim: bool = True) -> Reading[bool]:
        """Pass text on up to a marker, and say whether one came. No marker may hold another.

        The marker is left to be taken, and with `trim` so is the whitespace before it.
        """
        while True:
            found = [start for marker in markers if (start := self.text.find(marker)) >= 0]
            if self.has_ended and not found:
                sink(self.take(len(self.text)))
                return False
            end = min(found or [start_of_overlap(self.text, marker) for marker in markers], default=len(self.text))
            sink(self.take(len(self.text[:end].rstrip()) if trim and markers else end))
            if found:
                return True
            yield


def start_of_overlap(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` begins."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
