"""A checkpoint's chat template."""

import re
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from chiasm.checkpoint import Checkpoint
from chiasm.client import message
from chiasm.errors import InvalidRequestError, StartupError
from chiasm.output.formats import ToolSyntax
from chiasm.v1.decoder_pb2 import ENDING_BARE, ENDING_CONTINUE, ENDING_UNSPECIFIED, Chat
from chiasm_decoder.chats import read_object
from chiasm_decoder.conversation import DESCRIBED_SYNTAX, Conversation, Habits
from chiasm_decoder.habits import QUESTION, find_habits, shows_all
from chiasm_decoder.vocabulary import Vocabulary

_OUR_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "conversations",
    "continue_final_message",
}


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary, syntax: ToolSyntax | None, placeholder: str) -> None:
        self.source = source
        self.placeholder = placeholder  # empty for a text-only model
        self._vocabulary = vocabulary
        self._syntax = syntax
        self._variables = set(re.findall(r"\w+", source)) - _OUR_VARIABLES - vocabulary.named_tokens.keys()
        self._habits = find_habits(self._render, syntax or DESCRIBED_SYNTAX)
        try:
            self.render(QUESTION)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from error
        if not shows_all(QUESTION, self.render):
            raise StartupError("The chat template leaves out what the user wrote.")

    def uses(self, variable: str) -> bool:
        return variable in self._variables

    def render(self, chat: Chat) -> str:
        """With one placeholder for each picture, and the vocabulary's seams in users' text."""
        if chat.tools and self._syntax is None:
            raise InvalidRequestError("tools cannot be used: this server has --tool-call-parser none.", param="tools")
        if chat.ending != ENDING_CONTINUE:
            return self._render(chat, self._habits)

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

    def _render(self, chat: Chat, habits: Habits) -> str:
        conversation = Conversation(self._vocabulary, habits, self._syntax or DESCRIBED_SYNTAX, self.placeholder)
        turns, tools = conversation.arrange(chat)
        given = conversation.protect(read_object(chat.template_variables, "chat_template_kwargs"))
        variables: dict[str, Any] = {name: value for name, value in given.items() if self.uses(name)}
        variables |= {"tools": tools, "add_generation_prompt": chat.ending == ENDING_UNSPECIFIED}
        variables |= self._vocabulary.named_tokens
        try:
            rendered = render_jinja_template([turns], chat_template=self.source, **variables)
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"The chat template failed: {error}", param="messages") from error
        return str(rendered[0][0])


def read_source(checkpoint: Checkpoint, published: str | dict[str, str] | None, override: str | None) -> str:
    if override and ("{{" in override or "{%" in override):
        return override
    if override:
        try:
            return Path(override).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise StartupError(f"--chat-template is neither a template nor a UTF-8 file: {error}") from error
    # For a model with pictures the processor's template comes first, as it does in transformers.
    source = checkpoint.read_json("chat_template.json").get("chat_template") or published
    if isinstance(source, dict):
        source = source.get("default")
    if not source:
        raise StartupError(f"{checkpoint.name} has no chat template. Give one with --chat-template.")
    return str(source)
