"""Chooses how this model's output is read: from the flags, or else from the checkpoint."""

from chiasm.errors import StartupError
from chiasm.output.formats import REASONING_FORMATS, TOOL_SYNTAXES, ReasoningFormat, ToolSyntax, detect
from chiasm.settings import DecoderOptions
from chiasm_decoder.prompt.template_input import DESCRIBED_SYNTAX


def choose_markers(options: DecoderOptions, template: str, vocabulary: str) -> ReasoningFormat | None:
    start, end = options.reasoning_start, options.reasoning_end
    if not start and not end:
        if options.reasoning_parser == "auto":
            return detect(REASONING_FORMATS.values(), template, vocabulary)
        return REASONING_FORMATS.get(options.reasoning_parser)
    if not start or not end or options.reasoning_parser != "auto":
        raise StartupError("Give --reasoning-start and --reasoning-end together, and without --reasoning-parser.")
    start, end = start.strip(), end.strip()
    if start.startswith(end) or end.startswith(start):
        raise StartupError("Neither --reasoning-start nor --reasoning-end may be blank, or begin with the other.")
    return ReasoningFormat("custom", start, end)


def choose_syntax(options: DecoderOptions, template: str, vocabulary: str) -> ToolSyntax | None:
    if options.tool_call_parser == "auto":
        return detect(TOOL_SYNTAXES.values(), template, vocabulary) or DESCRIBED_SYNTAX
    return TOOL_SYNTAXES.get(options.tool_call_parser)
