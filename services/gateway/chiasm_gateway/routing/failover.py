"""Whether a request whose decoder has failed may try again, and where. It does no I/O.

A request is a suspect if its decoder crashed before giving it a token, which is when new input is first handled. A
suspect is tried again only on a decoder that has started since, so that it cannot take down the healthy ones.
"""

from enum import Enum

from chiasm.errors import ChiasmError
from chiasm.net.quarantine import QUARANTINE_SECONDS, TOO_MANY_TRIES, Crashes

_MOST_LOSSES = 10  # in all, for a request that gets a little further each time before it kills a decoder


class Failure(Enum):
    REFUSED = "the decoder is full, or has no encoder"
    MISSED = "the decoder was stopping, or had gone before the request was sent"
    LOST = "the decoder froze, or its link was cut"
    CRASHED = "the decoder's process ended during the request"


class Tries:
    def __init__(self, max_tries: int, patience: float, earlier: Crashes, now: float) -> None:
        """`earlier` is what the quarantine holds against the same request. `patience` is in seconds."""
        self.crashes = earlier  # with no token in between; a suspect has some
        self._max_tries = max_tries
        self._patience = patience
        self._losses = self._losses_here = earlier.losses
        self._has_progress = False  # in the running try
        self._deadline = now + patience if earlier.losses else 0.0
        self._is_waiting = bool(earlier.losses)

    def require_another(self) -> None:
        if self._losses_here >= self._max_tries or self._losses >= max(_MOST_LOSSES, self._max_tries):
            problem = f"This request has lost its decoder {self._losses} times, and may be the cause (--max-tries)."
            if self.crashes.losses:
                self.crashes = self.crashes._replace(losses=max(self._losses, self._max_tries))
                problem += f" It is refused for {QUARANTINE_SECONDS // 60} minutes."
            raise ChiasmError(problem, code=TOO_MANY_TRIES)

    def note_progress(self) -> None:
        """Call it with the first token of each try."""
        self.crashes, self._losses_here, self._is_waiting = Crashes(), 0, False
        self._has_progress = True

    def note(self, failure: Failure, has_begun: bool, now: float) -> None:
        """`has_begun` says whether the client has been sent any of the answer."""
        had_progress, self._has_progress = self._has_progress, False
        if failure is Failure.REFUSED and not has_begun:  # which is told at once
            return
        is_loss = failure in (Failure.LOST, Failure.CRASHED)
        if is_loss or not self._is_waiting:
            self._deadline, self._is_waiting = now + self._patience, True
        if is_loss:
            self._losses, self._losses_here = self._losses + 1, self._losses_here + 1
        if failure is Failure.CRASHED and (not had_progress or self._losses >= _MOST_LOSSES):
            self.crashes = Crashes(self.crashes.losses + 1, self.crashes.since if self.crashes.losses else now)

    def may_wait(self, now: float) -> bool:
        return now < self._deadline

    def is_confined(self, now: float) -> bool:
        """Whether only restarted decoders may be tried. One crash is probably chance, if none comes back in time."""
        return self.crashes.losses > 1 or (self.crashes.losses == 1 and now < self.crashes.since + self._patience)
