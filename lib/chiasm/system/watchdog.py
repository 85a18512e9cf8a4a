"""Tells a thread that is stuck from one with much to do."""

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
    """A thread beats between layers, so the length of a prompt or of the queue does not matter."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._numbers = count()
        self._beats: dict[int, int] = {}  # the last of each thread that is at work

    def heartbeat(self) -> None:
        self._beats[threading.get_ident()] = next(self._numbers)

    @contextmanager
    def working(self) -> Iterator[None]:
        self.heartbeat()
        try:
            yield
        finally:
            del self._beats[threading.get_ident()]

    async def until_stuck(self) -> None:
        """Soon after it returns, the process prints its stacks and exits, so that its requests move elsewhere."""
        ages: dict[int, int] = {}  # in seconds that this process was running for
        try:
            while max(ages.values(), default=0) < self._patience:
                # This timer needs no GIL, which a stuck thread may be holding.
                faulthandler.dump_traceback_later(self._patience + _EXIT_SECONDS, exit=True)
                await asyncio.sleep(1)
                ages = {beat: ages.get(beat, -1) + 1 for beat in list(self._beats.values())}
        finally:
            faulthandler.cancel_dump_traceback_later()
        log.critical("The model has made no progress for %d seconds (--stuck-timeout)", self._patience)
        faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True)
