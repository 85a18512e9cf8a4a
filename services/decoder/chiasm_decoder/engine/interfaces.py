"""What the engine needs from the code that turns a sequence's tokens into text."""

from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chiasm.v1.decoder_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason

TokenMask: TypeAlias = NDArray[np.bool_]  # [vocabulary]


class Progress(NamedTuple):
    text: str  # new, in whole characters
    reasoning_tokens: int  # so far
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    stop_reason: int | str | None = None
    needs_grammar: bool = False  # it is not final until a grammar has seen the token, and may yet end the choice
    hidden_bytes: int = 0  # these two as in decoder.proto's Logprobs
    drops_partial_character: bool = False


class Writer(Protocol):
    @property
    def allowed(self) -> TokenMask | None: ...

    def add(self, token_id: int) -> Progress: ...
