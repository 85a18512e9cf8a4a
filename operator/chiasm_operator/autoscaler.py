"""From the load on one role's pods to the number that it should have. It is pure: samples bring their own time."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from chiasm_operator.spec import Autoscaling

_SLACK = 0.1  # of a replica, so that a load at its target does not flap


class Sample(NamedTuple):
    """Of one pod. `queue` and `cache` are in replicas: 1 is a pod at its target."""

    queue: float
    cache: float
    is_busy: bool
    work_done: int  # a counter, which shows the work between two samples


class Autoscaler:
    """It adds what was needed throughout one window, and removes what was needed at no time in another."""

    def __init__(self) -> None:
        self._needs: deque[tuple[float, int]] = deque()
        self._work_done: dict[str, int] = {}
        self._current = 0

    def advise(self, now: float, current: int, samples: Mapping[str, Sample], policy: Autoscaling) -> int:
        """`samples` are by pod, from those that answered."""
        if current > self._current:  # a replica is given a whole window, also after a restart or a wake
            self._needs.append((now, current))
        self._current = current
        self._needs.append((now, self._need(samples) if samples else current))
        while self._needs[0][0] < now - max(policy.scale_up_seconds, policy.scale_down_seconds) - 1:
            self._needs.popleft()
        lasting = min(self._within(now - policy.scale_up_seconds))
        return lasting if lasting > current else min(current, max(self._within(now - policy.scale_down_seconds)))

    def _need(self, samples: Mapping[str, Sample]) -> int:
        is_used = any(each.is_busy or each.work_done != self._work_done.get(pod) for pod, each in samples.items())
        self._work_done = {pod: each.work_done for pod, each in samples.items()}
        load = max(sum(each.queue for each in samples.values()), sum(each.cache for each in samples.values()))
        return max(int(is_used), math.ceil(load - _SLACK))

    def _within(self, start: float) -> list[int]:
        return [need for moment, need in self._needs if moment >= start]
