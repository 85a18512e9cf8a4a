"""Renders a chat with a Jinja chat template, as transformers does."""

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
from chiasm.output.reasoning import Phase, phase_after
from chiasm.v1.common_pb2 import Media
from chiasm.v1.decoder_pb2 import ENDING_BARE, ENDING_CONTINUE, ENDING_UNSPECIFIED, Chat
from chiasm_decoder.prompt.template_input import FALLBACK_TOOL_SYNTAX, TemplateCapabilities, TemplateInputBuilder
from chiasm_decoder.prompt.template_probe import QUESTION, find_media_parts, probe_capabilities, shows_all
from chiasm_decoder.prompt.validation import begun_answer, read_date, read_object
from chiasm_decoder.tokenizer.tokenizer import Tokenizer

# The variables that a request's chat_template_kwargs cannot set.
_RESERVED_VARIABLES = {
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

# transformers passes a template only plain data, so a fixed date replaces its strftime_now with a macro that looks up
# each format code in a table.
_CLOCK_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% for piece in format.split('%%') %}{% set done = namespace(text=piece) %}"
    "{% for code in pinned_clock %}{% set done.text = done.text.replace(code, pinned_clock[code]) %}{% endfor %}"
    "{{ done.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


class ChatTemplate:
    """A chat template, with the capabilities that probing it at start-up has found."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        syntax: ToolSyntax | None,
        vision: Vision | None,
        placement: str = "model",
        needs_tools: bool = False,
    ) -> None:
        """`placement` is --media-placement. `needs_tools` marks a `tool_use` template, which may fail without tools."""
        self._needs_tools = needs_tools
        self.source = source
        self.vision = vision
        self._media_first = placement == "first"
        self._tokenizer = tokenizer
        self._syntax = syntax
        self._variables = _free_variables(source) - _RESERVED_VARIABLES - tokenizer.named_tokens.keys()
        self._capabilities = probe_capabilities(self._render, syntax or FALLBACK_TOOL_SYNTAX)
        try:
            self.render(QUESTION)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from error
        if not shows_all(QUESTION, self.render):
            raise StartupError("The chat template leaves out what the user wrote.")
        if vision:
            self._capabilities = replace(
                self._capabilities, media_parts=find_media_parts(self._render, self._capabilities, vision)
            )
        if placement == "as-written" and self._moves_images_first():
            raise StartupError(
                "This chat template moves images before the text. Change --media-placement or --chat-template."
            )

    @property
    def places_images(self) -> bool:
        """Whether the template itself writes a placeholder for an image in a user's message."""
        return ("user", "image") in self._capabilities.media_parts

    def uses(self, variable: str) -> bool:
        """Whether the template reads a variable that chat_template_kwargs may set."""
        return variable in self._variables

    def render(self, chat: Chat, reasoning_format: ReasoningFormat | None = None) -> str:
        """Returns the prompt's text. Each media item is one placeholder, and special tokens in messages are escaped."""
        if chat.tools and self._syntax is None:
            raise InvalidRequestError("tools cannot be used: this server has --tool-call-parser none.", param="tools")
        if chat.ending != ENDING_CONTINUE:
            return self._render(chat, self._capabilities)

        begun = begun_answer(chat, reasoning_format)
        if (
            reasoning_format
            and len(chat.messages) > 1
            and phase_after("", begun, reasoning_format) in (Phase.OPENED, Phase.REASONING)
        ):
            # The last message ends inside its reasoning, which a template would close or drop. So the chat is
            # rendered without that message, and its text is appended to the generation prompt.
            earlier = Chat(
                messages=chat.messages[:-1],
                tools=chat.tools,
                template_variables=chat.template_variables,
                template_date=chat.template_date,
            )
            opening = self._render(earlier, self._capabilities)
            if phase_after(opening, "", reasoning_format) is Phase.OPENED:
                opening = opening.rstrip().removesuffix(reasoning_format.start)
            return opening + self._tokenizer.escape_special_tokens(begun, keep_markers=True)

        # A unique mark after the last message's text shows where to cut off what the template writes next.
        mark, marked = self._tokenizer.escape_marker[::-1], Chat()
        marked.CopyFrom(chat)
        content = marked.messages[-1].content
        if not content or not content[-1].HasField("text"):
            content.add()
        content[-1].text += mark
        rendered, found, _ = self._render(marked, self._capabilities).partition(mark)
        if not found:
            raise InvalidRequestError("The chat template leaves out the last message.", param="continue_final_message")
        return rendered

    def end_of_turn(self) -> int | None:
        """Returns the special token that ends an assistant's turn. Checkpoints often omit it from their EOS tokens."""
        try:
            rendered = self.render(
                Chat(messages=[message("user", "Hi"), message("assistant", "Pr0be")], ending=ENDING_BARE)
            )
        except InvalidRequestError:
            return None
        after = self._tokenizer.encode(rendered.partition("Pr0be")[2].lstrip())
        return after[0] if after and after[0] in self._tokenizer.special_ids else None

    def _moves_images_first(self) -> bool:
        if not self.vision or not self.places_images:
            return False
        before = self.render(Chat(messages=[message("user", "Pr0be", Media())])).partition("Pr0be")[0]
        return any(placeholder in before for placeholder in self.vision.placeholders["image"])

    def _render(self, chat: Chat, capabilities: TemplateCapabilities) -> str:
        """Renders a chat on the assumption that the template has these capabilities."""
        builder = TemplateInputBuilder(
            self._tokenizer, capabilities, self._syntax or FALLBACK_TOOL_SYNTAX, self.vision, self._media_first
        )
        turns, tools = builder.build(chat)
        if self._needs_tools and not chat.tools:  # this happens only in the probes at start-up
            tools = [_STAND_IN_TOOL]
        given = builder.escape(read_object(chat.template_variables, "chat_template_kwargs"))
        variables: dict[str, Any] = {name: value for name, value in given.items() if self.uses(name)}
        variables |= {"tools": tools, "add_generation_prompt": chat.ending == ENDING_UNSPECIFIED}
        variables |= self._tokenizer.named_tokens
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
    """Returns the variables that a template reads and does not define."""
    plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source)  # only transformers knows this tag
    try:
        return meta.find_undeclared_variables(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))
    except TemplateError:
        return set()  # rendering will report the error
