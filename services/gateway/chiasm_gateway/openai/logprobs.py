"""The entries of a chat's `logprobs.content`, each with the part of the reply that its token belongs to."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import orjson

from chiasm.documents import Json
from chiasm.net.admission import ReplyBuffer
from chiasm.output.parts import Part, Span
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.openai.response import logprob, token_text

_HELD_TOKEN_BYTES = 512  # as Python objects


class _HeldToken(NamedTuple):
    piece: bytes
    logprob: float
    top_logprobs: bytes  # as JSON, which takes a tenth of the memory
    characters: Sequence[int]  # for each byte that is not hidden, the position of its character in the output


class LogprobsByPart:
    """For one choice. A token's entry is held until the parser is certain of all its characters."""

    def __init__(self, buffer: ReplyBuffer) -> None:
        self._buffer = buffer
        self._held: deque[_HeldToken] = deque()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoded = 0  # whole characters in the tokens so far
        self._parts: list[Part] = []  # of each character from `_first` on
        self._first = 0

    def add(self, delta: wire.ChoiceDelta, spans: list[Span]) -> list[Json]:
        """Takes a delta and the parser's spans for it, and returns the entries that are now certain."""
        if delta.logprobs and not delta.logprobs[0].HasField("hidden_bytes"):  # a decoder of the first release
            return logprob_entries(delta.logprobs)
        for token in delta.logprobs:
            self._hold(token)
        for part, characters in spans:
            self._parts += [part] * characters

        entries, certain = [], self._first + len(self._parts)
        needed_from = self._first
        while self._held and (delta.finish_reason or max(self._held[0].characters, default=-1) < certain):
            held = self._held.popleft()
            self._buffer.remove(_HELD_TOKEN_BYTES + len(held.top_logprobs))
            entries.append(self._entry(held))
            needed_from = max(held.characters, default=needed_from)  # the next token may end this character
        del self._parts[: needed_from - self._first]
        self._first = needed_from
        return entries

    def _hold(self, token: wire.Logprobs) -> None:
        piece, top = token.chosen.piece, orjson.dumps([_token(each.piece, logprob(each)) for each in token.top])
        self._held.append(_HeldToken(piece, logprob(token.chosen), top, self._locate(piece[token.hidden_bytes :])))
        if token.drops_partial_character:
            self._utf8.reset()
        self._buffer.add(_HELD_TOKEN_BYTES + len(top))

    def _locate(self, piece: bytes) -> Sequence[int]:
        """Decodes the bytes as the decoder did, to find each one's character."""
        if piece.isascii() and not self._utf8.getstate()[0]:
            self._decoded += len(piece)
            return range(self._decoded - len(piece), self._decoded)
        positions = []
        for byte in piece:
            self._decoded += len(self._utf8.decode(bytes([byte])))
            is_partial = bool(self._utf8.getstate()[0])
            positions.append(self._decoded if is_partial else self._decoded - 1)
        return positions

    def _entry(self, held: _HeldToken) -> Json:
        """The entry of a token that is only partly content has those bytes alone, so that the entries spell it."""
        shown = held.piece[len(held.piece) - len(held.characters) :]
        parts = [self._part_at(position) for position in held.characters]
        part = next((each for each in Part if each in parts), Part.MARKER)
        piece = held.piece
        if part is Part.CONTENT:
            piece = bytes(byte for byte, own in zip(shown, parts, strict=True) if own is Part.CONTENT)
        entry = {**_token(piece, held.logprob), "part": part.value, "top_logprobs": orjson.Fragment(held.top_logprobs)}
        return entry if piece == held.piece else {**entry, "whole_token": token_text(held.piece)}

    def _part_at(self, position: int) -> Part:
        """What lies beyond the text is a stop string, or a character that the end cut short."""
        index = position - self._first
        return self._parts[index] if index < len(self._parts) else Part.MARKER


def logprob_entries(logprobs: Iterable[wire.Logprobs]) -> list[Json]:
    """Entries with no part."""
    return [
        {
            **_token(entry.chosen.piece, logprob(entry.chosen)),
            "top_logprobs": [_token(top.piece, logprob(top)) for top in entry.top],
        }
        for entry in logprobs
    ]


def _token(piece: bytes, value: float) -> Json:
    return {"token": token_text(piece), "logprob": value, "bytes": list(piece)}
