"""A least-recently-used cache of byte strings, bounded by their total size."""

from collections import OrderedDict
from collections.abc import Hashable

_ENTRY_OVERHEAD = 256  # bytes charged for each entry, so that many tiny entries are bounded too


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
        """Stores a value, unless it is larger than the cache.

        A key identifies its content, so it is never overwritten.
        """
        if self.get(key) is not None or len(value) + _ENTRY_OVERHEAD > self._capacity:
            return
        self._entries[key] = value
        self.size += len(value) + _ENTRY_OVERHEAD
        while self.size > self._capacity:
            self.size -= len(self._entries.popitem(last=False)[1]) + _ENTRY_OVERHEAD
