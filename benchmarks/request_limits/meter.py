"""Watches a server's processes: their memory, their processor time, and whether any has exited."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from chiasm.system.resources import MIB

_SAMPLE_SECONDS = 0.05
_IDLE_CORES = 0.08
_SETTLING_SECONDS = 2.5  # a service gives memory back after a whole idle second


@dataclass
class Cost:
    """Memory is in MiB above where it began."""

    peak_mib: float = 0
    left_mib: float = 0
    cpu_seconds: float = 0


class Meter:
    def __init__(self, supervisor: psutil.Process, cap_mib: float) -> None:
        """The cap is on what the server takes beyond its memory now, which depends on the dtype of its KV cache."""
        self.highest_mib = 0.0
        self._supervisor = supervisor
        self._services = supervisor.children()
        self._cap_mib = self.memory_mib() + cap_mib

    @property
    def has_lost_a_service(self) -> bool:
        return set(self._supervisor.children()) != set(self._services)

    @contextmanager
    def measuring(self) -> Iterator[Cost]:
        """The cost is known after the block, and includes what the server goes on doing once its clients have left."""
        cost, memory, cpu = Cost(), self.memory_mib(), self._cpu_seconds()
        is_over = threading.Event()

        def sample() -> None:
            while not is_over.wait(_SAMPLE_SECONDS):
                cost.peak_mib = max(cost.peak_mib, self._enforce_cap() - memory)

        sampling = threading.Thread(target=sample)
        sampling.start()
        try:
            yield cost
            self.wait_until_idle()
            cost.cpu_seconds = self._cpu_seconds() - cpu
        finally:
            is_over.set()
            sampling.join()
        time.sleep(_SETTLING_SECONDS)
        cost.left_mib = self.memory_mib() - memory

    def wait_until_idle(self) -> None:
        before = -1.0
        while (now := self._cpu_seconds()) > before + _IDLE_CORES / 2:
            before = now
            time.sleep(0.5)

    def memory_mib(self) -> float:
        return sum(self._memory_by_process().values()) / MIB

    def _enforce_cap(self) -> float:
        """Kills the largest process if all together are over the cap, as a container's kernel would."""
        used = self._memory_by_process()
        self.highest_mib = max(self.highest_mib, total := sum(used.values()) / MIB)
        if total > self._cap_mib:
            print(f"The server has {total:.0f} MiB, over the cap of {self._cap_mib:.0f}.", flush=True)
            max(used, key=used.__getitem__).kill()
        return total

    def _memory_by_process(self) -> dict[psutil.Process, int]:
        """Workers share pages with their parents. Measuring that is slow, so a service's figure is a plainer one."""
        used = {}
        for each in self._supervisor.children(recursive=True):
            with suppress(psutil.Error):
                plain = each.memory_info()
                used[each] = plain.rss - plain.shared if each in self._services else each.memory_full_info().pss
        return used

    def _cpu_seconds(self) -> float:
        total = 0.0
        for each in self._supervisor.children(recursive=True):
            with suppress(psutil.Error):
                total += sum(each.cpu_times()[:4])  # with those of its children that have ended
        return total
