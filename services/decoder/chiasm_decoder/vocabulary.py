"""Text to tokens and back. What a user typed stays text, even if it spells a special token."""

import json
import re
import secrets
from functools import cache
from typing import Any

from tokenizers import normalizers
from transformers import AutoTokenizer

from chiasm.checkpoint import Checkpoint
from chiasm.errors import StartupError

# Byte-level vocabularies write printable bytes as themselves, and the others as the code points from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHERS)}


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            loaded: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self._tokenizer = tokenizer = loaded.backend_tokenizer
        except Exception as error:  # transformers reports a bad tokenizer with many kinds of exception
            raise StartupError(f"Cannot load the tokenizer of {checkpoint.name}: {error}") from error
        added = tokenizer.get_added_tokens_decoder()
        if tokenizer.get_vocab_size() <= len(added) + 1:  # without its files, transformers makes an empty one
            raise StartupError(f"{checkpoint.name} has no tokenizer files, such as tokenizer.json.")
        tokenizer.no_truncation()
        tokenizer.no_padding()

        self.named_tokens: dict[str, str] = loaded.special_tokens_map  # bos_token and the like, for templates
        self.chat_template: str | dict[str, str] | None = loaded.chat_template
        self.eos_token_id: int | None = loaded.eos_token_id
        self.longest_token: int = max(map(len, tokenizer.get_vocab()))
        self._added = {token_id: token.content for token_id, token in added.items()}
        vision = checkpoint.family.vision
        self.special_ids = frozenset(
            token_id
            for token_id, token in added.items()
            if token.special or (vision and token.content == vision.placeholder)
        )

        decoding = json.dumps(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else ""
        self._is_byte_level = '"ByteLevel"' in decoding
        self.drops_first_space = '"Strip"' in decoding or '"Metaspace"' in decoding
        self.piece = cache(self._piece)

        # Special tokens are matched before normalizing. So a seam inside one hides it, and then vanishes.
        # The seam is random, and made of Unicode's noncharacters, so that no message holds it.
        self.seam = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(12))
        steps = [normalizers.Replace(self.seam, ""), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
        specials = [self._added[token_id] for token_id in self.special_ids]
        self._special_start = re.compile(f"(?={'|'.join(map(re.escape, specials)) or '(?!)'})(.)", re.DOTALL)
        self._special_prefixes = {token[:end] for token in specials for end in range(1, len(token))}

    def protect(self, text: str) -> str:
        """Make `encode` treat this as plain text, whatever is joined to its end."""
        text = self._special_start.sub(rf"\1{self.seam}", text)
        end = len(text.rstrip())  # a template may trim the rest
        if any(text[start:end] in self._special_prefixes for start in range(max(0, end - self.longest_token), end)):
            return text[:end] + self.seam + text[end:]
        return text

    def encode(self, text: str) -> list[int]:
        # The batch form is the one that releases the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _piece(self, token_id: int) -> bytes:
        """UTF-8, perhaps only a part of a character. A model may have more rows than there are tokens."""
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        token: str = self._tokenizer.id_to_token(token_id) or ""
        if self._is_byte_level:
            return bytes(map(_BYTE_OF.__getitem__, token)) if _BYTE_OF.keys() >= set(token) else token.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
