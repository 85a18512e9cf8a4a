"""A checkpoint's chat template."""

from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from chiasm.checkpoint import Checkpoint
from chiasm.errors import InvalidRequestError, StartupError
from chiasm.v1.decoder_pb2 import Message, Part
from chiasm_decoder.vocabulary import Vocabulary

_PROBE = "Pr0be"


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, override: str | None) -> None:
        self.placeholder = checkpoint.family.vision.placeholder if checkpoint.family.vision else None
        self._vocabulary = vocabulary
        self._source = _given_source(override) if override else _published_source(checkpoint, vocabulary)

        # Some templates take a message's content as a list of parts, and others only as a string.
        question = Message(role="user", content=[Part(text=_PROBE)])
        problem = "It leaves out what the user wrote."
        for self._takes_parts in (True, False):
            try:
                rendered = self.render([question])
            except InvalidRequestError as error:
                problem = str(error)
                continue
            if _PROBE in rendered and f"{_PROBE}'}}" not in rendered and f'{_PROBE}"}}' not in rendered:
                return
        raise StartupError(f"The chat template cannot render a plain question. {problem}")

    def render(self, messages: list[Message], *, open_answer: bool = True) -> str:
        """With one placeholder for each picture, and the vocabulary's seams in users' text."""
        conversation = [{"role": message.role, "content": self._content(message)} for message in messages]
        variables: dict[str, Any] = dict(self._vocabulary.named_tokens)
        try:
            rendered = render_jinja_template(
                [conversation], chat_template=self._source, add_generation_prompt=open_answer, **variables
            )
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"The chat template failed: {error}", param="messages") from error
        return str(rendered[0][0])

    def end_of_turn(self) -> int | None:
        """The special token that closes an answer. Checkpoints often leave it out of their stop tokens."""
        turns = [("user", "Hello"), ("assistant", _PROBE)]
        try:
            rendered = self.render(
                [Message(role=role, content=[Part(text=text)]) for role, text in turns], open_answer=False
            )
        except InvalidRequestError:
            return None
        after = self._vocabulary.encode(rendered.partition(_PROBE)[2].lstrip())
        return after[0] if after and after[0] in self._vocabulary.special_ids else None

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        protect = self._vocabulary.protect
        if self._takes_parts:
            return [
                {"type": "image"} if part.HasField("media") else {"type": "text", "text": protect(part.text)}
                for part in message.content
            ] or [{"type": "text", "text": ""}]
        return "\n".join(
            self.placeholder or "" if part.HasField("media") else protect(part.text) for part in message.content
        )


def _given_source(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is neither a template nor a UTF-8 file: {error}") from error


def _published_source(checkpoint: Checkpoint, vocabulary: Vocabulary) -> str:
    # For a model with pictures the processor's template comes first, as it does in transformers.
    source = checkpoint.read_json("chat_template.json").get("chat_template") or vocabulary.chat_template
    if isinstance(source, dict):
        source = source.get("default")
    if not source:
        raise StartupError(f"{checkpoint.name} has no chat template. Give one with --chat-template.")
    return str(source)
