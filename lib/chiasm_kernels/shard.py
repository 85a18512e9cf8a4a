"""One rank's place in a tensor-parallel group. A group of one needs no torch.distributed."""

from typing import NamedTuple

import torch
from torch import Tensor, distributed


class Shard(NamedTuple):
    rank: int = 0
    size: int = 1

    def part(self, total: int) -> range:
        """With fewer things than ranks, several ranks hold the same one."""
        start = total * self.rank // self.size
        return range(start, max(start + 1, total * (self.rank + 1) // self.size))

    def rows(self, total: int, each: int = 1) -> Tensor:
        """This rank's rows, of `total` things with `each` rows."""
        own = self.part(total)
        return torch.arange(own.start * each, own.stop * each)

    def sum(self, partial: Tensor) -> Tensor:
        """In place. Every rank gets the same bits."""
        if self.size > 1:
            distributed.all_reduce(partial)
        return partial

    def from_first(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def side_by_side(self, columns: Tensor) -> Tensor:
        """Every rank's columns, in order of rank."""
        if self.size == 1:
            return columns
        gathered = columns.new_empty(self.size, *columns.shape)
        distributed.all_gather(list(gathered), columns)
        return gathered.transpose(0, 1).flatten(1)


WHOLE = Shard()
