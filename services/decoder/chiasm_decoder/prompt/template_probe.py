"""Finds out what a chat template can take, by trying it. Templates drop what they do not know without a word."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from chiasm.client import message
from chiasm.errors import InvalidRequestError
from chiasm.models.registry import Vision
from chiasm.output.formats import ToolSyntax
from chiasm.v1.common_pb2 import KIND_UNSPECIFIED, KIND_VIDEO, Media
from chiasm.v1.decoder_pb2 import Chat, Message, Tool, ToolCall
from chiasm_decoder.prompt.template_input import TemplateCapabilities

_WORD = re.compile(r"Pr0be\d")
# A list or an object printed as Python does, a list of parts as JSON, or JSON quoted twice.
_GARBLED = re.compile(r"""'Pr0be\d'|"text": "Pr0be|\\"Pr0be""")

QUESTION = Chat(messages=[message("user", "Pr0be0")])


def find_habits(render: Callable[[Chat, TemplateCapabilities], str], syntax: ToolSyntax) -> TemplateCapabilities:
    habits = TemplateCapabilities()

    def adopt(turns: list[Message], *candidates: dict[str, Any], tools: list[Tool] | None = None) -> None:
        """Keep the first candidate with which everything shows."""
        nonlocal habits
        for candidate in candidates:
            trial = replace(habits, **candidate)
            if shows_all(Chat(messages=turns, tools=tools), partial(_render_with, render, trial)):
                habits = trial
                return

    def with_parts(role: str, **more: Any) -> dict[str, Any]:
        return {"roles_with_parts": habits.roles_with_parts | {role}, **more}

    ask, answer, again = message("user", "Pr0be0"), message("assistant", "Pr0be1"), message("user", "Pr0be2")
    rule, late_rule = message("system", "Pr0be3"), message("system", "Pr0be4")
    adopt([ask], with_parts("user"))
    adopt([ask, answer, again], with_parts("assistant"))
    adopt([rule, ask], with_parts("system", system="first"), {"system": "first"})
    adopt([rule, ask, answer, late_rule, again], {"system": "anywhere"})
    adopt([ask], {"tools": "variable"}, {"tools": "message"}, tools=[Tool(name="Pr0be5")])

    first, second = (ToolCall(id="a1b2c3d4e", name=f"Pr0be{n}", arguments=f'{{"Pr0be{n + 1}": 1}}') for n in (5, 7))
    call = Message(role="assistant", tool_calls=[first])
    forms = [{"calls": form, "no_content": empty} for form in ("objects", "strings") for empty in ("", None)]
    adopt([ask, call, again], *forms, *([{"calls": "metadata"}] if syntax.name == "glm4" else []))

    result = Message(role="tool", content=again.content, tool_call_id=first.id)
    roles = dict.fromkeys([syntax.result_role, "tool"])
    adopt([ask, call, result], *({"result_role": role} for role in roles), with_parts("tool", result_role="tool"))
    rich = Message(role="assistant", content=answer.content, tool_calls=[first, second])
    adopt([ask, call, result, rich, result], {"rich_calls": True})  # some templates do worse in a second round
    return habits


def find_media_parts(
    render: Callable[[Chat, TemplateCapabilities], str], habits: TemplateCapabilities, vision: Vision
) -> frozenset[tuple[str, str]]:
    """The roles and kinds of media for which the template writes a placeholder, given a list of parts.

    Another role counts only if the template marks the placeholder there as it does for a user.
    """
    ask, again = message("user", "Pr0be0"), message("user", "Pr0be2")
    call = Message(role="assistant", tool_calls=[ToolCall(id="a1b2c3d4e", name="Pr0be5", arguments="{}")])

    def rendered(role: str, kind: str) -> str:
        own = message(role, "Pr0be1", Media(kind=KIND_VIDEO if kind == "video" else KIND_UNSPECIFIED))
        own.tool_call_id = call.tool_calls[0].id if role == "tool" else ""
        turns = {"user": [own], "system": [own, ask], "assistant": [ask, own, again], "tool": [ask, call, own]}
        trial = replace(habits, media_parts=frozenset([(name_of(role), kind)]))
        chat, with_trial = Chat(messages=turns[role]), partial(_render_with, render, trial)
        return with_trial(chat) if shows_all(chat, with_trial) else ""

    def name_of(role: str) -> str:
        return (habits.result_role or role) if role == "tool" else role

    found = set()
    for kind, placeholders in vision.placeholders.items():
        for_user = rendered("user", kind) if "user" in habits.roles_with_parts else ""
        if mark := next((text for text in (vision.as_text(kind), *placeholders) if text in for_user), None):
            roles = [role for role in ("user", "system", "assistant", "tool") if mark in rendered(role, kind)]
            found |= {(name_of(role), kind) for role in roles}
    return frozenset(found)


def _render_with(render: Callable[[Chat, TemplateCapabilities], str], habits: TemplateCapabilities, chat: Chat) -> str:
    return render(chat, habits)


def shows_all(chat: Chat, render: Callable[[Chat], str]) -> bool:
    try:
        rendered = render(chat)
    except InvalidRequestError:
        return False
    return set(_WORD.findall(str(chat))) <= set(_WORD.findall(rendered)) and not _GARBLED.search(rendered)
