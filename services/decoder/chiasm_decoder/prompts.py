"""From a chat to the tokens and embedding slots that the model sees."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from chiasm.errors import InvalidRequestError
from chiasm.v1.common_pb2 import Media
from chiasm.v1.decoder_pb2 import Chat
from chiasm_decoder.encoders import Encoders, Picture
from chiasm_decoder.sequence import Prompt, Span
from chiasm_decoder.template import ChatTemplate
from chiasm_decoder.vocabulary import Vocabulary

_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class BuiltPrompt:
    prompt: Prompt
    text: str | None = None  # if it came from a chat
    pictures: list[Picture] = field(default_factory=list)


class PromptBuilder:
    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate, encoders: Encoders, image_limit: int, context: int
    ) -> None:
        self._vocabulary = vocabulary
        self._template = template
        self._encoders = encoders
        self._image_limit = image_limit
        self._context = context

    async def build(self, chat: Chat, deadline: float | None) -> BuiltPrompt:
        pictures = await self._encoders.plan(self._check(chat), deadline)
        return await asyncio.to_thread(self._assemble, chat, pictures)

    def _check(self, chat: Chat) -> dict[str, Media]:
        """Returns the media by their place in the chat."""
        if not chat.messages:
            raise InvalidRequestError("There must be at least one message.", param="messages")
        media, characters = {}, 0
        for i, message in enumerate(chat.messages):
            if message.role not in _ROLES:
                raise InvalidRequestError(
                    f"The role {message.role!r} is not one of {', '.join(_ROLES)}.", param=f"messages[{i}].role"
                )
            for j, part in enumerate(message.content):
                if part.WhichOneof("kind") is None:
                    raise InvalidRequestError("A part must be text or media.", param=f"messages[{i}].content[{j}]")
                characters += len(part.text)
                if part.HasField("media"):
                    media[f"messages[{i}].content[{j}]"] = part.media
        if media and self._template.placeholder is None:
            raise InvalidRequestError("This model takes only text, and the request has an image.", param="messages")
        if len(media) > self._image_limit:
            raise InvalidRequestError(
                f"The request has {len(media)} images, and the limit is {self._image_limit} (--limit-mm-per-prompt).",
                param="messages",
            )
        if characters > self._context * self._vocabulary.longest_token:  # not worth tokenizing
            raise InvalidRequestError(
                f"The messages have {characters} characters, far more than the context of {self._context} tokens.",
                param="messages",
                code="context_length_exceeded",
            )
        return media

    def _assemble(self, chat: Chat, pictures: Sequence[Picture]) -> BuiltPrompt:
        text = self._template.render(list(chat.messages))
        placeholder = self._template.placeholder
        if pictures and placeholder:
            text = _lay_out(text, placeholder, pictures)
            [slot_id] = self._vocabulary.encode(placeholder)
            prompt = _fill_slots(self._vocabulary.encode(text), slot_id, pictures)
        else:
            prompt = Prompt(self._vocabulary.encode(text))
        return BuiltPrompt(prompt, text.replace(self._vocabulary.seam, ""), list(pictures))


def _lay_out(text: str, placeholder: str, pictures: Sequence[Picture]) -> str:
    """Replace each picture's placeholder with its markers, and a placeholder for each of its units."""
    first, *rest = text.split(placeholder)
    if len(rest) != len(pictures):
        raise InvalidRequestError(
            f"The chat template made room for {len(rest)} images, and the request has {len(pictures)}.",
            param="messages",
        )
    return first + "".join(
        "".join(placeholder if segment.slots else segment.text for segment in picture.plan.layout) + after
        for picture, after in zip(pictures, rest, strict=True)
    )


def _fill_slots(token_ids: list[int], slot_id: int, pictures: Sequence[Picture]) -> Prompt:
    units = (entry for picture in pictures for entry in picture.slots.items())
    filled: list[int] = []
    spans = []
    for token_id in token_ids:
        count = 1
        if token_id == slot_id:
            unit, count = next(units)
            spans.append(Span(len(filled), len(filled) + count, unit))
        filled += [token_id] * count
    return Prompt(filled, spans)
