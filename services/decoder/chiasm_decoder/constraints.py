"""Holds a choice to a grammar, with llguidance."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from chiasm.errors import InvalidRequestError
from chiasm.output.formats import ReasoningFormat
from chiasm.output.thought import Phase
from chiasm_decoder.grammar import Grammar
from chiasm_decoder.vocabulary import Vocabulary

Allowed: TypeAlias = NDArray[np.bool_]  # [vocabulary]

# An object takes four items in a row for each optional property, and the largest schema has some thousands.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False)


class Constraint:
    """One choice's place in its grammar."""

    def __init__(self, first: LLMatcher, answer: LLMatcher, thought_masks: dict[bytes, Allowed], param: str) -> None:
        self._matcher = first
        self._answer = answer
        self._thought_masks = thought_masks
        self._param = param

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._answer, self._thought_masks, self._param)

    def begin_answer(self) -> None:
        self._matcher = self._answer.deep_copy()

    def accept(self, token_id: int) -> bool:
        """Whether the answer is now complete."""
        self._matcher.consume_token(token_id)
        _check(self._matcher, self._param)
        return self._matcher.is_stopped()

    def in_answer(self) -> Allowed:
        bias = self._matcher.compute_logit_bias()
        _check(self._matcher, self._param)
        return np.frombuffer(bias, np.uint8) > 0

    def in_thought(self, unfinished_marker: bytes) -> Allowed:
        return self._thought_masks.get(unfinished_marker, self._thought_masks[b""])


class Constraints:
    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int], markers: ReasoningFormat | None) -> None:
        ends = sorted(end_tokens)
        self._tokenizer = None
        if ends:
            tokens = _Tokens(vocabulary, vocabulary.pieces, sorted(vocabulary.hidden_ids | end_tokens), ends[0])
            self._tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=ends)
        self._thought_masks = _thought_masks(vocabulary, ends, markers.end.encode()) if markers else {}

    def compile(self, grammar: Grammar, phase: Phase) -> Constraint:
        """Slow for a large schema, and it releases the GIL: call it on a spare thread."""
        answer = self._matcher(grammar.lark(), grammar.param)
        first = self._matcher(grammar.lark(may_think=True), grammar.param) if phase is Phase.UNDECIDED else answer
        return Constraint(first, answer, self._thought_masks, grammar.param)

    def _matcher(self, lark: str, param: str) -> LLMatcher:
        if self._tokenizer is None:
            raise InvalidRequestError(f"{param} cannot be enforced: this model has no end token.", param=param)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)
        _check(matcher, param)
        return matcher


@dataclass(frozen=True)
class _Tokens:
    """A vocabulary as llguidance takes it. Output markers count as text here, even if they are special tokens."""

    vocabulary: Vocabulary
    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.vocabulary.spell(text.decode())


def _check(matcher: LLMatcher, param: str) -> None:
    if matcher.is_error():
        reason = matcher.get_error().splitlines()[0].rpartition("failed to compile JSON schema: ")[2]
        raise InvalidRequestError(f"{param} cannot be enforced: {reason[:300]}", param=param)


def _thought_masks(vocabulary: Vocabulary, end_tokens: list[int], marker: bytes) -> dict[bytes, Allowed]:
    """By how much of the end marker is written: no token may end the output, or run past the marker into the answer."""
    candidates = [(token_id, piece) for token_id, piece in enumerate(vocabulary.pieces) if marker[-1:] in piece]
    masks = {}
    for written in (marker[:length] for length in range(len(marker))):
        overshooting = [token_id for token_id, piece in candidates if (written + piece).partition(marker)[2].strip()]
        masks[written] = np.ones(len(vocabulary.pieces), np.bool_)
        masks[written][end_tokens + overshooting] = False
    return masks
