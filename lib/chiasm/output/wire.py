"""Output formats as decoder.proto carries them."""

from chiasm.output.calls import Tools
from chiasm.output.formats import TOOL_SYNTAXES, ReasoningFormat, ToolSyntax
from chiasm.output.parser import OutputParser
from chiasm.output.thought import Phase
from chiasm.v1.decoder_pb2 import OutputFormat, ReasoningMarkers, Start

_MARKER_FIELDS = [field.name for field in ReasoningMarkers.DESCRIPTOR.fields]


def format_to_wire(markers: ReasoningFormat | None, syntax: ToolSyntax | None) -> OutputFormat:
    reasoning = ReasoningMarkers(**{name: getattr(markers, name) for name in _MARKER_FIELDS}) if markers else None
    return OutputFormat(reasoning=reasoning, tool_syntax=syntax.name if syntax else "")


def parser_for(start: Start, tools: Tools) -> OutputParser:
    """A parser for one choice of the stream that begins with `start`."""
    output, markers = start.output_format, None
    if output.HasField("reasoning"):
        markers = ReasoningFormat(**{name: getattr(output.reasoning, name) for name in _MARKER_FIELDS})
    syntax = TOOL_SYNTAXES[output.tool_syntax] if tools and output.tool_syntax else None
    return OutputParser(markers, Phase(start.phase), syntax, tools)
