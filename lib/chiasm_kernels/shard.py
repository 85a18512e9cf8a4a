"""One rank's place in a tensor-parallel group, and its collectives. A group of one needs no torch.distributed."""

from typing import NamedTuple

import torch
from torch import Tensor, distributed


class Shard(NamedTuple):
    """A tensor-parallel rank, and the size of its group."""

    rank: int = 0
    size: int = 1

    def local_range(self, total: int) -> range:
        """Returns which of `total` items, such as heads, this rank holds.

        With fewer items than ranks, several ranks hold the same item.
        """
        start = total * self.rank // self.size
        return range(start, max(start + 1, total * (self.rank + 1) // self.size))

    def local_rows(self, total: int, rows_per_item: int = 1) -> Tensor:
        """Returns the indices of the weight rows that belong to `local_range(total)`."""
        own = self.local_range(total)
        return torch.arange(own.start * rows_per_item, own.stop * rows_per_item)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Sums over all ranks, in place. Every rank gets a bit-identical result."""
        if self.size > 1:
            distributed.all_reduce(partial)
        return partial

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites `tensor` with rank 0's."""
        if self.size > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def all_gather(self, columns: Tensor) -> Tensor:
        """Concatenates every rank's [rows, columns] in order of rank, to [rows, size * columns]."""
        if self.size == 1:
            return columns
        gathered = columns.new_empty(self.size, *columns.shape)
        distributed.all_gather(list(gathered), columns)
        return gathered.transpose(0, 1).flatten(1)


UNSHARDED = Shard()  # no tensor parallelism: one rank holds the whole model
