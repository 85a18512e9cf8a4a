"""A request as the engine sees it: one prompt, and a sequence for each choice."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple


class Unit(NamedTuple):
    """A part of a picture or a video that is encoded on its own."""

    digest: str
    variant: Hashable  # whatever else decides how the file is cut
    number: int


class Span(NamedTuple):
    """The positions that one unit's rows fill."""

    start: int
    end: int
    unit: Unit


class Embedding(NamedTuple):
    dtype: str
    data: bytearray  # [slots, hidden_size]


@dataclass(frozen=True)
class Prompt:
    token_ids: "list[int] | array[int]"
    spans: list[Span] = field(default_factory=list)  # in order
    # With M-RoPE: time, row and column for each token, and what the answer's positions are ahead of its indices.
    positions: "array[int] | None" = None
    position_shift: int = 0
    row_bytes: int = 1  # of one position's embedding

    def spans_within(self, start: int, end: int) -> Iterator[Span]:
        for index in range(bisect_right(self.spans, start, key=lambda span: span.end), len(self.spans)):
            if self.spans[index].start >= end:
                return
            yield self.spans[index]


@dataclass(frozen=True)
class Options:
    """How to schedule, sample and stop, with every default filled in."""

    max_tokens: int
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    call_opener: str = ""  # if tools are offered
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    top_logprobs: int | None = None
    thinking_budget: int | None = None
    priority: int = 0
    cache_salt: str = ""


class Request:
    def __init__(self, prompt: Prompt, options: Options, choices: Mapping[int, list[int]] | None = None) -> None:
        """`choices` are those to write, each with the tokens that it has already. The default is one new one."""
        self.prompt = prompt
        self.options = options
        self.choices = choices or {0: []}
        self.arrival = 0  # counts up in the scheduler
        self.prompt_hashes: list[bytes] = []  # of the blocks that all choices have in common
        # The embedding store changes these three.
        self.awaits_grant = False
        self.granted_units: set[Unit] = set()
        self.embeddings: dict[Unit, Embedding] = {}

    @property
    def awaits_media(self) -> bool:
        return self.awaits_grant or len(self.embeddings) < len(self.granted_units)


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
