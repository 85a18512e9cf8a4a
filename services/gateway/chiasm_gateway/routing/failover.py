"""Decides whether a request whose decoder has failed may be tried again, and where. It does no I/O.

A request is a *suspect* if its decoder crashed before giving it a token, because that is when new input is first
handled. A suspect is retried only on a decoder that has started since, so that it cannot take down the healthy ones.
"""

from enum import Enum

from chiasm.errors import ChiasmError
from chiasm.net.quarantine import QUARANTINE_SECONDS, TOO_MANY_TRIES, Crashes

_MAX_TOTAL_LOSSES = 10  # stops a request that gets a little further each time before it kills a decoder


class Failure(Enum):
    """How a try failed. Only LOST and CRASHED count as losing a decoder."""

    REFUSED = "the decoder is full, or has no encoder"
    MISSED = "the decoder was stopping, or had gone before the request was sent"
    LOST = "the decoder froze, or the connection to it was cut"
    CRASHED = "the decoder's process ended during the request"


class FailoverState:
    """Counts the decoders that one request has lost, and keeps the deadline for finding another."""

    def __init__(self, max_tries: int, timeout: float, earlier: Crashes, now: float) -> None:
        """`timeout` is the seconds to wait for another decoder. `earlier` is the same request's quarantine entry."""
        self.crashes = earlier  # those since the request's last token; it is a suspect if there are any
        self._max_tries = max_tries
        self._timeout = timeout
        self._total_losses = earlier.losses
        self._losses_since_token = earlier.losses
        self._has_progress = False  # whether the current try has produced a token
        self._deadline = now + timeout if earlier.losses else 0.0
        self._is_waiting = bool(earlier.losses)

    @property
    def is_suspect(self) -> bool:
        return self.crashes.losses > 0

    def require_tries_left(self) -> None:
        """Raises if the request has lost too many decoders. A suspect is then marked so that its retries fail too."""
        max_total_losses = max(_MAX_TOTAL_LOSSES, self._max_tries)
        if self._losses_since_token < self._max_tries and self._total_losses < max_total_losses:
            return
        problem = f"This request has lost its decoder {self._total_losses} times, and may be the cause (--max-tries)."
        if self.is_suspect:
            self.crashes = self.crashes._replace(losses=max(self._total_losses, self._max_tries))
            problem += f" It is refused for {QUARANTINE_SECONDS // 60} minutes."
        raise ChiasmError(problem, code=TOO_MANY_TRIES)

    def record_progress(self) -> None:
        """Clears the request of suspicion. Call it with the first token of each try."""
        self.crashes = Crashes()
        self._losses_since_token = 0
        self._is_waiting = False
        self._has_progress = True

    def record_failure(self, failure: Failure, has_begun: bool, now: float) -> None:
        """Records a failed try. `has_begun` says whether any earlier try, or this one, has produced output."""
        had_progress, self._has_progress = self._has_progress, False
        if failure is Failure.REFUSED and not has_begun:
            return  # no wait begins, so the client hears of the overload at once
        is_loss = failure in (Failure.LOST, Failure.CRASHED)
        if is_loss or not self._is_waiting:
            self._deadline = now + self._timeout
            self._is_waiting = True
        if is_loss:
            self._total_losses += 1
            self._losses_since_token += 1
        if failure is Failure.CRASHED and (not had_progress or self._total_losses >= _MAX_TOTAL_LOSSES):
            since = self.crashes.since if self.is_suspect else now
            self.crashes = Crashes(self.crashes.losses + 1, since)

    def may_wait(self, now: float) -> bool:
        """Returns whether the request may still wait for a decoder."""
        return now < self._deadline

    def needs_restarted_decoder(self, now: float) -> bool:
        """Returns whether only decoders that have started since the request's first crash may be tried.

        A single crash is probably chance, so that restriction ends if no decoder has come back within the timeout.
        """
        if self.crashes.losses == 1:
            return now < self.crashes.since + self._timeout
        return self.crashes.losses > 1
