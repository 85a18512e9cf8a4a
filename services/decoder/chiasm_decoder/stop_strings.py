"""Watches an answer for stop strings, and lets nothing of one through."""

from collections.abc import Sequence

from chiasm.output.reader import start_of_overlap


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None  # once it is set, nothing more may be added
        self._stops = stops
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
            if may_stop and (start := text.find(stop, max(0, checked - len(stop) + 1))) >= 0
        ]
        if matches:
            _, start, self.found = min(matches)
            self._held = ""
            return text[:start]
        certain = min(start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held
