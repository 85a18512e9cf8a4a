"""Each tuned kernel against its plain twin."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from chiasm_kernels.cpu import CpuKernels
from chiasm_kernels.plain import CacheShape, Draws, Kernels, PagedBatch

PLAIN, TUNED = Kernels(torch.device("cpu"), torch.float32), CpuKernels(torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("columns", "depth"), [(1, 1), (50, 33), (320, 96)])
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 7, 17, 600])
def test_linear(rows, columns, depth, stored):
    weight, bias, x = torch.randn(columns, depth).to(stored), torch.randn(columns), torch.randn(rows, depth)
    expected = PLAIN.linear(weight, bias)(x)
    linear, residual = TUNED.linear(weight, bias), torch.ones(rows, columns)
    linear.add_to(residual, x)
    assert_close(linear(x), expected, atol=1e-4, rtol=1e-5)
    assert_close(residual, expected + 1, atol=1e-4, rtol=1e-5)


def test_a_row_of_a_product_does_not_depend_on_its_neighbours():
    linear, x = TUNED.linear(torch.randn(128, 200).bfloat16()), torch.randn(19, 200)
    assert torch.equal(linear(x), torch.cat([linear(row) for row in x.split(1)]))


def test_norm_and_activations():
    x, weight = torch.randn(5, 70) * 30, torch.randn(70)
    assert_close(TUNED.rms_norm(x, weight, 1e-5), PLAIN.rms_norm(x, weight, 1e-5))
    assert_close(TUNED.swiglu(x), PLAIN.swiglu(x), atol=1e-4, rtol=1e-5)
    assert_close(TUNED.gelu_tanh(x.clone()), PLAIN.gelu_tanh(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("lengths", "head_dim", "pairs"), [([1], 8, 0), ([37, 37, 4, 16], 20, 10), ([100], 64, 0)])
def test_full_attention(lengths, head_dim, pairs):
    qkv, angles = torch.randn(sum(lengths), 3, 3, head_dim), torch.randn(sum(lengths), pairs)
    assert_close(*(each.full_attention(qkv.clone(), lengths, angles.cos(), angles.sin()) for each in (TUNED, PLAIN)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(("block_size", "head_dim", "pairs"), [(16, 64, 32), (1, 8, 4), (5, 24, 6), (40, 16, 8)])
def test_paged_attention_over_chunks_and_scattered_blocks(block_size, head_dim, pairs, dtype, tolerance):
    shape, blocks_each = CacheShape(block_size, 2, head_dim), -(-70 // block_size)
    plain, tuned = (kernels.layer_cache(3 * blocks_each, shape) for kernels in (PLAIN, CpuKernels(dtype)))
    tables, lengths = torch.randperm(3 * blocks_each).view(3, -1).int(), integers([0, 0, 0])
    for counts in map(integers, [[1, 45, 7], [1, 20, 1], [33, 1, 1]]):
        owners = torch.repeat_interleave(counts)
        positions = torch.cat(
            [torch.arange(start, start + count) for start, count in zip(lengths, counts, strict=True)]
        )
        lengths = lengths + counts
        slots = tables[owners, positions // block_size] * block_size + positions % block_size
        batch = PagedBatch(integers([0, *counts.cumsum(0)]), lengths, tables, slots.int())
        qkv, angles = torch.randn(len(slots), 6 + 2 * 2, head_dim), torch.randn(len(slots), pairs)
        results = [cache.attend(qkv.clone(), angles.cos(), angles.sin(), batch) for cache in (tuned, plain)]
        assert_close(*results, atol=tolerance, rtol=0)


def draws(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    keys = torch.randint(-(2**63), 2**63 - 1, (rows,))
    return Draws(*(torch.full((rows,), value) for value in (temperature, top_k, top_p, min_p)), keys)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.0}, {"top_k": 5}, {"top_p": 0.6}, {"top_p": 0.0}, {"min_p": 0.2, "top_k": 9000}]
)
def test_sampling(settings):
    logits, how = torch.randn(200, 500) * 2, draws(200, **settings)
    logits[:, 3] = -torch.inf
    assert torch.equal(TUNED.sample(logits.clone(), how), PLAIN.sample(logits, how))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 3}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.7}, [0.5, 0.3, 0, 0]),
        ({"min_p": 0.2}, [0.5, 0.3, 0.15, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, weights):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(40_000, 1)
    shares = TUNED.sample(logits, draws(40_000, **settings)).bincount(minlength=4) / 40_000
    assert_close(shares, torch.tensor(weights) / sum(weights), atol=0.01, rtol=0)


def test_kernels_compiled_for_a_processor_with_no_extensions(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_linear or attention"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
