"""Where packed weights and the kernels' working space live."""

import math
import mmap
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from chiasm.system.resources import MIB
from chiasm_kernels.cpu.jit import MOST_THREADS, Stored, round_up

_CHUNK_BYTES = 64 * MIB
_LINE_BYTES = 64


class Arena:
    """Packs arrays onto huge pages. Decoding reads every weight each step, and small pages cost it TLB misses."""

    def __init__(self) -> None:
        self._room = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Stored:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._room):
            chunk = _mapping(max(size, _CHUNK_BYTES))
            with suppress(AttributeError, OSError):  # not every system has them
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._room = np.frombuffer(chunk, np.uint8)
        taken, self._room = self._room[:size], self._room[round_up(size, _LINE_BYTES) :]
        return taken.view(dtype).reshape(shape)


def untouched(shape: tuple[int, ...], dtype: DTypeLike) -> Stored:
    """Zeros that take memory only as they are written."""
    count = math.prod(shape)
    return np.frombuffer(_mapping(max(1, count * np.dtype(dtype).itemsize)), dtype, count).reshape(shape)


@cache
def scratch(purpose: str, dtype: DTypeLike, *shape: int) -> Stored:
    """[threads, *shape], shared by all calls that ask alike: a process runs one kernel at a time."""
    return untouched((MOST_THREADS, *shape), dtype)


def _mapping(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
