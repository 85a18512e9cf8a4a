"""A choice under a grammar. The engine's thread adds each token, and the event loop then asks the matcher about it."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from chiasm.v1.decoder_pb2 import FINISH_REASON_STOP
from chiasm_decoder.engine.interfaces import Progress, TokenMask
from chiasm_decoder.grammars.matcher import BEGIN_ANSWER, MatcherInput, MatcherState
from chiasm_decoder.output.output_processor import Choice
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

ThoughtMasks: TypeAlias = Mapping[bytes, TokenMask]  # by how much of the thought's end marker is written


class ConstrainedChoice:
    """The grammar applies outside a thought. While a progress `needs_grammar`, `allowed` is out of date."""

    def __init__(self, choice: Choice, first_mask: TokenMask, thought_masks: ThoughtMasks) -> None:
        self._choice = choice
        self._answer_mask = first_mask
        self._thought_masks = thought_masks
        self._unsent: list[int] = []

    @property
    def allowed(self) -> TokenMask:
        if self._choice.allowed is not None:  # the thought is being closed
            return self._choice.allowed
        if self._choice.is_thinking:
            return self._thought_masks.get(self._choice.unfinished_marker, self._thought_masks[b""])
        return self._answer_mask

    def add(self, token_id: int) -> Progress:
        was_thinking = self._choice.is_thinking
        progress = self._choice.add(token_id)
        if progress.finish_reason == FINISH_REASON_STOP or self._choice.is_thinking:
            return progress
        self._unsent.append(BEGIN_ANSWER if was_thinking else token_id)
        return progress._replace(needs_grammar=True)

    def take_input(self, last: Progress) -> MatcherInput:
        """What to tell the matcher, given the progress of the last token."""
        token_ids, self._unsent = self._unsent, []
        return MatcherInput(token_ids, wants_mask=last.needs_grammar and not last.finish_reason)

    def settle(self, last: Progress, state: MatcherState) -> Progress:
        """The last token's final progress, given the matcher's reply."""
        last = last._replace(needs_grammar=False)
        if state.is_complete:
            return self._choice.complete(last)
        if state.bitmask:
            self._answer_mask = unpack_mask(state.bitmask, len(self._answer_mask))
        return last


def unpack_mask(bitmask: bytes, vocabulary_size: int) -> TokenMask:
    return np.unpackbits(np.frombuffer(bitmask, np.uint8), count=vocabulary_size, bitorder="little").view(np.bool_)


def make_thought_masks(vocabulary: Vocabulary, end_tokens: frozenset[int], end_marker: str) -> ThoughtMasks:
    """Inside a thought, no token may end the output, or run past the end marker into the answer."""
    marker = end_marker.encode()
    candidates = [(token_id, piece) for token_id, piece in enumerate(vocabulary.pieces) if marker[-1:] in piece]
    masks = {}
    for written in (marker[:length] for length in range(len(marker))):
        overshooting = [token_id for token_id, piece in candidates if (written + piece).partition(marker)[2].strip()]
        masks[written] = np.ones(len(vocabulary.pieces), np.bool_)
        masks[written][[*end_tokens, *overshooting]] = False
    return masks
