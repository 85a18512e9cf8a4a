"""A least-recently-used cache of byte strings, bounded by their total size."""

from collections import OrderedDict
from collections.abc import Hashable

_ENTRY_OVERHEAD = 256  # so that a flood of tiny entries is bounded too


class ByteCache:
    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, bytes] = OrderedDict()

    def get(self, key: Hashable) -> bytes | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, value: bytes) -> None:
        """A key names its content, so one that is already here keeps its value."""
        if self.get(key) is not None or len(value) + _ENTRY_OVERHEAD > self._capacity:
            return
        self._entries[key] = value
        self.size += len(value) + _ENTRY_OVERHEAD
        while self.size > self._capacity:
            self.size -= len(self._entries.popitem(last=False)[1]) + _ENTRY_OVERHEAD
