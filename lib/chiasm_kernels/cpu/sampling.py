"""Token sampling without a sort. It implements `reference.Kernels.sample`, which describes the method."""

import numpy as np
from numpy.typing import NDArray

from chiasm_kernels.cpu.elementwise import LOG2_E
from chiasm_kernels.cpu.jit import LANES, Floats, helper, summing_helper, threaded_kernel
from chiasm_kernels.cpu.openmp import run_in_parallel
from chiasm_kernels.cpu.vector import exp2, masked_load, masked_store
from chiasm_kernels.reference import SPLITMIX

_ONE_BITS = int(np.float32(1).view(np.int32))


@threaded_kernel
def sample(*arguments: object) -> None:
    run_in_parallel(_sample_worker, arguments)


@helper
def _sample_worker(
    thread: int,
    threads: int,
    tokens: NDArray[np.int64],
    logits: Floats,
    temperature: Floats,
    top_k: NDArray[np.int64],
    top_p: Floats,
    min_p: Floats,
    keys: NDArray[np.int64],
    all_probs: Floats,
) -> None:
    """Samples this thread's share of the rows. `tokens` comes in holding each row's argmax, which greedy rows keep."""
    probs = all_probs[thread]
    for row in range(thread, len(logits), threads):
        if temperature[row] == 0:
            continue
        top, scale = logits[row, tokens[row]], LOG2_E / max(temperature[row], 1e-30)
        for i in range(0, len(probs), LANES):
            masked_store(probs, (i,), exp2((masked_load(logits, (row, i)) - top) * scale))
        threshold = min_p[row]
        if top_k[row] > 0:
            threshold = max(threshold, _find_threshold(probs, float(top_k[row]), True))
        if top_p[row] < 1:
            threshold = max(
                threshold, _find_threshold(probs, top_p[row] * _count_or_sum(probs, threshold, False), False)
            )
        tokens[row] = _gumbel_argmax(probs, threshold, keys[row])


@summing_helper
def _count_or_sum(probs: Floats, threshold: np.float32, count: bool) -> float:
    """Returns the number (with `count`) or else the sum of the probabilities that reach `threshold`."""
    total = 0.0
    for i in range(len(probs)):
        total += float((np.float32(1) if count else probs[i]) if probs[i] >= threshold else np.float32(0))
    return total


@helper
def _find_threshold(probs: Floats, needed: float, count: bool) -> np.float32:
    """Returns the highest threshold that keeps `needed` tokens (with `count`) or else that much probability mass.

    It bisects over the bit patterns of the floats in [0, 1], which are ordered as the floats are.
    """
    low, high = 0, _ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if _count_or_sum(probs, np.int32(middle).view(np.float32), count) >= needed:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@helper
def _gumbel_argmax(probs: Floats, threshold: np.float32, key: np.int64) -> int:
    """Implements `Kernels.gumbel_argmax` for one row, among the tokens that reach `threshold`."""
    winner, best = 0, 0.0
    for token in range(len(probs)):
        if probs[token] < threshold:
            continue
        state = key + token * SPLITMIX[0]
        state = (state ^ ((state >> 30) & (2**34 - 1))) * SPLITMIX[1]
        state = (state ^ ((state >> 27) & (2**37 - 1))) * SPLITMIX[2]
        uniform = (((state >> 24) & (2**40 - 1)) + 0.5) / 2**40
        # The exponential noise is at least `uniform`, so most tokens lose before the logarithm is taken.
        if probs[token] > best * uniform:
            ratio = probs[token] / -np.log1p(-uniform)
            if ratio > best:
                winner, best = token, ratio
    return winner
