"""Remembers requests that were running when a replica crashed, so that a client's retry does not reset their count."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

TOO_MANY_TRIES = "too_many_tries"
QUARANTINE_SECONDS = 600

_MAX_ENTRIES = 4096


class Crashes(NamedTuple):
    """The replica crashes that are attributed to one request."""

    losses: int = 0
    since: float = 0  # when the first of those replicas crashed


class Quarantine:
    """Maps request digests to their crashes, and expires the entries. All `now` values must come from one clock."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[float, Crashes]] = OrderedDict()  # the oldest first

    def is_empty(self, now: float) -> bool:
        """Drops the expired entries, and returns whether none is left."""
        while self._entries and next(iter(self._entries.values()))[0] <= now:
            self._entries.popitem(last=False)
        return not self._entries

    def get(self, key: Hashable, now: float) -> Crashes:
        return self._entries[key][1] if not self.is_empty(now) and key in self._entries else Crashes()

    def put(self, key: Hashable, crashes: Crashes, now: float) -> None:
        self.clear(key)
        self._entries[key] = (now + QUARANTINE_SECONDS, crashes)
        if len(self._entries) > _MAX_ENTRIES:
            self._entries.popitem(last=False)

    def clear(self, key: Hashable) -> None:
        self._entries.pop(key, None)
