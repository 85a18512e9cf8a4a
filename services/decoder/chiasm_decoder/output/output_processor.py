"""One choice as it is written: its text, its end, and which tokens may come next. It lives on the engine's thread."""

import codecs
from collections.abc import Sequence

import numpy as np

from chiasm.output.formats import ReasoningFormat
from chiasm.output.thought import Kind, Phase, Thought
from chiasm.v1.decoder_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED, FinishReason
from chiasm_decoder.engine.interfaces import Progress, TokenMask
from chiasm_decoder.output.stop_strings import StopStrings
from chiasm_decoder.request import SamplingParams
from chiasm_decoder.tokenizer.tokenizer import Vocabulary


class ForcedTokens:
    """An answer that is given: each step allows only its next token."""

    def __init__(self, token_ids: Sequence[int], vocabulary: Vocabulary) -> None:
        self._masks = (np.arange(len(vocabulary.pieces)) == token_id for token_id in token_ids)
        self.allowed: TokenMask | None = next(self._masks)

    def add(self, token_id: int) -> Progress:
        self.allowed = next(self._masks, None)
        return Progress("", 0, FINISH_REASON_LENGTH if self.allowed is None else FINISH_REASON_UNSPECIFIED)


class Choice:
    def __init__(
        self,
        options: SamplingParams,
        vocabulary: Vocabulary,
        markers: ReasoningFormat | None,
        phase: Phase,
        *,
        drop_first_space: bool = False,
    ) -> None:
        self.allowed: TokenMask | None = None  # None allows every token
        self._options = options
        self._vocabulary = vocabulary
        self._end_marker = markers.end if markers else ""
        self._thought = Thought(markers, phase)
        self._stops = StopStrings(options.stop_strings, options.call_opener)
        self._drop_space = drop_first_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._generated = 0
        self._thought_tokens = 0  # chosen while a thought was open
        self._reasoning_tokens = 0  # of those, up to the last that was no marker
        self._forced: list[int] = []  # the rest of a thought's end marker, once its budget is spent
        self._steer()

    @property
    def is_thinking(self) -> bool:
        return self._thought.is_open

    @property
    def unfinished_marker(self) -> bytes:
        """The end of the output so far, if it may be the start of a marker."""
        return self._thought.unfinished_marker.encode() + self._utf8.getstate()[0]

    def add(self, token_id: int) -> Progress:
        self._generated += 1
        whole = self._vocabulary.pieces[token_id]
        if token_id in self._options.stop_token_ids:
            return self._finish("", FINISH_REASON_STOP, token_id)._replace(hidden_bytes=len(whole))
        self._thought_tokens += self._thought.is_open and not self._forced
        del self._forced[:1]

        piece = b"" if token_id in self._vocabulary.hidden_ids else whole
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        progress = self._write(piece)
        return progress if piece == whole else progress._replace(hidden_bytes=len(whole) - len(piece))

    def complete(self, last: Progress) -> Progress:
        """Ends the choice with its last token, after which its grammar allows nothing more."""
        if last.finish_reason:
            return last._replace(finish_reason=FINISH_REASON_STOP)
        return self._finish(last.text, FINISH_REASON_STOP)._replace(hidden_bytes=last.hidden_bytes)

    def _write(self, piece: bytes) -> Progress:
        text = self._pass_on(self._thought.feed(self._utf8.decode(piece)))
        if self._stops.found is not None:
            return Progress(text, self._reasoning_tokens, FINISH_REASON_STOP, self._stops.found)
        if self._generated == self._options.max_tokens:
            return self._finish(text, FINISH_REASON_LENGTH)
        partial_character = self._utf8.getstate()
        self._steer()
        is_dropped = partial_character != self._utf8.getstate()
        return Progress(text, self._reasoning_tokens, drops_partial_character=is_dropped)

    def _pass_on(self, pieces: list[tuple[Kind, str]]) -> str:
        """Stop strings apply to the answer alone."""
        text = ""
        for kind, piece in pieces:
            if kind is Kind.REASONING:
                self._reasoning_tokens = self._thought_tokens
            if self._stops.found is not None:
                break
            if kind is Kind.ANSWER:
                text += self._stops.add(piece, may_stop=self._generated > self._options.min_tokens)
            else:
                text += self._stops.release() + piece
        return text

    def _finish(self, text: str, reason: FinishReason.ValueType, stop_token: int | None = None) -> Progress:
        """Releases what was held back. A character cut short by the end is left out."""
        text += self._pass_on(self._thought.feed("", last=True)) + self._stops.release()
        if self._stops.found is not None:
            return Progress(text, self._reasoning_tokens, FINISH_REASON_STOP, self._stops.found)
        return Progress(text, self._reasoning_tokens, reason, stop_token)

    def _steer(self) -> None:
        thought, budget = self._thought, self._options.thinking_budget
        if not thought.is_open:
            self._forced = []
        elif budget is not None and self._thought_tokens >= budget and not self._forced:
            self._utf8.reset()
            self._forced = self._vocabulary.spell(self._end_marker.removeprefix(thought.unfinished_marker))

        self.allowed = np.arange(len(self._vocabulary.pieces)) == self._forced[0] if self._forced else None
