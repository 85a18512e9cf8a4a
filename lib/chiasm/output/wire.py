"""Output formats as decoder.proto carries them."""

from chiasm.errors import MismatchError
from chiasm.output.calls import Tools
from chiasm.output.formats import TOOL_SYNTAXES, ReasoningFormat, ToolSyntax
from chiasm.output.parser import OutputParser
from chiasm.output.thought import Phase
from chiasm.v1.decoder_pb2 import OutputFormat, ReasoningMarkers, Start

_MARKER_FIELDS = [field.name for field in ReasoningMarkers.DESCRIPTOR.fields]


def format_to_wire(markers: ReasoningFormat | None, syntax: ToolSyntax | None) -> OutputFormat:
    reasoning = ReasoningMarkers(**{name: getattr(markers, name) for name in _MARKER_FIELDS}) if markers else None
    return OutputFormat(reasoning=reasoning, tool_syntax=syntax.name if syntax else "")


def syntax_from_wire(output: OutputFormat) -> ToolSyntax | None:
    if output.tool_syntax and output.tool_syntax not in TOOL_SYNTAXES:
        raise later_release(f"the tool-call format {output.tool_syntax!r}")
    return TOOL_SYNTAXES.get(output.tool_syntax)


def phase_from_wire(start: Start) -> Phase:
    if start.phase not in [phase.value for phase in Phase]:
        raise later_release(f"the reasoning phase {start.phase}")
    return Phase(start.phase)


def later_release(subject: str) -> MismatchError:
    """The error for something in a decoder's reply that this release does not know."""
    return MismatchError(f"The decoder is of a later release, and uses {subject}. Upgrade the gateway or this client.")


def parser_for(start: Start, tools: Tools) -> OutputParser:
    """A parser for one choice of the stream that begins with `start`."""
    output, markers = start.output_format, None
    if output.HasField("reasoning"):
        markers = ReasoningFormat(**{name: getattr(output.reasoning, name) for name in _MARKER_FIELDS})
    return OutputParser(markers, phase_from_wire(start), syntax_from_wire(output) if tools else None, tools)
