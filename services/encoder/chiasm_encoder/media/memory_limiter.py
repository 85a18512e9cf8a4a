"""Limits the memory that files reserve before they are decoded."""

import asyncio
from collections import deque


class MemoryLimiter:
    """A first-come-first-served semaphore of bytes. A request above the whole limit is granted once it is alone."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def acquire(self, size: int) -> None:
        granted = asyncio.Future[None]()
        self._waiting.append((size, granted))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self.release(0 if granted.cancelled() else size)
            raise

    def release(self, size: int) -> None:
        self.used_bytes -= size
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            size, granted = self._waiting[0]
            if not granted.cancelled():
                if self.used_bytes and self.used_bytes + size > self.max_bytes:
                    return
                self.used_bytes += size
                granted.set_result(None)
            self._waiting.popleft()
