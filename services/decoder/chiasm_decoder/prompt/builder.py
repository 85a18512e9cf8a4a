"""From a chat or a text to the tokens and embedding slots that the model sees."""

import hashlib
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from chiasm.errors import InvalidRequestError
from chiasm.limits import require_media_counts, require_within
from chiasm.output.formats import ReasoningFormat
from chiasm.tasks import run_in_thread
from chiasm.v1.decoder_pb2 import Chat, RawText
from chiasm_decoder.encoder_client import Caller, Encoders, Item
from chiasm_decoder.prompt import placeholders
from chiasm_decoder.prompt.template_loader import Templates
from chiasm_decoder.prompt.validation import check_chat, text_bytes
from chiasm_decoder.prompt.video_fit import shrink_videos
from chiasm_decoder.request import Prompt
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

_DEFAULT_ANSWER_TOKENS = 1024
_SLICE_CHARACTERS = 32_768
_BYTES_WORTH_RENDERING = 8  # for each token of room
_TOKENS_LOST_TO_A_CUT = 16


@dataclass(frozen=True)
class BuiltPrompt:
    prompt: Prompt
    text: str | None = None  # with each run of slots collapsed; None if the prompt came as tokens
    items: list[Item] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The bytes that it holds, with a queued sequence's copy of the tokens."""
        return 8 * len(self.prompt.token_ids) + 4 * len(self.prompt.positions or ()) + sys.getsizeof(self.text)

    def fingerprint(self) -> str:
        hashed = hashlib.sha256(array("i", self.prompt.token_ids))
        for item in self.items:
            plan = item.plan
            hashed.update(f"{plan.digest} {plan.width}x{plan.height} {len(item.slots)} {plan.frames}".encode())
        return hashed.hexdigest()[:32]


@dataclass(frozen=True)
class PromptBuilder:
    """`room` is a number of tokens. Text that is surely longer is refused before all of it has been read."""

    vocabulary: Vocabulary
    templates: Templates
    encoders: Encoders
    media_limits: Mapping[str, int]
    context: int
    markers: ReasoningFormat | None

    async def from_chat(self, chat: Chat, caller: Caller, room: int = 0, answer: int = 0) -> BuiltPrompt:
        """Videos shrink until the context has space for an answer of that many tokens."""
        media = check_chat(chat)
        require_media_counts(media.values(), self.media_limits)
        items = await self.encoders.plan(media, caller)
        text = await run_in_thread(text_bytes(chat), partial(self._render, chat, room or self.context))
        most = self.context - (answer or min(_DEFAULT_ANSWER_TOKENS, self.context // 4))
        while True:
            positions = len(text) + sum(count for item in items for count in item.slots.values())
            built = await run_in_thread(positions, partial(self._assemble, text, items))
            excess = len(built.prompt.token_ids) - most
            if excess <= 0 or not (videos := shrink_videos(items, excess)):
                return built
            replanned = await self.encoders.plan({video.place: video.media for video in videos}, caller)
            items = _updated(items, replanned)

    async def inspect_videos(self, built: BuiltPrompt, caller: Caller) -> BuiltPrompt:
        """Has the videos' frames decoded, so that their plans list all corrections."""
        videos = {item.place: item.media for item in built.items if item.plan.frames}
        return replace(built, items=_updated(built.items, await self.encoders.plan(videos, caller, decode_frames=True)))

    async def from_text(self, raw: RawText, room: int = 0) -> BuiltPrompt:
        def assemble(text: str) -> BuiltPrompt:
            self._require_room([text], room or self.context, "prompt")
            token_ids = self.vocabulary.encode(text, add_special_tokens=not raw.omit_special_tokens)
            return BuiltPrompt(Prompt(array("i", token_ids)), text)

        text = raw.text
        return await run_in_thread(len(text), partial(assemble, text))

    async def from_token_ids(self, token_ids: Sequence[int]) -> BuiltPrompt:
        def assemble() -> BuiltPrompt:
            require_within("prompt", max(token_ids, default=0), 0, len(self.vocabulary.pieces) - 1, "Each token id in")
            return BuiltPrompt(Prompt(array("i", token_ids)))

        if len(token_ids) > self.context:
            problem = f"This model's maximum context length is {self.context} tokens. The prompt has {len(token_ids)}."
            raise InvalidRequestError(problem, param="prompt", code="context_length_exceeded")
        return await run_in_thread(len(token_ids), assemble)

    def _render(self, chat: Chat, room: int) -> str:
        if text_bytes(chat) > _BYTES_WORTH_RENDERING * room:  # or else the check of the result is soon enough
            self._require_room(_texts(chat), room, "messages")
        text = self.templates.for_chat(chat).render(chat, self.markers)
        self._require_room([text], room, "messages")
        return text

    def _assemble(self, text: str, items: list[Item]) -> BuiltPrompt:
        if not items or not (vision := self.templates.default.vision):
            return BuiltPrompt(Prompt(array("i", self.vocabulary.encode(text))), text.replace(self.vocabulary.seam, ""))
        token_ids = self.vocabulary.encode(placeholders.lay_out(text, vision, items))
        shown = placeholders.lay_out(text, vision, items, for_people=True).replace(self.vocabulary.seam, "")
        return BuiltPrompt(placeholders.fill(token_ids, self.vocabulary.slot_ids, items), shown, items)

    def _require_room(self, texts: Iterable[str], room: int, param: str) -> None:
        text, tokens = "".join(texts), 0
        if len(text) <= max(room, _SLICE_CHARACTERS):
            return
        for start in range(0, len(text), _SLICE_CHARACTERS):
            tokens += len(self.vocabulary.encode(text[start : start + _SLICE_CHARACTERS])) - _TOKENS_LOST_TO_A_CUT
            if tokens > room:
                characters = len(text) - text.count(self.vocabulary.seam) * len(self.vocabulary.seam)
                limit = "This model's maximum context length" if room == self.context else "The limit"
                raise InvalidRequestError(
                    f"{limit} is {room} tokens. The prompt has {characters} characters, and over {tokens} tokens.",
                    param=param,
                    code="context_length_exceeded",
                )


def _updated(items: list[Item], replanned: list[Item]) -> list[Item]:
    by_place = {item.place: item for item in replanned}
    return [by_place.get(item.place, item) for item in items]


def _texts(chat: Chat) -> Iterator[str]:
    """What every template shows. Of an assistant's text, one may drop the reasoning."""
    for message in chat.messages:
        yield from (part.text for part in message.content if message.role != "assistant")
        yield from (call.arguments for call in message.tool_calls)
    yield from (tool.description + tool.parameters for tool in chat.tools)
