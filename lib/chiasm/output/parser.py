"""Parses one choice's text into events. Streamed and non-streamed responses use this same parser."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

from chiasm.output.calls import Arguments, Call, Content, ToolCallParser, Tools
from chiasm.output.formats import ReasoningFormat, ToolSyntax
from chiasm.output.parts import Part, Span
from chiasm.output.reasoning import Kind, Phase, ReasoningParser


@dataclass(frozen=True)
class Reasoning:
    """An event with the next piece of the model's reasoning."""

    text: str


Event: TypeAlias = Reasoning | Content | Call | Arguments

_PARTS = {Kind.ANSWER: Part.CONTENT, Kind.REASONING: Part.REASONING, Kind.MARKER: Part.MARKER}


class OutputParser:
    """Incrementally splits one choice's text into reasoning, content and tool calls.

    The result does not depend on how the text is cut into pieces. `parser_for` builds one for a decoder's stream.
    """

    def __init__(self, markers: ReasoningFormat | None, phase: Phase, syntax: ToolSyntax | None, tools: Tools) -> None:
        """`phase` is where the prompt ends. Tool calls are parsed only in the answer, and only if there are `tools`."""
        self.spans: list[Span] = []  # label the text that the last `feed` classified, in order
        self._undecided: deque[Span] = deque()  # starts at the first answer text that may still become a call
        self._reasoning = ReasoningParser(markers, phase)
        self._calls = ToolCallParser(syntax, tools) if syntax and tools else None

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """Takes the next piece of text, and returns the events that are now certain.

        Text that may be the start of a marker is held back; pass `last=True` with the final piece to flush it. Adjacent
        text events of one type are merged.
        """
        reasoning = answer = ""
        for kind, piece in self._reasoning.feed(text, last=last):
            self._undecided.append(Span(_PARTS[kind], len(piece)))
            if kind is Kind.ANSWER:
                answer += piece
            elif kind is Kind.REASONING:
                reasoning += piece
        events: list[Event] = [Reasoning(reasoning)] if reasoning else []
        if self._calls:
            for event_type, group in groupby(self._calls.feed(answer, last=last), type):
                run: list[Any] = list(group)
                if event_type is Call:
                    events += run
                else:
                    events.append(event_type("".join(event.text for event in run)))
        elif answer:
            events.append(Content(answer))
        answer_spans = self._calls.spans if self._calls else [Span(Part.CONTENT, len(answer))]
        self.spans = list(self._merge_spans(answer_spans))
        return events

    def _merge_spans(self, answer_spans: list[Span]) -> Iterator[Span]:
        """Interleaves the answer's spans with those of reasoning and markers, in the order of the text."""
        undecided = self._undecided
        for part, left in answer_spans:
            while left:
                head = undecided.popleft()
                if head.part is not Part.CONTENT:
                    yield head
                    continue
                taken = min(left, head.characters)
                yield Span(part, taken)
                left -= taken
                if taken < head.characters:
                    undecided.appendleft(Span(Part.CONTENT, head.characters - taken))
        while undecided and undecided[0].part is not Part.CONTENT:
            yield undecided.popleft()
