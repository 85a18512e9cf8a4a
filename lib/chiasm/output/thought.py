"""Tells reasoning from answer in one choice's text."""

from collections.abc import Callable
from enum import Enum, IntEnum
from functools import partial

from chiasm.output.formats import ReasoningFormat
from chiasm.output.reader import Reader, Reading


class Phase(IntEnum):
    """Numbered as in decoder.proto."""

    ANSWER = 0
    UNDECIDED = 1  # a thought may still be opened
    OPENED = 2  # a thought is open and still empty
    REASONING = 3
    CLOSED = 4  # a thought is over, and the answer has not begun


class Kind(Enum):
    MARKER = "marker"  # with the whitespace beside it
    REASONING = "reasoning"
    ANSWER = "answer"


class Thought:
    """Cuts text into labelled pieces. Joined, they are the text again."""

    def __init__(self, markers: ReasoningFormat | None, phase: Phase) -> None:
        self.phase = phase if markers else Phase.ANSWER
        self._reader = Reader()
        self._pieces: list[tuple[Kind, str]] = []
        self._reading = self._read(markers) if markers else self._reader.until(self._sink(Kind.ANSWER))

    @property
    def is_open(self) -> bool:
        return self.phase in (Phase.OPENED, Phase.REASONING)

    @property
    def unfinished_marker(self) -> str:
        """The end of the text so far, if it may be the start of a marker."""
        return self._reader.text.lstrip()

    def feed(self, text: str, *, last: bool = False) -> list[tuple[Kind, str]]:
        """The pieces that are now certain. With `last`, all that remain."""
        self._reader.text += text
        self._reader.has_ended = last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _sink(self, kind: Kind) -> Callable[[str], None]:
        return partial(self._add, kind)

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append((kind, text))
            if kind is not Kind.MARKER:
                self.phase = Phase.REASONING if kind is Kind.REASONING else Phase.ANSWER

    def _read(self, markers: ReasoningFormat) -> Reading[bool]:
        reader, answer = self._reader, self._sink(Kind.ANSWER)
        is_wrapped = self.phase is Phase.ANSWER  # the prompt holds the answer's start, and so its wrapper's
        if self.phase is Phase.UNDECIDED:
            space = yield from reader.space()
            has_marker = yield from reader.sees(markers.start, markers.end, markers.answer_start)
            self._add(Kind.MARKER if has_marker else Kind.ANSWER, space)
            self.phase = Phase.CLOSED if has_marker else Phase.ANSWER
        if self.phase is Phase.CLOSED:
            yield from self._take(markers.start, then=Phase.OPENED)
        if self.is_open:
            while self.phase is Phase.OPENED and (yield from self._take(markers.start)):
                pass  # some models write it again after the prompt's
            yield from reader.until(self._sink(Kind.REASONING), markers.end)
            if not (yield from self._take(markers.end, then=Phase.CLOSED)):
                return False
        if self.phase is Phase.CLOSED:
            while (yield from self._take(markers.end)):
                pass
            is_wrapped = yield from self._take(markers.answer_start)
        if is_wrapped and markers.answer_end and (yield from reader.until(answer, markers.answer_end)):
            yield from self._take(markers.answer_end)
        return (yield from reader.until(answer))

    def _take(self, marker: str, then: Phase | None = None) -> Reading[bool]:
        """Take whitespace, then the marker and the whitespace after it if it is next."""
        self._add(Kind.MARKER, (yield from self._reader.space()))
        if not (yield from self._reader.skip(marker)):
            return False
        self.phase = self.phase if then is None else then
        self._add(Kind.MARKER, marker + (yield from self._reader.space()))
        return True


def phase_after(prompt: str, begun_answer: str, markers: ReasoningFormat | None) -> Phase:
    """Where output starts. Only the prompt's very end counts, so markers in messages mislead nobody.

    `begun_answer` is the text of a final assistant message that is being continued.
    """
    if markers is None:
        return Phase.ANSWER
    if begun_answer.strip():
        thought = Thought(markers, Phase.UNDECIDED)
        thought.feed(begun_answer, last=True)
        return thought.phase
    if prompt.rstrip().endswith(markers.end):
        return Phase.CLOSED
    return Phase.OPENED if prompt.rstrip().endswith(markers.start) else Phase.UNDECIDED
