"""From the load on one role's pods to the number that it should have. It is pure: samples bring their own time."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from chiasm_operator.api.spec import Autoscaling

_SLACK = 0.1  # of a replica, so that a load at its target does not flap
_TARGET_USE = 0.7


class Sample(NamedTuple):
    """Of one pod. `queue` and `cache` are in replicas: 1 is a pod at its target."""

    queue: float
    cache: float
    use: float  # 0 when idle, and 1 when more work would have to wait
    work_done: int  # a counter, which shows the work between two samples


class _Need(NamedTuple):
    moment: float
    replicas: int
    use: float


class Autoscaler:
    """It adds what was needed throughout one window, and removes what was needed at no time in another.

    Enough replicas leave no queue, so those that are well used stay too.
    """

    def __init__(self) -> None:
        self._needs: deque[_Need] = deque()
        self._work_done: dict[str, int] = {}
        self._current = 0

    def advise(self, now: float, current: int, samples: Mapping[str, Sample], policy: Autoscaling) -> int:
        """`samples` are by pod, from those that answered."""
        if current > self._current:  # a replica is given a whole window, also after a restart or a wake
            self._needs.append(_Need(now, current, 0))
        self._current = current
        use = sum(each.use for each in samples.values())
        self._needs.append(_Need(now, self._need(samples) if samples else current, use))
        while self._needs[0].moment < now - max(policy.scale_up_seconds, policy.scale_down_seconds) - 1:
            self._needs.popleft()
        if (lasting := min(need.replicas for need in self._within(now - policy.scale_up_seconds))) > current:
            return lasting
        window = self._within(now - policy.scale_down_seconds)
        used = math.ceil(fmean(need.use for need in window) / _TARGET_USE)
        return min(current, max(used, *(need.replicas for need in window)))

    def _need(self, samples: Mapping[str, Sample]) -> int:
        is_used = any(each.use or each.work_done != self._work_done.get(pod) for pod, each in samples.items())
        self._work_done = {pod: each.work_done for pod, each in samples.items()}
        load = max(sum(each.queue for each in samples.values()), sum(each.cache for each in samples.values()))
        return max(int(is_used), math.ceil(load - _SLACK))

    def _within(self, start: float) -> list[_Need]:
        return [need for need in self._needs if need.moment >= start]
