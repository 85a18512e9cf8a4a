"""From a chat or a text to the tokens and embedding slots that the model sees."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from chiasm.errors import InvalidRequestError
from chiasm.limits import require_image_count
from chiasm.v1.decoder_pb2 import Chat, RawText
from chiasm_decoder.chats import check_chat
from chiasm_decoder.encoders import Encoders, Picture
from chiasm_decoder.sequence import Prompt, Span
from chiasm_decoder.template import ChatTemplate
from chiasm_decoder.vocabulary import Vocabulary

_SLICE_CHARACTERS = 32_768
_TOKENS_LOST_TO_A_CUT = 16


@dataclass(frozen=True)
class BuiltPrompt:
    prompt: Prompt
    text: str | None = None  # with each run of slots collapsed; None if the prompt came as tokens
    pictures: list[Picture] = field(default_factory=list)


@dataclass(frozen=True)
class PromptBuilder:
    """`room` is a number of tokens. Text that is surely longer is refused before all of it has been read."""

    vocabulary: Vocabulary
    template: ChatTemplate
    encoders: Encoders
    image_limit: int
    context: int

    async def from_chat(self, chat: Chat, deadline: float | None, room: int = 0) -> BuiltPrompt:
        media = check_chat(chat)
        require_image_count(len(media), self.image_limit)
        pictures = await self.encoders.plan(media, deadline)
        return await asyncio.to_thread(self._assemble, chat, pictures, room or self.context)

    async def from_text(self, raw: RawText, room: int = 0) -> BuiltPrompt:
        def assemble(text: str) -> BuiltPrompt:
            self._require_room([text], room or self.context, "prompt")
            return BuiltPrompt(
                Prompt(self.vocabulary.encode(text, add_special_tokens=not raw.omit_special_tokens)), text
            )

        return await asyncio.to_thread(assemble, raw.text)

    def _assemble(self, chat: Chat, pictures: Sequence[Picture], room: int) -> BuiltPrompt:
        self._require_room(_texts(chat), room, "messages")
        text, placeholder = self.template.render(chat), self.template.placeholder
        self._require_room([text], room, "messages")
        if not pictures:
            return BuiltPrompt(Prompt(self.vocabulary.encode(text)), text.replace(self.vocabulary.seam, ""))
        [slot_id] = self.vocabulary.encode(placeholder)
        token_ids = self.vocabulary.encode(_lay_out(text, placeholder, pictures, "{placeholder}"))
        shown = _lay_out(text, placeholder, pictures, "{placeholder}×{slots}").replace(self.vocabulary.seam, "")
        return BuiltPrompt(_fill_slots(token_ids, slot_id, pictures), shown, list(pictures))

    def _require_room(self, texts: Iterable[str], room: int, param: str) -> None:
        text, tokens = "".join(texts), 0
        if len(text) <= max(room, _SLICE_CHARACTERS):
            return
        for start in range(0, len(text), _SLICE_CHARACTERS):
            tokens += len(self.vocabulary.encode(text[start : start + _SLICE_CHARACTERS])) - _TOKENS_LOST_TO_A_CUT
            if tokens > room:
                limit = "This model's maximum context length" if room == self.context else "The limit"
                raise InvalidRequestError(
                    f"{limit} is {room} tokens. The prompt has {len(text)} characters, and over {tokens} tokens.",
                    param=param,
                    code="context_length_exceeded",
                )


def _texts(chat: Chat) -> Iterator[str]:
    """What every template shows. Of an assistant's text, one may drop the reasoning."""
    for message in chat.messages:
        yield from (part.text for part in message.content if message.role != "assistant")
        yield from (call.arguments for call in message.tool_calls)
    yield from (tool.description + tool.parameters for tool in chat.tools)


def _lay_out(text: str, placeholder: str, pictures: Sequence[Picture], unit_form: str) -> str:
    """Replace each picture's placeholder with its markers and its units."""
    first, *rest = text.split(placeholder)
    if len(rest) != len(pictures):
        raise InvalidRequestError(
            f"The chat template made room for {len(rest)} images, and the request has {len(pictures)}.",
            param="messages",
        )
    pieces = [first]
    for picture, after in zip(pictures, rest, strict=True):
        for segment in picture.plan.layout:
            pieces.append(
                unit_form.format(placeholder=placeholder, slots=segment.slots) if segment.slots else segment.text
            )
        pieces.append(after)
    return "".join(pieces)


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
