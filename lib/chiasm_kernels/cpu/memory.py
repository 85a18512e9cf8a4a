"""Allocates memory for packed weights, the KV cache and the kernels' scratch buffers."""

import math
import mmap
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from chiasm.system.resources import MIB
from chiasm_kernels.cpu.jit import MAX_THREADS, Stored, round_up

_CHUNK_BYTES = 64 * MIB
_LINE_BYTES = 64


class Arena:
    """Allocates arrays on huge pages. Decoding reads every weight in each step, and small pages cost TLB misses."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Stored:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            chunk = _mapping(max(size, _CHUNK_BYTES))
            with suppress(AttributeError, OSError):  # not every system has huge pages
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(chunk, np.uint8)
        taken, self._free = self._free[:size], self._free[round_up(size, _LINE_BYTES) :]
        return taken.view(dtype).reshape(shape)


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Stored:
    """Returns zeros that take up physical memory only as they are written."""
    count = math.prod(shape)
    return np.frombuffer(_mapping(max(1, count * np.dtype(dtype).itemsize)), dtype, count).reshape(shape)


@cache
def scratch(purpose: str, dtype: DTypeLike, *shape: int) -> Stored:
    """Returns a per-thread scratch buffer, [MAX_THREADS, *shape].

    Calls with the same arguments get the same buffer. That is safe because a process runs one kernel at a time.
    """
    return lazy_zeros((MAX_THREADS, *shape), dtype)


def _mapping(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
