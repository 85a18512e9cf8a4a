"""How a model's threads share the machine's cores.

A team of threads waits for its slowest member after every operation, so one other busy thread on its cores slows
it more than tenfold. A team is therefore resized between layers, to the smallest of three figures:

- its share among the encoders and decoders of one `chiasm serve`, each of which raises a flag in shared memory
  while it works;
- the cores that other processes have lately left free;
- the cores that its own service's other work leaves free, such as tokenizing a long prompt or decoding a file.
"""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from chiasm.system.resources import busy_seconds, usable_cores, usable_cpus

SEAT_VARIABLE = "CHIASM_CORE_SEAT"  # "descriptor:seat", set by `chiasm serve`

_WINDOW_SECONDS = 0.1  # the system counts in hundredths
_TOLERATED_LOAD = 0.45  # of a core: the gateway and a local client cost less than giving up a core would

_own_share: "CoreShare | None" = None
_side_jobs: set[object] = set()


@contextmanager
def working_beside_model() -> Iterator[None]:
    """For work of this service that keeps a core busy for a while. Every team makes room for it at its next layer."""
    _side_jobs.add(job := object())
    try:
        with _own_share.working() if _own_share else nullcontext():
            yield
    finally:
        _side_jobs.remove(job)


class Neighbours:
    """Measures how many of this process's CPUs others leave to it."""

    def __init__(self) -> None:
        self._cpus = usable_cpus()
        self.restart()

    def restart(self) -> None:
        self._free = len(self._cpus)
        self.skip_window()

    def skip_window(self) -> None:
        self._since, self._others = time.monotonic(), self._others_seconds()

    def free_cpus(self) -> int:
        if (elapsed := time.monotonic() - self._since) >= _WINDOW_SECONDS:
            before = self._others
            self.skip_window()
            self._free = int(len(self._cpus) - (self._others - before) / elapsed + _TOLERATED_LOAD)
        return self._free

    def _others_seconds(self) -> float:
        return busy_seconds(self._cpus) - time.process_time()


class CoreShare:
    def __init__(
        self, flags: mmap.mmap | bytearray, seat: int, cores: int, resize: Callable[[int], None], neighbours: Neighbours
    ) -> None:
        self._flags = flags
        self._seat = seat
        self._cores = cores
        self._resize = resize
        self._neighbours = neighbours
        self._threads = 0
        self._last_flags = flags[:]
        self._workers = 0
        self._lock = threading.Lock()

    @classmethod
    def join(cls, resize: Callable[[int], None]) -> "CoreShare":
        """Take the seat that `chiasm serve` gave this process, if there is one."""
        global _own_share
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        cores = int(wanted) if wanted.isdecimal() else usable_cores()
        if SEAT_VARIABLE in os.environ:
            descriptor, seat = map(int, os.environ[SEAT_VARIABLE].split(":"))
            _own_share = cls(mmap.mmap(descriptor, 0), seat, cores, resize, Neighbours())
        else:
            _own_share = cls(bytearray(1), 0, cores, resize, Neighbours())
        return _own_share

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
        if flags != self._last_flags:  # or a sibling's finished work would count as a neighbour's
            self._last_flags = flags
            self._neighbours.skip_window()
        before = sum(flags[: self._seat])
        share, spare = divmod(self._cores, before + 1 + sum(flags[self._seat + 1 :]))
        threads = max(1, min(share + (before < spare), self._neighbours.free_cpus(), self._cores - len(_side_jobs)))
        if threads != self._threads:
            self._threads = threads
            self._resize(threads)

    def _count_worker(self, change: int) -> None:
        with self._lock:
            if not self._workers:
                self._neighbours.restart()  # what others did while this process rested says nothing of now
            self._workers += change
            self._flags[self._seat] = self._workers > 0
