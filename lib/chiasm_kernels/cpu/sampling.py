"""Token sampling with no sort. The method is described at `plain.Kernels.sample`."""

import numpy as np
from numpy.typing import NDArray

from chiasm_kernels.cpu.elementwise import LOG2_E
from chiasm_kernels.cpu.jit import LANES, Floats, helper, summing_helper, threaded_kernel
from chiasm_kernels.cpu.openmp import on_every_thread
from chiasm_kernels.cpu.vector import exp2, load_within, store_within
from chiasm_kernels.reference import SPLITMIX

_ONE_BITS = int(np.float32(1).view(np.int32))


@threaded_kernel
def draw(*arguments: object) -> None:
    on_every_thread(_draw_share, arguments)


@helper
def _draw_share(
    thread: int,
    threads: int,
    tokens: NDArray[np.int64],
    logits: Floats,
    temperature: Floats,
    top_k: NDArray[np.int64],
    top_p: Floats,
    min_p: Floats,
    keys: NDArray[np.int64],
    all_weights: Floats,
) -> None:
    """`tokens` come in as the likeliest. Those of the rows that are not greedy are replaced."""
    weights = all_weights[thread]
    for row in range(thread, len(logits), threads):
        if temperature[row] == 0:
            continue
        top, scale = logits[row, tokens[row]], LOG2_E / max(temperature[row], 1e-30)
        for i in range(0, len(weights), LANES):
            store_within(weights, (i,), exp2((load_within(logits, (row, i)) - top) * scale))
        floor = min_p[row]
        if top_k[row] > 0:
            floor = max(floor, _highest_floor(weights, float(top_k[row]), True))
        if top_p[row] < 1:
            floor = max(floor, _highest_floor(weights, top_p[row] * _measure(weights, floor, False), False))
        tokens[row] = _race(weights, floor, keys[row])


@summing_helper
def _measure(weights: Floats, floor: np.float32, count: bool) -> float:
    """The number, or else the sum, of the weights that reach the floor."""
    total = 0.0
    for i in range(len(weights)):
        total += float((np.float32(1) if count else weights[i]) if weights[i] >= floor else np.float32(0))
    return total


@helper
def _highest_floor(weights: Floats, needed: float, count: bool) -> np.float32:
    """The highest floor that keeps the needed measure: a bisection over the bits of the floats in [0, 1]."""
    low, high = 0, _ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if _measure(weights, np.int32(middle).view(np.float32), count) >= needed:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@helper
def _race(weights: Floats, floor: np.float32, key: np.int64) -> int:
    winner, best = 0, 0.0
    for token in range(len(weights)):
        if weights[token] < floor:
            continue
        state = key + token * SPLITMIX[0]
        state = (state ^ ((state >> 30) & (2**34 - 1))) * SPLITMIX[1]
        state = (state ^ ((state >> 27) & (2**37 - 1))) * SPLITMIX[2]
        uniform = (((state >> 24) & (2**40 - 1)) + 0.5) / 2**40
        # The wait is at least `uniform`, so most tokens lose before the logarithm is taken.
        if weights[token] > best * uniform:
            ratio = weights[token] / -np.log1p(-uniform)
            if ratio > best:
                winner, best = token, ratio
    return winner
