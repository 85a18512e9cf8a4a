"""A bound on the requests that a process holds, and on their bytes. What is over it is refused at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from chiasm.errors import UnavailableError
from chiasm.machine import MIB

OVERLOADED = "overloaded"
Reserve: TypeAlias = Callable[[int], None]

_SMALL_BYTES = 64 * 1024  # large requests must not keep small ones out, which their number bounds anyway


class Capacity:
    def __init__(self, owner: str, max_requests: int, flags: str, max_mib: int) -> None:
        """`flags` are those that set `max_requests`."""
        self.requests = self.bytes = 0
        self._max_requests = max_requests
        self._max_bytes = max_mib * MIB
        self._too_many = f"The {owner} is overloaded: it has {max_requests} requests already ({flags})."
        self._too_large = f"The {owner} is overloaded: its requests would pass {max_mib} MiB (--max-buffered-mib)."

    @contextmanager
    def seat(self, is_resumed: bool = False) -> Iterator[Reserve]:
        """Gives a function that takes more bytes for the request. One that is alone may take any number.

        A resumed request was accepted elsewhere, and must not lose to new ones. So for it the bounds are doubled.
        """
        allowance = 2 if is_resumed else 1
        if self.requests >= allowance * self._max_requests:
            raise UnavailableError(self._too_many, code=OVERLOADED)
        own = 0

        def reserve(size: int) -> None:
            nonlocal own
            if self.bytes + size > allowance * self._max_bytes and own + size > _SMALL_BYTES and self.requests > 1:
                raise UnavailableError(self._too_large, code=OVERLOADED)
            own += size
            self.bytes += size

        self.requests += 1
        try:
            yield reserve
        finally:
            self.requests -= 1
            self.bytes -= own
