"""Defines the reasoning and tool-call formats that models use.

A format's `signs` are the strings by which `detect` recognizes it: in the chat template, or failing that among the
checkpoint's added tokens and model type. The first format in a table that matches is used.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags that a model writes around its reasoning, such as <think> and </think>."""

    name: str
    start: str
    end: str
    answer_start: str = ""  # a wrapper around the answer, for models that write one
    answer_end: str = ""
    signs: tuple[str, ...] = ()

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.start, self.end, self.answer_start, self.answer_end) if marker]


@dataclass(frozen=True)
class ToolSyntax:
    """A tool-call format. A call is `start`, a body and `end`.

    The strings are exactly as the model writes them, but parsing ignores their whitespace. `body` is one of:

    object: {"name": NAME, "<arguments_key>": ARGUMENTS}
    named:  NAME, `before_arguments`, ARGUMENTS
    pairs:  NAME, then a tagged key and a tagged value for each argument
    """

    name: str
    body: Literal["object", "named", "pairs"]
    start: str = ""  # if empty, a call must name a declared tool and come at the start of the answer
    end: str = ""
    arguments_key: str = "arguments"
    before_arguments: str = "\n"
    group_start: str = ""  # with `group_end`, encloses all the calls of an answer
    group_end: str = ""
    result_role: str = "tool"  # the chat role of a tool's result
    signs: tuple[str, ...] = ()

    @property
    def opener(self) -> str:
        """The marker to search for in an answer, to find where its calls begin."""
        return (self.group_start or self.start).strip()

    @property
    def markers(self) -> list[str]:
        tags = [KEY_START, KEY_END, VALUE_START, VALUE_END] if self.body == "pairs" else []
        return [marker for marker in (self.start, self.end, self.group_start, self.group_end, *tags) if marker]


KEY_START, KEY_END, VALUE_START, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

_THINK = ("<think>", "</think>")
REASONING_FORMATS = {
    row.name: row
    for row in (
        ReasoningFormat("glm41v", *_THINK, "<answer>", "</answer>", signs=("<answer>",)),
        ReasoningFormat("think", *_THINK, signs=_THINK),
        ReasoningFormat("marco_o1", "<Thought>", "</Thought>", "<Output>", "</Output>", signs=("<Thought>",)),
        ReasoningFormat("kimi", "◁think▷", "◁/think▷", signs=("think▷", "kimi_vl")),
    )
}

TOOL_SYNTAXES = {
    row.name: row
    for row in (
        ToolSyntax("glm45", "pairs", "<tool_call>", "\n</tool_call>", signs=(KEY_START,)),
        ToolSyntax(
            "deepseek",
            "named",
            start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            before_arguments="\n```json\n",
            end="\n```<｜tool▁call▁end｜>",
            group_start="<｜tool▁calls▁begin｜>",
            group_end="<｜tool▁calls▁end｜>",
            signs=("<｜tool▁calls▁begin｜>",),
        ),
        ToolSyntax(
            "internlm",
            "object",
            start="<|action_start|><|plugin|>\n",
            end="<|action_end|>",
            arguments_key="parameters",
            result_role="environment",
            signs=("<|action_start|>",),
        ),
        ToolSyntax("hermes", "object", "<tool_call>\n", "\n</tool_call>", signs=("<tool_call>",)),
        ToolSyntax("llama3", "object", arguments_key="parameters", signs=("<|start_header_id|>",)),
        ToolSyntax("glm4", "named", result_role="observation", signs=("可用工具",)),
    )
}

ALL_MARKERS = {marker for row in REASONING_FORMATS.values() for marker in row.markers}
ALL_MARKERS |= {marker for row in TOOL_SYNTAXES.values() for marker in row.markers}

# vLLM's names for the same formats.
REASONING_FORMATS |= dict.fromkeys(("deepseek_r1", "qwen3", "glm45"), REASONING_FORMATS["think"])
TOOL_SYNTAXES |= {"deepseek_v3": TOOL_SYNTAXES["deepseek"], "llama3_json": TOOL_SYNTAXES["llama3"]}

_Row = TypeVar("_Row", ReasoningFormat, ToolSyntax)


def detect(rows: Iterable[_Row], template: str, vocabulary: str) -> _Row | None:
    """Returns the first format with a sign in `template`, or else in `vocabulary` (added tokens and model type)."""
    for evidence in (template, vocabulary):
        for row in rows:
            if any(sign in evidence for sign in row.signs):
                return row
    return None
