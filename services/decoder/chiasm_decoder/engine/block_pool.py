"""Allocates the blocks of the paged KV cache, and indexes the full ones by hash for prefix caching."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Counts the references to each block. It holds no tensors.

    A block with no references is free. If it is in the prefix cache, it stays there until its space is needed.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        # Free blocks that cache nothing. They are allocated before any cached block, and the last freed first, so that
        # memory that was never used stays untouched.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but cached, the least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find_cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the cached blocks of these hashes, up to the first miss."""
        blocks = []
        for prefix_hash in hashes:
            if prefix_hash not in self._block_of:
                break
            blocks.append(self._block_of[prefix_hash])
        return blocks

    def allocate(self) -> int:
        """Returns a free block with one reference, and evicts it from the prefix cache if it was there."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self.ref_counts[block] = 1
        return block

    def share(self, block: int) -> int:
        """Adds a reference to a cached block, and returns the block."""
        self._evictable.pop(block, None)
        self.ref_counts[block] += 1
        return block

    def release(self, blocks: list[int]) -> None:
        """Drops one reference to each block."""
        # Back to front, so that the end of a prefix is evicted before its start.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache_block(self, block: int, prefix_hash: bytes) -> None:
        """Adds a full block to the prefix cache, unless that has its hash already. It must not be written again."""
        if self._block_of.setdefault(prefix_hash, block) == block:
            self._hash_of[block] = prefix_hash

    def reset_prefix_cache(self) -> None:
        self._empty.extend(self._evictable)
        self._evictable.clear()
        self._block_of.clear()
        self._hash_of.clear()
