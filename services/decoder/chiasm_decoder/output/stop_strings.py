"""Watches an answer for stop strings, and lets nothing of one through."""

from bisect import bisect_right
from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], last_word: str = "") -> None:
        """After `last_word`, which opens a tool call, nothing is a stop string."""
        self.found: str | None = None  # once it is set, nothing more may be added
        self._stops = sorted([*stops, last_word] if stops and last_word else stops)
        self._last_word = last_word
        self._held = ""  # the start of what may become a stop string

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """The text that is now certain."""
        if not self._stops:
            return text
        checked, text = len(self._held), self._held + text

        # The stop string that is complete first wins, so the result does not depend on where tokens end.
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (may_stop or stop == self._last_word)
            and (start := text.find(stop, max(0, checked - len(stop) + 1))) >= 0
        ]
        if matches:
            _, start, first = min(matches)
            self._held = ""
            if first == self._last_word:
                self._stops = []
                return text
            self.found = first
            return text[:start]
        # Each start that is passed over is released, so this costs one search for each character of the answer.
        certain = next((start for start in range(len(text)) if self._may_grow_into_stop(text[start:])), len(text))
        self._held = text[certain:]
        return text[:certain]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_grow_into_stop(self, ending: str) -> bool:
        index = bisect_right(self._stops, ending)
        return index < len(self._stops) and self._stops[index].startswith(ending)
