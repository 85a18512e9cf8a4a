"""Which part of a reply each character of the model's output belongs to."""

from enum import Enum
from typing import NamedTuple


class Part(Enum):
    """In order of precedence, for a token that spans several."""

    CONTENT = "content"
    TOOL_CALL = "tool_call"  # between a call's markers
    REASONING = "reasoning"
    MARKER = "marker"  # whatever is in none of the others, such as the whitespace beside a marker


class Span(NamedTuple):
    part: Part
    characters: int
