"""Self-tests that compare the Triton kernels with the reference implementation.

Each test runs one operation on seeded inputs of the model's own sizes, with the kernels that it is given, and returns
the result as [rows, columns].
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from chiasm_kernels.cuda.quantized import MAX_FUSED_ROWS
from chiasm_kernels.quantized import QuantizedWeight
from chiasm_kernels.reference import CacheShape, Kernels, Norm, PagedBatch

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # a row's relative L2 error


def compare_with_reference(test: Callable[..., Tensor], tuned: Kernels, *sizes: object) -> None:
    """Runs `test` on the tuned kernels and on the reference implementation, and raises if they disagree."""
    found, expected = (test(each, *sizes).float() for each in (tuned, Kernels(tuned.device, tuned.dtype)))
    error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not error <= _TOLERANCES[tuned.dtype]:  # written so that NaN fails too
        raise ArithmeticError(f"its relative error against the reference implementation is {error:.2g}")


def _generator(*shape: int) -> torch.Generator:
    return torch.Generator().manual_seed(sum(shape))


def _random(kernels: Kernels, *shape: int) -> Tensor:
    return kernels.as_activations(torch.randn(shape, generator=_generator(*shape)))


def _angles(kernels: Kernels, rows: int, pairs: int) -> tuple[Tensor, Tensor]:
    angles = 3 * _random(kernels, rows, pairs).float()
    return angles.cos(), angles.sin()


def norm(kernels: Kernels, width: int, param_rows: int) -> Tensor:
    return Norm(kernels, _random(kernels, param_rows, width), 1e-5)(_random(kernels, 5, width) * 3 + 1)


def activation(kernels: Kernels, name: str) -> Tensor:
    return kernels.activate(_random(kernels, 3, 2200) * 2, name)


def quantized_matmul(kernels: Kernels, outputs: int, inputs: int, group_size: int, bits: int, has_bias: bool) -> Tensor:
    generator, groups = _generator(outputs, inputs), (outputs, -(-inputs // group_size))
    codes = torch.randint(256, (outputs, inputs * bits // 8), generator=generator, dtype=torch.uint8)
    codes[(codes & 0x7F) == 0x7F] = 1  # FP8's NaN
    zeros = torch.randint(16 if bits == 4 else 1, groups, generator=generator, dtype=torch.uint8)
    scales = torch.rand(groups, generator=generator) / 2**bits / 8
    matrix = QuantizedWeight(codes, scales, zeros, group_size, bits).copy_to(kernels.device)
    bias = _random(kernels, outputs) if has_bias else None
    return torch.cat(
        [kernels.matmul(_random(kernels, rows, inputs), matrix, bias) for rows in (1, 17, MAX_FUSED_ROWS + 1)]
    )


def paged_attention(kernels: Kernels, shape: CacheShape, heads: int, pairs: int) -> Tensor:
    """Runs three steps over scattered blocks: prefill, decodes mixed with a prefill chunk, and decodes alone."""
    blocks = -(-160 // shape.block_size)
    cache, lengths, results = kernels.layer_cache(3 * blocks, shape), [0, 0, 0], []
    tables = torch.randperm(3 * blocks, generator=_generator(blocks)).view(3, -1)
    for counts, num_decodes in (([150, 2, 70], 0), ([1, 1, 21], 2), ([1, 1, 1], 3)):
        owners = torch.repeat_interleave(torch.tensor(counts))
        positions = torch.cat([torch.arange(count) + start for start, count in zip(lengths, counts, strict=True)])
        lengths = [start + count for start, count in zip(lengths, counts, strict=True)]
        slot_mapping = tables[owners, positions // shape.block_size] * shape.block_size + positions % shape.block_size
        parts = torch.tensor([0, *accumulate(counts)]), torch.tensor(lengths), tables, slot_mapping
        cu_seqlens_q, context_lengths, block_tables, slots = (each.to(kernels.device, torch.int32) for each in parts)
        batch = PagedBatch(cu_seqlens_q, context_lengths, block_tables, slots, num_decodes, max(counts))
        qkv = _random(kernels, len(slot_mapping), heads + 2 * shape.kv_heads, shape.head_dim)
        results.append(cache.attend(qkv, *_angles(kernels, len(slot_mapping), pairs), batch))
    return torch.cat(results)


def full_attention(kernels: Kernels, heads: int, head_dim: int, pairs: int) -> Tensor:
    lengths = [140, 1, 37, 37]
    qkv = _random(kernels, sum(lengths), 3, heads, head_dim)
    return kernels.full_attention(qkv, lengths, *_angles(kernels, sum(lengths), pairs))


def gumbel_argmax(kernels: Kernels, vocab_size: int) -> Tensor:
    """Returns the sampled tokens as one-hot rows."""
    keys = torch.randint(-(2**63), 2**63 - 1, (16,), generator=_generator(vocab_size)).to(kernels.device)
    probs = _random(kernels, len(keys), vocab_size).float().relu()
    return torch.zeros_like(probs).scatter_(1, kernels.gumbel_argmax(probs, keys)[:, None], 1)
