"""Who holds which block of the KV cache, and which prefix each block keeps."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block that nobody holds is free, and keeps its prefix until its space is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        # Taken from the end and before any cached block, which also keeps untouched memory untouched.
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but cached, the stalest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest run of these hashes."""
        blocks = []
        for prefix_hash in hashes:
            if prefix_hash not in self._block_of:
                break
            blocks.append(self._block_of[prefix_hash])
        return blocks

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self.holders[block] = 1
        return block

    def share(self, block: int) -> int:
        self._idle.pop(block, None)
        self.holders[block] += 1
        return block

    def release(self, blocks: list[int]) -> None:
        # Back to front, so that a prefix loses its tail before its head.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, prefix_hash: bytes) -> None:
        """Offer a full block to later sequences. It must not be written again."""
        if self._block_of.setdefault(prefix_hash, block) == block:
            self._hash_of[block] = prefix_hash

    def forget_prefixes(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._hash_of.clear()
