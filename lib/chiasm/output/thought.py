"""The earlier names of `chiasm.output.reasoning`, kept for code that imports them."""

from chiasm.output.reasoning import Kind, Phase, ReasoningParser, phase_after

Thought = ReasoningParser

__all__ = ["Kind", "Phase", "Thought", "phase_after"]
