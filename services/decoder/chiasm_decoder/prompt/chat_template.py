"""Renders a chat through a template."""

import re
import string
from dataclasses import replace
from typing import Any

from jinja2 import Environment, TemplateError, meta
from transformers.utils.chat_template_utils import render_jinja_template

from chiasm.client import message
from chiasm.errors import InvalidRequestError, StartupError
from chiasm.models.registry import Vision
from chiasm.output.formats import ReasoningFormat, ToolSyntax
from chiasm.output.thought import Phase, phase_after
from chiasm.v1.common_pb2 import Media
from chiasm.v1.decoder_pb2 import ENDING_BARE, ENDING_CONTINUE, ENDING_UNSPECIFIED, Chat
from chiasm_decoder.prompt.template_input import DESCRIBED_SYNTAX, Conversation, TemplateCapabilities
from chiasm_decoder.prompt.template_probe import QUESTION, find_habits, find_media_parts, shows_all
from chiasm_decoder.prompt.validation import begun_answer, read_date, read_object
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

_OUR_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "conversations",
    "continue_final_message",
}

_STAND_IN_TOOL = {
    "type": "function",
    "function": {"name": "tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}

# transformers passes a template only plain data, so its clock is replaced by a macro that reads a table.
_CLOCK_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% for piece in format.split('%%') %}{% set done = namespace(text=piece) %}"
    "{% for code in pinned_clock %}{% set done.text = done.text.replace(code, pinned_clock[code]) %}{% endfor %}"
    "{{ done.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


class ChatTemplate:
    def __init__(
        self,
        source: str,
        vocabulary: Vocabulary,
        syntax: ToolSyntax | None,
        vision: Vision | None,
        placement: str = "model",
        needs_tools: bool = False,
    ) -> None:
        """`needs_tools` is for a `tool_use` template, which may fail on a chat that has none."""
        self._needs_tools = needs_tools
        self.source = source
        self.vision = vision
        self._media_first = placement == "first"
        self._vocabulary = vocabulary
        self._syntax = syntax
        self._variables = _free_variables(source) - _OUR_VARIABLES - vocabulary.named_tokens.keys()
        self._habits = find_habits(self._render, syntax or DESCRIBED_SYNTAX)
        try:
            self.render(QUESTION)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from error
        if not shows_all(QUESTION, self.render):
            raise StartupError("The chat template leaves out what the user wrote.")
        if vision:
            self._habits = replace(self._habits, media_parts=find_media_parts(self._render, self._habits, vision))
        if placement == "as-written" and self._moves_images_first():
            raise StartupError(
                "This chat template moves pictures before the text. Change --media-placement or --chat-template."
            )

    @property
    def places_pictures(self) -> bool:
        return ("user", "image") in self._habits.media_parts

    def uses(self, variable: str) -> bool:
        return variable in self._variables

    def render(self, chat: Chat, markers: ReasoningFormat | None = None) -> str:
        """With one placeholder for each picture, and the vocabulary's seams in users' text."""
        if chat.tools and self._syntax is None:
            raise InvalidRequestError("tools cannot be used: this server has --tool-call-parser none.", param="tools")
        if chat.ending != ENDING_CONTINUE:
            return self._render(chat, self._habits)

        begun = begun_answer(chat, markers)
        if markers and len(chat.messages) > 1 and phase_after("", begun, markers) in (Phase.OPENED, Phase.REASONING):
            # Templates close or drop a thought in the history, so it is written after the usual opening instead.
            earlier = Chat(
                messages=chat.messages[:-1],
                tools=chat.tools,
                template_variables=chat.template_variables,
                template_date=chat.template_date,
            )
            opening = self._render(earlier, self._habits)
            if phase_after(opening, "", markers) is Phase.OPENED:
                opening = opening.rstrip().removesuffix(markers.start)
            return opening + self._vocabulary.protect(begun, but_markers=True)

        # Whatever the template writes after the last message's text is cut off at a mark.
        mark, marked = self._vocabulary.seam[::-1], Chat()
        marked.CopyFrom(chat)
        content = marked.messages[-1].content
        (content[-1] if content and content[-1].HasField("text") else content.add()).text += mark
        rendered, found, _ = self._render(marked, self._habits).partition(mark)
        if not found:
            raise InvalidRequestError("The chat template leaves out the last message.", param="continue_final_message")
        return rendered

    def end_of_turn(self) -> int | None:
        """The special token that closes an answer. Checkpoints often leave it out of their stop tokens."""
        try:
            rendered = self.render(
                Chat(messages=[message("user", "Hi"), message("assistant", "Pr0be")], ending=ENDING_BARE)
            )
        except InvalidRequestError:
            return None
        after = self._vocabulary.encode(rendered.partition("Pr0be")[2].lstrip())
        return after[0] if after and after[0] in self._vocabulary.special_ids else None

    def _moves_images_first(self) -> bool:
        if not self.vision or not self.places_pictures:
            return False
        before = self.render(Chat(messages=[message("user", "Pr0be", Media())])).partition("Pr0be")[0]
        return any(placeholder in before for placeholder in self.vision.placeholders["image"])

    def _render(self, chat: Chat, habits: TemplateCapabilities) -> str:
        conversation = Conversation(
            self._vocabulary, habits, self._syntax or DESCRIBED_SYNTAX, self.vision, self._media_first
        )
        turns, tools = conversation.arrange(chat)
        if self._needs_tools and not chat.tools:  # only while the template is being tried out
            tools = [_STAND_IN_TOOL]
        given = conversation.protect(read_object(chat.template_variables, "chat_template_kwargs"))
        variables: dict[str, Any] = {name: value for name, value in given.items() if self.uses(name)}
        variables |= {"tools": tools, "add_generation_prompt": chat.ending == ENDING_UNSPECIFIED}
        variables |= self._vocabulary.named_tokens
        source = self.source
        if chat.template_date:
            day, source = read_date(chat.template_date), _PINNED_CLOCK + source
            variables["pinned_clock"] = {code: day.strftime(code) for code in _CLOCK_CODES}
        try:
            rendered = render_jinja_template([turns], chat_template=source, **variables)
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"The chat template failed: {error}", param="messages") from error
        return str(rendered[0][0])


def _free_variables(source: str) -> set[str]:
    plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source)  # a tag of transformers' own
    try:
        return meta.find_undeclared_variables(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))
    except TemplateError:
        return set()  # rendering will say what is wrong
