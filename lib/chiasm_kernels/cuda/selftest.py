"""Seeded inputs for each kernel, of a model's own sizes. A trial runs on the tuned kernels and on their plain twins."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from chiasm_kernels.cuda.quantized import FEW_ROWS
from chiasm_kernels.quantized import QuantizedWeight
from chiasm_kernels.reference import CacheShape, Kernels, Norm, PagedBatch

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # as a share of a row's length


def require_agreement(trial: Callable[..., Tensor], tuned: Kernels, *sizes: object) -> None:
    found, expected = (trial(each, *sizes).float() for each in (tuned, Kernels(tuned.device, tuned.dtype)))
    error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not error <= _TOLERANCES[tuned.dtype]:
        raise ArithmeticError(f"it differs from its plain twin by {error:.2g} of a row's length")


def _dice(*shape: int) -> torch.Generator:
    return torch.Generator().manual_seed(sum(shape))


def _random(kernels: Kernels, *shape: int) -> Tensor:
    return kernels.activations(torch.randn(shape, generator=_dice(*shape)))


def _angles(kernels: Kernels, rows: int, pairs: int) -> tuple[Tensor, Tensor]:
    angles = 3 * _random(kernels, rows, pairs).float()
    return angles.cos(), angles.sin()


def norm(kernels: Kernels, width: int, rows_of_values: int) -> Tensor:
    return Norm(kernels, _random(kernels, rows_of_values, width), 1e-5)(_random(kernels, 5, width) * 3 + 1)


def activation(kernels: Kernels, name: str) -> Tensor:
    return kernels.activate(_random(kernels, 3, 2200) * 2, name)


def packed_product(kernels: Kernels, outputs: int, inputs: int, run: int, bits: int, has_bias: bool) -> Tensor:
    dice, runs = _dice(outputs, inputs), (outputs, -(-inputs // run))
    codes = torch.randint(256, (outputs, inputs * bits // 8), generator=dice, dtype=torch.uint8)
    codes[(codes & 0x7F) == 0x7F] = 1  # FP8's NaN
    zeros = torch.randint(16 if bits == 4 else 1, runs, generator=dice, dtype=torch.uint8)
    matrix = QuantizedWeight(codes, torch.rand(runs, generator=dice) / 2**bits / 8, zeros, run, bits).moved(
        kernels.device
    )
    bias = _random(kernels, outputs) if has_bias else None
    return torch.cat([kernels.multiply(_random(kernels, rows, inputs), matrix, bias) for rows in (1, 17, FEW_ROWS + 1)])


def paged_attention(kernels: Kernels, shape: CacheShape, heads: int, pairs: int) -> Tensor:
    """Prompts in scattered blocks, then decoding beside a prompt's next chunk, then decoding alone."""
    blocks = -(-160 // shape.block_size)
    cache, lengths, results = kernels.layer_cache(3 * blocks, shape), [0, 0, 0], []
    tables = torch.randperm(3 * blocks, generator=_dice(blocks)).view(3, -1)
    for counts, singles in (([150, 2, 70], 0), ([1, 1, 21], 2), ([1, 1, 1], 3)):
        owners = torch.repeat_interleave(torch.tensor(counts))
        positions = torch.cat([torch.arange(count) + start for start, count in zip(lengths, counts, strict=True)])
        lengths = [start + count for start, count in zip(lengths, counts, strict=True)]
        slots = tables[owners, positions // shape.block_size] * shape.block_size + positions % shape.block_size
        parts = torch.tensor([0, *accumulate(counts)]), torch.tensor(lengths), tables, slots
        starts, ends, table, places = (each.to(kernels.device, torch.int32) for each in parts)
        batch = PagedBatch(starts, ends, table, places, singles, max(counts))
        qkv = _random(kernels, len(slots), heads + 2 * shape.kv_heads, shape.head_dim)
        results.append(cache.attend(qkv, *_angles(kernels, len(slots), pairs), batch))
    return torch.cat(results)


def full_attention(kernels: Kernels, heads: int, head_dim: int, pairs: int) -> Tensor:
    lengths = [140, 1, 37, 37]
    qkv = _random(kernels, sum(lengths), 3, heads, head_dim)
    return kernels.full_attention(qkv, lengths, *_angles(kernels, sum(lengths), pairs))


def race(kernels: Kernels, vocabulary: int) -> Tensor:
    """A 1 at each winner."""
    keys = torch.randint(-(2**63), 2**63 - 1, (16,), generator=_dice(vocabulary)).to(kernels.device)
    weights = _random(kernels, len(keys), vocabulary).float().relu()
    return torch.zeros_like(weights).scatter_(1, kernels.race(weights, keys)[:, None], 1)
