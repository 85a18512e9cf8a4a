"""Labels for the part of a response that each character of the model's output belongs to."""

from enum import Enum
from typing import NamedTuple


class Part(Enum):
    """A part of a response. A token that spans several parts belongs to the one that is listed first."""

    CONTENT = "content"
    TOOL_CALL = "tool_call"  # between a call's markers
    REASONING = "reasoning"
    MARKER = "marker"  # everything else: markers and the whitespace beside them


class Span(NamedTuple):
    """A run of consecutive characters in one part."""

    part: Part
    characters: int
