"""Chooses the decoder for a call, and the next one when that fails."""

import time
from collections.abc import Sequence

import grpc

from chiasm.errors import ChiasmError, DeadlineError, UnavailableError
from chiasm.net.quarantine import TOO_MANY_TRIES
from chiasm.net.rpc import STOPPING, UNREACHABLE
from chiasm.v1.decoder_pb2 import DecoderDescribeRequest
from chiasm.v1.decoder_pb2_grpc import DecoderStub

_PROBE_SECONDS = 2.0
_POLL_SECONDS = 0.2
# A request that keeps losing its decoder may be what crashes it, so it is not retried for ever.
_MAX_LOSSES_WITHOUT_TOKEN = 3
_MAX_LOSSES = 10


class Failover:
    """Tracks one call's decoder, deadline and failures.

    With several decoders, each is probed with Describe before it is sent the request. So one that was already down
    does not count as lost to this request.
    """

    def __init__(self, decoders: Sequence[DecoderStub], timeout: float | None, resume_timeout: float) -> None:
        self._decoders = decoders
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._resume_timeout = resume_timeout
        self._wait_until: float | None = None
        self._failed: list[DecoderStub] = []  # these are tried again only after a pause
        self._losses = 0
        self._losses_without_token = 0
        # The last one needs no probe, because there is no other left to choose.
        self.decoder = self._first_reachable(decoders[:-1]) or decoders[-1]

    def time_left(self) -> float | None:
        """Returns the seconds until the call's deadline, or None if it has none."""
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def record_progress(self) -> None:
        """Notes that the current decoder has sent a token."""
        self._losses_without_token = 0
        self._wait_until = None
        self._failed.clear()

    def switch_decoder(self, error: UnavailableError, has_begun: bool) -> None:
        """Sets `decoder` to the one to try after `error`, waiting for it if need be. Raises if there is none.

        A request that every decoder refuses before its answer has begun, as under overload, fails without a wait.
        """
        if error.code == UNREACHABLE:
            self._record_loss(error)
        if error.code == UNREACHABLE or self._wait_until is None:
            self._wait_until = time.monotonic() + self._resume_timeout
        may_wait = has_begun or error.code in (UNREACHABLE, STOPPING)
        self._failed.append(self.decoder)
        while True:
            if decoder := self._first_reachable([each for each in self._decoders if each not in self._failed]):
                self.decoder = decoder
                return
            if not may_wait or time.monotonic() >= self._wait_until:
                raise error
            if self.time_left() == 0:
                raise DeadlineError("The client's timeout ran out while it waited for a decoder.") from error
            self._failed.clear()
            time.sleep(_POLL_SECONDS)

    def _record_loss(self, error: UnavailableError) -> None:
        self._losses += 1
        self._losses_without_token += 1
        if self._losses_without_token >= _MAX_LOSSES_WITHOUT_TOKEN or self._losses >= _MAX_LOSSES:
            problem = f"This request has lost its decoder {self._losses} times, and may be the cause."
            raise ChiasmError(problem, code=TOO_MANY_TRIES) from error

    def _first_reachable(self, decoders: Sequence[DecoderStub]) -> DecoderStub | None:
        for decoder in decoders:
            time_left = self.time_left()
            timeout = _PROBE_SECONDS if time_left is None else min(_PROBE_SECONDS, time_left)
            try:
                decoder.Describe(DecoderDescribeRequest(), timeout)
            except grpc.RpcError:
                continue
            return decoder
        return None
