"""The state of one choice in the engine: its tokens, and the KV cache blocks that hold them."""

import hashlib
from array import array
from functools import cached_property

from chiasm_decoder.request import Request


class Sequence:
    """`tokens[:computed]` are in the KV cache. `blocks` is empty while it waits, and else covers `computed`."""

    def __init__(self, request: Request, choice: int, block_size: int) -> None:
        self.request = request
        self.choice = choice
        self.prompt_length = len(request.prompt.token_ids)
        self.blocks: list[int] = []
        self.computed = 0
        self.awaits_token = False  # the last of `tokens` stands in for one that is still being sampled
        self.is_held = False  # it is not scheduled until its token mask has come
        self.furthest = 0  # how far it had got when it was last preempted
        self.cached_tokens = 0  # of the prompt, on the way to the first token
        self._block_size = block_size
        self._own_hashes: list[bytes] = []  # of the blocks after the request's `prompt_hashes`

    @cached_property
    def tokens(self) -> "array[int]":
        """Made at first use, so that the choices of a queued request do not each hold a copy of its prompt."""
        tokens = array("i", self.request.prompt.token_ids)
        tokens.extend(self.request.choices[self.choice])
        return tokens

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    def ready_until(self, start: int) -> int:
        """How far it can be computed from `start` with the embeddings that have arrived."""
        for span in self.request.prompt.spans_within(start, len(self.tokens)):
            if span.unit not in self.request.embeddings:
                return max(start, span.start)
        return len(self.tokens)

    def block_hash(self, index: int) -> bytes:
        """Names everything up to the end of a full block: the tokens, and the units behind the slots."""
        common, own = self.request.prompt_hashes, self._own_hashes
        while (known := len(common) + len(own)) <= index:
            start = known * self._block_size
            end = start + self._block_size
            parent = (own or common)[-1] if known else hashlib.sha256(self.request.options.cache_salt.encode()).digest()
            hashed = hashlib.sha256(parent)
            hashed.update(self.tokens[start:end])
            for span in self.request.prompt.spans_within(start, end):
                hashed.update(repr(span).encode())
            (common if end <= self.prompt_length else own).append(hashed.digest())
        return common[index] if index < len(common) else own[index - len(common)]
