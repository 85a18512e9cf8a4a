"""Text to tokens and back. What a user typed stays text, even if it spells a special token."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import TYPE_CHECKING

from tokenizers import AddedToken, normalizers

from chiasm.errors import StartupError
from chiasm.output.formats import ALL_MARKERS

if TYPE_CHECKING:
    from chiasm.models.checkpoint import Checkpoint

# Byte-level vocabularies write printable bytes as themselves, and the others as the code points from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHERS)}

_CONTROL_TOKEN = re.compile("<[|｜].+[|｜]>")
_SLICE_CHARACTERS = 4096
_ROUND_TRIP_TEXT = "Two words, 42 more.\nAnd a café."


class Vocabulary:
    def __init__(self, checkpoint: "Checkpoint", size: int, custom_markers: Iterable[str] = ()) -> None:
        """`size` is the model's, which may have more rows than there are tokens."""
        # Here, because grammar workers unpickle a vocabulary, and should not load transformers for that.
        from chiasm_decoder.tokenizer.loader import load_tokenizer

        loaded = load_tokenizer(checkpoint, size)
        self._tokenizer = tokenizer = loaded.backend_tokenizer
        added = tokenizer.get_added_tokens_decoder()
        tokenizer.no_truncation()
        tokenizer.no_padding()

        self.digest = hashlib.sha256(tokenizer.to_str().encode()).hexdigest()
        self.named_tokens: dict[str, str] = loaded.special_tokens_map  # bos_token and the like, for templates
        self.eos_token_id: int | None = loaded.eos_token_id
        self.added: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        vision = checkpoint.family.vision
        slot_tokens = set(vision.slot_tokens.values()) if vision else set()
        self.slot_ids = frozenset(i for i, text in self.added.items() if text in slot_tokens)
        if len(self.slot_ids) < len(slot_tokens):
            raise StartupError(
                f"The tokenizer of {checkpoint.name} must have the tokens {', '.join(sorted(slot_tokens))}."
            )
        self.special_ids = self.slot_ids.union(i for i, token in added.items() if token.special)
        markers = [*ALL_MARKERS, *custom_markers]
        # Never part of the text. A special token inside an output marker is, so that the marker can be read.
        self.hidden_ids = frozenset(
            i for i in self.special_ids if not any(self.added[i] in marker for marker in markers)
        )

        decoding = json.dumps(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else ""
        self.drops_first_space = '"Strip"' in decoding or '"Metaspace"' in decoding
        to_bytes = _byte_level_piece if '"ByteLevel"' in decoding else _sentencepiece_piece
        self.pieces: list[bytes] = [  # UTF-8, perhaps only a part of a character
            self.added[i].encode()
            if i in self.added
            and (i in self.special_ids or to_bytes is _byte_level_piece or _CONTROL_TOKEN.fullmatch(self.added[i]))
            else to_bytes(tokenizer.id_to_token(i) or "")
            for i in range(size)
        ]
        self._id_of = {piece: i for i, piece in enumerate(self.pieces) if piece and i not in self.hidden_ids}
        self._longest_piece = max(map(len, self.pieces))

        # Special tokens are matched before normalizing. So a seam inside one hides it, and then vanishes.
        # The seam is random, and made of Unicode's noncharacters, so that no message holds it.
        self.seam = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(12))
        steps = [normalizers.Replace(self.seam, ""), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
        # DeepSeek does not flag its role tokens as special, so those are known by their shape.
        specials = [text for i, text in self.added.items() if i in self.special_ids or _CONTROL_TOKEN.fullmatch(text)]
        for token in added.values():
            if token.normalized and token.content in specials:  # or it would be matched after the seam has gone
                kept = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
                tokenizer.add_tokens([AddedToken(token.content, normalized=False, **kept)])
        specials += [text for texts in (vision.placeholders.values() if vision else ()) for text in texts]
        self._special_start = _first_characters(specials)
        self._non_marker_start = _first_characters(text for text in specials if not any(text in it for it in markers))
        self._special_prefixes = {token[:end] for token in specials for end in range(1, len(token))}
        self._longest_special = max(map(len, specials), default=0)
        self._require_round_trip(checkpoint.name)

    def _require_round_trip(self, name: str) -> None:
        """A tokenizer that is put together wrongly raises nothing, but drops spaces or bytes."""
        token_ids = self.encode(_ROUND_TRIP_TEXT)
        spelled = b"".join(self.pieces[i] for i in token_ids if i < len(self.pieces)).decode(errors="replace")
        if spelled.removeprefix(" ") != _ROUND_TRIP_TEXT:
            raise StartupError(
                f"The tokenizer of {name} changes text: {_ROUND_TRIP_TEXT!r} comes back from its tokens as {spelled!r}."
            )

    def protect(self, text: str, *, but_markers: bool = False) -> str:
        """Make `encode` treat this as plain text, whatever is joined to its end."""
        for first, pattern in (self._non_marker_start if but_markers else self._special_start).items():
            text = self._insert_seams(text, pattern) if first in text else text
        end = len(text.rstrip())  # a template may trim the rest
        if any(text[start:end] in self._special_prefixes for start in range(max(0, end - self._longest_special), end)):
            return text[:end] + self.seam + text[end:]
        return text

    def _insert_seams(self, text: str, pattern: re.Pattern[str]) -> str:
        """After each match. A search holds the GIL, so it covers one slice, and looks just beyond that for its end."""
        slices = []
        for start in range(0, len(text), _SLICE_CHARACTERS):
            end = start + _SLICE_CHARACTERS
            cuts = [found.end() for found in pattern.finditer(text, start, end + self._longest_special)]
            edges = [start, *(cut for cut in cuts if cut <= end), end]
            slices.append(self.seam.join([text[left:right] for left, right in pairwise(edges)]))
        return "".join(slices)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch form is the one that releases the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def spell(self, text: str) -> list[int]:
        """Tokens that the model could write to give exactly this text, in the middle of its output."""
        data, token_ids = text.encode(), self.encode(self.protect(text, but_markers=True))
        if max(token_ids, default=0) < len(self.pieces) and b"".join(self.pieces[i] for i in token_ids) == data:
            return token_ids
        token_ids = []  # the tokenizer added a space or normalized, so take the longest piece each time
        while data:
            starts = (data[:length] for length in range(min(len(data), self._longest_piece), 0, -1))
            piece = next((start for start in starts if start in self._id_of), data[:1])
            token_ids.append(self._id_of[piece])
            data = data[len(piece) :]
        return token_ids

    def decode(self, token_ids: Iterable[int]) -> str:
        # The batch form is the one that releases the GIL.
        return str(self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)[0])


def _first_characters(tokens: Iterable[str]) -> dict[str, re.Pattern[str]]:
    """Patterns that match only the first character of each occurrence, which is quick to find and to replace."""
    groups = groupby(sorted(filter(None, tokens)), key=lambda token: token[0])
    return {
        first: re.compile(f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in own)})")
        for first, own in groups
    }


def _byte_level_piece(token: str) -> bytes:
    try:
        return bytes(map(BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode()


def _sentencepiece_piece(token: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
