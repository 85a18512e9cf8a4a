"""How the encoders and decoders on one machine share its cores.

A team of threads waits for its slowest member after every operation, so two teams on the same cores slow
each other about tenfold. Each process therefore raises a flag in shared memory while it works, and sizes
its team, layer by layer, to its share among the raised flags.
"""

import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from chiasm.machine import usable_cores

SEAT_VARIABLE = "CHIASM_CORE_SEAT"  # "descriptor:seat", set by `chiasm serve`


class CoreShare:
    def __init__(self, flags: mmap.mmap | bytearray, seat: int, cores: int, resize: Callable[[int], None]) -> None:
        self._flags = flags
        self._seat = seat
        self._cores = cores
        self._resize = resize
        self._threads = 0
        self._workers = 0
        self._lock = threading.Lock()

    @classmethod
    def join(cls, resize: Callable[[int], None]) -> "CoreShare":
        """Take the seat that `chiasm serve` gave this process, or else have the machine alone."""
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        cores = int(wanted) if wanted.isdecimal() else usable_cores()
        if SEAT_VARIABLE not in os.environ:
            return cls(bytearray(1), 0, cores, resize)
        descriptor, seat = map(int, os.environ[SEAT_VARIABLE].split(":"))
        return cls(mmap.mmap(descriptor, 0), seat, cores, resize)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keeps the flag raised while any of this process's threads is inside."""
        self._count_worker(1)
        try:
            yield
        finally:
            self._count_worker(-1)

    def rebalance(self) -> None:
        """Call from the model's thread, between operations."""
        flags = self._flags[:]
        before = sum(flags[: self._seat])
        share, spare = divmod(self._cores, before + 1 + sum(flags[self._seat + 1 :]))
        threads = max(1, share + (before < spare))
        if threads != self._threads:
            self._threads = threads
            self._resize(threads)

    def _count_worker(self, change: int) -> None:
        with self._lock:
            self._workers += change
            self._flags[self._seat] = self._workers > 0
