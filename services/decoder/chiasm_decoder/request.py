"""A request as every stage of the decoder knows it: its prompt, its media and its sampling parameters."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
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
class SamplingParams:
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
    def __init__(self, prompt: Prompt, options: SamplingParams, choices: Mapping[int, list[int]] | None = None) -> None:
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
