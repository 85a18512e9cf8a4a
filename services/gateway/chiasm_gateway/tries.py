"""What one request has got from its decoders so far, and whether it may try another. It does no I/O."""

import random

from chiasm.errors import ChiasmError, MismatchError, UnavailableError
from chiasm.rpc import STOPPING, UNREACHABLE
from chiasm.v1 import decoder_pb2 as wire

_MOST_LOSSES = 10  # in all, for a request that gets a little further each time before it kills a decoder
_SPREAD_SECONDS = 2


class Tries:
    def __init__(self, request: wire.GenerateRequest, max_tries: int, patience: float) -> None:
        self.received = bytearray()  # serialized responses, which read as one merged response
        self.delay = 0.0  # before the next try
        self._request = request
        self._max_tries = max_tries
        self._patience = patience
        self._losses = self._losses_here = 0
        self._place = -1  # the size of `received` at the last failure
        self._deadline = 0.0

    def note(self, error: UnavailableError, now: float) -> None:
        """Raises if the request is given up."""
        self.delay = 0
        if error.code not in (UNREACHABLE, STOPPING) and not self.received:  # a refusal, which is told at once
            return
        if self._place != len(self.received):
            self._place, self._losses_here, self._deadline = len(self.received), 0, now + self._patience
        if error.code != UNREACHABLE:
            return
        self._losses, self._losses_here = self._losses + 1, self._losses_here + 1
        self._deadline = now + self._patience
        if self._losses_here >= self._max_tries or self._losses >= max(_MOST_LOSSES, self._max_tries):
            problem = f"This request has lost its decoder {self._losses} times, and may be the cause (--max-tries)."
            raise ChiasmError(problem, code="too_many_tries") from error
        if self._losses_here > 1:  # or those that shared a decoder with the guilty one would follow it to the end
            self.delay = random.uniform(0, _SPREAD_SECONDS)

    def may_wait(self, now: float) -> bool:
        return now < self._deadline

    def prepare_next(self) -> bool:
        """Puts what has come into the request. False if that is the whole answer."""
        if not self.received:
            return True
        so_far = self._request.so_far
        so_far.ParseFromString(bytes(self.received))
        for delta in so_far.choices:
            delta.ClearField("logprobs")
        return sum(bool(delta.finish_reason) for delta in so_far.choices) < (self._request.n or 1)

    def require_continuation(self, first: wire.GenerateResponse) -> None:
        """A decoder of a release that cannot resume would begin again."""
        if not first.start.prompt_fingerprint or first.start != self._request.so_far.start:
            raise MismatchError("The decoder went away during the request, and no other can resume its answer.")
        first.ClearField("start")
