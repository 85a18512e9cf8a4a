"""Bounds on the requests that a process holds, and on their bytes. What is over a bound is refused at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from chiasm.errors import InvalidRequestError, UnavailableError
from chiasm.system.resources import MIB

OVERLOADED = "overloaded"
REPLY_TOO_LARGE = "reply_too_large"

_SMALL_BYTES = 64 * 1024  # large requests must not keep small ones out, which their number bounds anyway
_ORDINARY_REPLY_BYTES = MIB


class RequestLimit:
    def __init__(self, owner: str, max_requests: int, flags: str) -> None:
        """`flags` are those that set `max_requests`."""
        self.requests = 0
        self._max_requests = max_requests
        self._refusal = f"The {owner} is overloaded: it has {max_requests} requests already ({flags})."

    @contextmanager
    def admit(self, is_resumed: bool = False) -> Iterator[None]:
        """A resumed request was accepted elsewhere, and must not lose to new ones. So for it the bound is doubled."""
        if self.requests >= self._max_requests * (2 if is_resumed else 1):
            raise UnavailableError(self._refusal, code=OVERLOADED)
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1


class BufferLimit:
    """The bytes that all of a process's requests hold, under --max-buffered-mib. It is used on the event loop only."""

    def __init__(self, owner: str, max_mib: int) -> None:
        self.bytes = self.accounts = 0
        self.max_bytes = max_mib * MIB
        self.refusal = f"The {owner} is overloaded: its requests would pass {max_mib} MiB (--max-buffered-mib)."


class MemoryAccount:
    """One request's share of a `BufferLimit`. It is a context manager, and gives everything back at its end."""

    def __init__(self, limit: BufferLimit) -> None:
        self._limit = limit
        self._bytes = 0
        self._is_open = False

    def __enter__(self) -> Self:
        self._is_open = True
        self._limit.accounts += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.count(-self._bytes)
        self._is_open = False
        self._limit.accounts -= 1

    def reserve(self, size: int) -> None:
        """Takes more bytes, or refuses the request. One that is small, or alone, may always have them."""
        limit = self._limit
        if limit.bytes + size > limit.max_bytes and self._bytes + size > _SMALL_BYTES and limit.accounts > 1:
            raise UnavailableError(limit.refusal, code=OVERLOADED)
        self.count(size)

    def count(self, size: int) -> None:
        """Takes more bytes whether or not there is room. A negative size gives some back."""
        if self._is_open:  # a callback may come after the request's end
            self._bytes += size
            self._limit.bytes += size


class ReplyBuffer:
    """Counts what is kept of one reply, against a limit of its own and in its request's account."""

    def __init__(self, account: MemoryAccount, max_bytes: int, refusal: str) -> None:
        self._account = account
        self.max_bytes = max_bytes
        self._refusal = refusal
        self._bytes = 0

    def add(self, size: int) -> None:
        """The bytes count even if it raises."""
        self._bytes += size
        self._account.count(size)
        if self._bytes > self.max_bytes:
            raise InvalidRequestError(self._refusal, code=REPLY_TOO_LARGE)
        # An ordinary answer that has begun is not ended because others have filled the process's memory.
        if self._bytes > _ORDINARY_REPLY_BYTES:
            self._account.reserve(0)

    def remove(self, size: int) -> None:
        self._bytes -= size
        self._account.count(-size)
