"""What models share: served names, and turns to roll. A claim counts from the moment that it is planned."""

from chiasm.cluster.objects import Key
from chiasm.cluster.status import Status
from chiasm_operator.plan.rollout import QUEUED


class Fleet:
    def __init__(self, max_rollouts: int) -> None:
        self._max_rollouts = max_rollouts
        self._holders: dict[str, Key] = {}  # by served name
        self._names: dict[Key, set[str]] = {}
        self._rolling: set[Key] = set()
        self._waiting: dict[Key, str] = {}  # in order of arrival, with the reason

    def taken(self, resource: Key, names: list[str]) -> dict[str, str]:
        return {name: str(self._holders[name]) for name in names if self._holders.get(name, resource) != resource}

    def may_roll(self, resource: Key) -> bool:
        return len(self._rolling - {resource}) < self._max_rollouts

    def note(self, resource: Key, status: Status) -> list[Key]:
        """Returns the resources that may now go on. An empty status gives everything up."""
        names = {name for revision in status.revisions for name in revision.served_names}
        freed = {name for name in self._names.pop(resource, set()) - names if self._holders.get(name) == resource}
        for name in freed:
            del self._holders[name]
        for name in names:
            self._holders.setdefault(name, resource)
        self._names |= {resource: names} if names else {}
        (self._rolling.add if status.rolling else self._rolling.discard)(resource)
        progress = status.condition("UpToDate")
        if progress and progress.reason in (QUEUED, "NameTaken"):
            self._waiting[resource] = progress.reason
        else:
            self._waiting.pop(resource, None)

        turns = max(0, self._max_rollouts - len(self._rolling))
        queued = [key for key, reason in self._waiting.items() if reason == QUEUED][:turns]
        return queued + [key for key, reason in self._waiting.items() if freed and reason != QUEUED]
