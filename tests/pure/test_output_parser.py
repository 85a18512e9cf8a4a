"""Splitting a model's text into reasoning, answer and tool calls."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chiasm.output import Arguments, Call, Content, OutputParser, Phase, Reasoning, ReasoningFormat, ReasoningParser
from chiasm.output.calls import write_calls
from chiasm.output.formats import ALL_MARKERS, REASONING_FORMATS, TOOL_SYNTAXES
from chiasm.output.reasoning import phase_after
from tests.support.outputs import TOOLS, parsed

THINK, GLM, MARCO, KIMI = (REASONING_FORMATS[name] for name in ("think", "glm41v", "marco_o1", "kimi"))
OSLO = ("weather", '{"city": "Oslo"}')


def parse(text, markers=None, phase=Phase.UNDECIDED, syntax=None):
    """Parses the whole text, and checks that feeding it one character at a time gives the same result."""
    whole = parsed([text], markers, phase, TOOL_SYNTAXES.get(syntax))
    assert parsed(text, markers, phase, TOOL_SYNTAXES.get(syntax)) == whole
    return whole


@pytest.mark.parametrize(
    ("markers", "phase", "text", "reasoning", "content"),
    [
        (THINK, Phase.UNDECIDED, "\n<think>\nHm. \n</think>\n\nYes. ", "Hm.", "Yes. "),
        (THINK, Phase.OPENED, "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        (THINK, Phase.OPENED, "<think>\nHm.</think>Yes", "Hm.", "Yes"),
        (THINK, Phase.OPENED, "\n</think>\n</think>Yes", "", "Yes"),
        (THINK, Phase.OPENED, "Cut off at </thi", "Cut off at </thi", ""),
        (THINK, Phase.REASONING, " so a <think> b</think>c", " so a <think> b", "c"),
        (THINK, Phase.UNDECIDED, " No thought", "", " No thought"),
        (THINK, Phase.UNDECIDED, "<thin", "", "<thin"),
        (THINK, Phase.UNDECIDED, "</think>Yes", "", "Yes"),
        (THINK, Phase.UNDECIDED, "Write <think>a</think>.", "", "Write <think>a</think>."),
        (THINK, Phase.OPENED, "a</think>Use </think> and <think>", "a", "Use </think> and <think>"),
        (THINK, Phase.CLOSED, "\nYes </think>", "", "Yes </think>"),
        (THINK, Phase.ANSWER, "<think>", "", "<think>"),
        (GLM, Phase.UNDECIDED, "<think>a</think>\n<answer> b </answer>", "a", "b"),
        (GLM, Phase.UNDECIDED, "<think>a</think><answer>b </ans", "a", "b </ans"),
        (GLM, Phase.UNDECIDED, "<answer>b", "", "b"),
        (GLM, Phase.UNDECIDED, "<think>a</think>b <answer></answer>", "a", "b <answer></answer>"),
        (MARCO, Phase.UNDECIDED, "<Thought>\na\n</Thought>\n<Output>\nb\n</Output>\n", "a", "b"),
        (KIMI, Phase.UNDECIDED, "◁think▷a◁/think▷b", "a", "b"),
        (ReasoningFormat("custom", "[[", "]]"), Phase.UNDECIDED, "[[a] ]]]b", "a]", "]b"),
        (None, Phase.OPENED, "<think>a</think> b", "", "<think>a</think> b"),
    ],
)
def test_reasoning(markers, phase, text, reasoning, content):
    assert parse(text, markers, phase) == (reasoning, content, [])


DEEPSEEK_CALL = '<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{"city": "Oslo"}\n```<｜tool▁call▁end｜>'
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("syntax", "text", "content", "calls"),
    [
        ("hermes", f"Let me see.\n{HERMES_CALL}\n{HERMES_CALL}\n", "Let me see.", [OSLO, OSLO]),
        ("hermes", '<tool_call>{"arguments":{"city": "Oslo"},"name":"weather"}</tool_call> Done', "Done", [OSLO]),
        ("hermes", r'<tool_call>{"name":"weather","arguments":"{\"city\": \"Oslo\"}"}', "", [OSLO]),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', "", [("now", "{}")]),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": 1}</tool_call>', "", [("now", '{"a": 1}')]),
        (
            "hermes",
            r'<tool_call>{"name":"x","arguments":{"a":"}\"</tool_call>"}}',
            "",
            [("x", r'{"a":"}\"</tool_call>"}')],
        ),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"ci', "", [("weather", '{"ci')]),
        ("hermes", 'The <tool_call> tag, <tool_call>{"na', 'The <tool_call> tag, <tool_call>{"na', []),
        (
            "deepseek",
            f"So<｜tool▁calls▁begin｜>{DEEPSEEK_CALL}\n{DEEPSEEK_CALL}<｜tool▁calls▁end｜>",
            "So",
            [OSLO, OSLO],
        ),
        ("glm4", '\nweather\n{"city": "Oslo"}', "", [OSLO]),
        ("glm4", 'climate\n{"city": "Oslo"}', 'climate\n{"city": "Oslo"}', []),
        ("hermes", HERMES_CALL[:-4], "", [OSLO]),
        ("hermes", '<tool_call>{"name": "now", "arguments": ', "", [("now", "")]),
        ("glm4", "weather\nis fine", "weather\nis fine", []),
        (
            "internlm",
            '<|action_start|><|plugin|>\n{"name": "weather", "parameters": {"city": "Oslo"}}<|action_end|>',
            "",
            [OSLO],
        ),
        (
            "llama3",
            '{"name": "weather", "parameters": {"city": "Oslo"}}; {"name": "now", "parameters": {}}',
            "",
            [OSLO, ("now", "{}")],
        ),
        ("llama3", '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', []),
        ("llama3", '{"name": "weather", "age": 3}', '{"name": "weather", "age": 3}', []),
        (
            "glm45",
            '\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value> 7"\n</arg_value>\n<arg_key>days</arg_key>'
            "<arg_value>7</arg_value><arg_key>note</arg_key><arg_value>7</arg_value>\n</tool_call><tool_call>now</tool_call>",
            "",
            [("weather", r'{"city": " 7\"\n", "days": 7, "note": "7"}'), ("now", "{}")],
        ),
        ("glm45", "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Os", "", [("weather", '{"city": "Os')]),
    ],
)
def test_calls(syntax, text, content, calls):
    assert parse(text, syntax=syntax) == ("", content, calls)


def test_tool_markup_inside_reasoning_is_no_call():
    assert parse(f"{HERMES_CALL}</think>{HERMES_CALL}", THINK, Phase.OPENED, "hermes") == (HERMES_CALL, "", [OSLO])


def test_text_is_released_as_soon_as_it_is_certain():
    parser = OutputParser(THINK, Phase.OPENED, TOOL_SYNTAXES["hermes"], TOOLS)
    pieces = ["a <", "b</th", "ink>c", '<tool_call>{"name": "now", "arguments": {"k', '": 1']
    expected = [
        [Reasoning("a")],
        [Reasoning(" <b")],
        [Content("c")],
        [Call("now"), Arguments('{"k')],
    ]
    assert [parser.feed(piece) for piece in pieces[:4]] == expected


FRAGMENTS = [
    *sorted(ALL_MARKERS),
    *' \n{}[]":,;\\<`aé7',
    "weather",
    "now\n",
    '{"name": "now"',
    '"arguments": ',
    "</",
    "```json",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
MARKERS = st.sampled_from([None, THINK, GLM, MARCO, KIMI])
SYNTAXES = st.sampled_from(list(TOOL_SYNTAXES.values()))
ARGUMENTS = st.fixed_dictionaries(
    {"city": st.text('a"\\\n {}<é')}, optional={"days": st.integers(0, 9), "note": st.none()}
)


def cut(text, cuts):
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]


@settings(max_examples=600)
@given(st.data(), MARKERS, st.sampled_from(Phase), SYNTAXES)
def test_however_the_text_is_cut_the_result_is_the_same(data, markers, phase, syntax):
    well_formed = (markers.start + "a" + markers.end if markers else "") + write_calls(
        syntax, [("weather", {"city": "a"})] * 2
    )
    start, end = sorted(data.draw(st.integers(0, len(well_formed))) for _ in range(2))
    text = well_formed[:start] + data.draw(TEXTS) + well_formed[end:]
    pieces = cut(text, data.draw(st.sets(st.integers(0, len(text)))))
    assert (
        parsed(pieces, markers, phase, syntax)
        == parsed(text, markers, phase, syntax)
        == parsed([text], markers, phase, syntax)
    )


@given(TEXTS, MARKERS, st.sampled_from(Phase))
def test_the_reasoning_parser_loses_no_character(text, markers, phase):
    parser = ReasoningParser(markers, phase)
    pieces = [piece for character in text for piece in parser.feed(character)] + parser.feed("", last=True)
    assert "".join(piece for _, piece in pieces) == text


@given(SYNTAXES, st.lists(ARGUMENTS, min_size=1, max_size=3))
def test_calls_read_back_as_written(syntax, arguments):
    _, content, calls = parsed(
        write_calls(syntax, [("weather", each) for each in arguments]), None, Phase.ANSWER, syntax
    )
    assert (content, [(name, json.loads(text)) for name, text in calls]) == (
        "",
        [("weather", each) for each in arguments],
    )


@pytest.mark.parametrize(
    ("prompt", "begun", "phase"),
    [
        ("user: <think>\nassistant\n", "", Phase.UNDECIDED),
        ("user: </think>\nassistant\n<think>\n", "", Phase.OPENED),
        ("assistant\n<think>\n\n</think>\n\n", "", Phase.CLOSED),
        ("assistant\n<think>So", "<think>So", Phase.REASONING),
        ("assistant\nIt is <think>", "It is <think>", Phase.ANSWER),
    ],
)
def test_the_phase_is_read_from_the_end_of_the_prompt(prompt, begun, phase):
    assert phase_after(prompt, begun, THINK) is phase


def test_the_earlier_public_names_still_import():
    from chiasm.output import calls, thought

    assert (thought.Thought, thought.Phase, thought.phase_after) == (ReasoningParser, Phase, phase_after)
    assert calls.CallReader is calls.ToolCallParser
