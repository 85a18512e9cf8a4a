"""Turns one choice's token bytes into text: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    def __init__(self, stop_strings: Sequence[str] = (), *, drop_first_space: bool = False) -> None:
        self.stop_string: str | None = None  # set once one has been met; nothing may be added after that
        self._stop_strings = stop_strings
        self._drop_space = drop_first_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # the start of what may become a stop string

    def add(self, piece: bytes, *, may_stop: bool = True) -> str:
        """The text that is now certain."""
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        checked = len(self._held)
        text = self._held + self._utf8.decode(piece)
        if not self._stop_strings:
            return text

        # The stop string that is complete first wins, so the result does not depend on where tokens end.
        found = [
            (start + len(stop), start, stop)
            for stop in self._stop_strings
            if may_stop and (start := text.find(stop, max(0, checked - len(stop) + 1))) >= 0
        ]
        if found:
            _, start, self.stop_string = min(found)
            self._held = ""
            return text[:start]
        certain = min(_start_of_overlap(text, stop) for stop in self._stop_strings)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back. A character cut short by the end of the answer is left out."""
        held, self._held = self._held, ""
        return held


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
