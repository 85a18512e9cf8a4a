"""Detects a model thread that has hung, as opposed to one that is merely busy."""

import asyncio
import faulthandler
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3


class Watchdog:
    """Watches heartbeats, which threads send between layers, so the length of a prompt or queue does not matter."""

    def __init__(self, timeout: int) -> None:
        self._timeout = timeout
        self._numbers = count()
        self._beats: dict[int, int] = {}  # by thread ID: the last heartbeat of each working thread

    def heartbeat(self) -> None:
        self._beats[threading.get_ident()] = next(self._numbers)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Watches the calling thread while the block runs."""
        self.heartbeat()
        try:
            yield
        finally:
            del self._beats[threading.get_ident()]

    async def until_stuck(self) -> None:
        """Returns once a working thread has sent no heartbeat for the timeout.

        A few seconds later the process prints its stacks and exits, so that its requests move to another replica.
        """
        ages: dict[int, int] = {}  # by heartbeat; counts only the seconds in which this process ran
        try:
            while max(ages.values(), default=0) < self._timeout:
                # This timer needs no GIL, which a stuck thread may be holding.
                faulthandler.dump_traceback_later(self._timeout + _EXIT_SECONDS, exit=True)
                await asyncio.sleep(1)
                ages = {beat: ages.get(beat, -1) + 1 for beat in list(self._beats.values())}
        finally:
            faulthandler.cancel_dump_traceback_later()
        log.critical("The model has made no progress for %d seconds (--stuck-timeout)", self._timeout)
        faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True)
