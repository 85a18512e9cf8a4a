"""Compares each tuned CPU kernel with the reference implementation."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from chiasm_kernels.cpu import CpuKernels
from chiasm_kernels.reference import ACTIVATIONS, CacheShape, Kernels, Norm, PagedBatch, SamplingMetadata

REFERENCE, TUNED = Kernels(torch.device("cpu"), torch.float32), CpuKernels(torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def relative_error(result, expected):
    """Returns the largest error as a fraction of the largest expected value."""
    assert result.shape == expected.shape
    return float((result - expected).abs().max() / expected.abs().max()) if len(result) else 0


def random_norm(kernels, rows, width):
    """Returns no norm, an RMSNorm or a LayerNorm, for `rows` of 0, 1 or 2."""
    values = torch.randn(rows, width, generator=torch.Generator().manual_seed(1))
    return Norm(kernels, values, 1e-5) if rows else None


PRECISIONS = {  # the checkpoint's dtype, the kernels' dtype, the quantization, and the tolerance
    "float32": (torch.float32, torch.float32, "none", 1e-5),
    "upcast": (torch.bfloat16, torch.float32, "none", 1e-5),
    "bfloat16": (torch.bfloat16, torch.bfloat16, "none", 0.01),
    "int8": (torch.bfloat16, torch.bfloat16, "int8", 0.03),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("columns", "depth"), [(2, 3), (50, 33), (320, 200)])
@pytest.mark.parametrize(("activation", "norm_rows"), list(zip(ACTIVATIONS, [0, 1, 2, 0, 2], strict=True)))
def test_linear(activation, norm_rows, columns, depth, precision):
    checkpoint_dtype, dtype, quantization, tolerance = PRECISIONS[precision]
    weight, bias = (torch.randn(columns, depth) / depth**0.5).to(checkpoint_dtype), torch.randn(columns) + 2
    tuned, reference = (
        kernels.linear(weight, bias, norm=random_norm(kernels, norm_rows, depth), activation=activation)
        for kernels in (CpuKernels(dtype, quantization), Kernels(REFERENCE.device, torch.float32, quantization))
    )
    for rows in [0, 1, 2, 3, 7, 17, 130, 601]:
        x = torch.randn(rows, depth) + 1
        expected = reference(x)
        tuned.add_to(residual := torch.ones_like(expected), x)
        assert max(relative_error(tuned(x), expected), relative_error(residual - 1, expected)) < tolerance


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_far_from_zero(activation):
    x = torch.randn(9, 64) * torch.logspace(-3, 5, 9)[:, None]
    results = (each.linear(torch.eye(64), activation=activation)(x) for each in (TUNED, REFERENCE))
    assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_of_a_matmul_does_not_depend_on_the_other_rows(precision):
    checkpoint_dtype, dtype, quantization, _ = PRECISIONS[precision]
    kernels, x = CpuKernels(dtype, quantization), torch.randn(300, 200)
    linear = kernels.linear(
        torch.randn(256, 200).to(checkpoint_dtype), norm=random_norm(kernels, 1, 200), activation="swiglu"
    )
    for size in (1, 3, 19):
        assert torch.equal(linear(x), torch.cat([linear(rows) for rows in x.split(size)]))


def test_int8_stays_close_beside_an_outlier():
    weight, x = torch.randn(64, 1024).bfloat16(), torch.randn(5, 1024)
    weight[:, 0], x[:, 0] = 0, 100
    assert relative_error(CpuKernels(torch.bfloat16, "int8").linear(weight)(x), REFERENCE.linear(weight)(x)) < 0.1


@pytest.mark.parametrize("rows", [1, 2])
def test_norms(rows):
    x = torch.randn(5, 2, 70) * 30 + 5
    assert_close(*(random_norm(each, rows, 70)(x) for each in (TUNED, REFERENCE)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(("lengths", "head_dim", "pairs"), [([1], 8, 0), ([37, 37, 4, 16], 20, 10), ([101], 72, 0)])
def test_full_attention(lengths, head_dim, pairs, dtype, tolerance):
    qkv, angles = torch.randn(sum(lengths), 3, 3, head_dim), torch.randn(sum(lengths), pairs)
    both = (
        each.full_attention(qkv.clone(), lengths, angles.cos(), angles.sin()) for each in (CpuKernels(dtype), REFERENCE)
    )
    assert_close(*both, atol=tolerance, rtol=0)


def test_attention_reads_nothing_that_an_earlier_sequence_left():
    cache, no_angles = CpuKernels(torch.bfloat16).layer_cache(1, CacheShape(16, 1, 8)), torch.empty(16, 0)
    for qkv in (torch.full((16, 3, 8), torch.nan), torch.ones(3, 3, 8)):
        batch = PagedBatch(integers([0, len(qkv)]), integers([len(qkv)]), integers([[0]]), integers(range(len(qkv))))
        result = cache.attend(qkv, no_angles, no_angles, batch)
    assert_close(result, torch.ones(3, 8))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(("block_size", "head_dim", "pairs"), [(16, 64, 32), (1, 8, 4), (5, 24, 6), (40, 16, 8)])
def test_paged_attention_over_chunks_and_scattered_blocks(block_size, head_dim, pairs, dtype, tolerance):
    shape, blocks_each = CacheShape(block_size, 2, head_dim), -(-70 // block_size)
    reference, tuned = (kernels.layer_cache(3 * blocks_each, shape) for kernels in (REFERENCE, CpuKernels(dtype)))
    tables, lengths = torch.randperm(3 * blocks_each).view(3, -1).int(), integers([0, 0, 0])
    for counts in map(integers, [[1, 45, 7], [1, 20, 1], [33, 1, 1]]):
        owners = torch.repeat_interleave(counts)
        positions = torch.cat(
            [torch.arange(start, start + count) for start, count in zip(lengths, counts, strict=True)]
        )
        lengths = lengths + counts
        slot_mapping = tables[owners, positions // block_size] * block_size + positions % block_size
        batch = PagedBatch(integers([0, *counts.cumsum(0)]), lengths, tables, slot_mapping.int())
        qkv, angles = torch.randn(len(slot_mapping), 6 + 2 * 2, head_dim), torch.randn(len(slot_mapping), pairs)
        results = [cache.attend(qkv.clone(), angles.cos(), angles.sin(), batch) for cache in (tuned, reference)]
        assert_close(*results, atol=tolerance, rtol=0)


def sampling_metadata(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    keys = torch.randint(-(2**63), 2**63 - 1, (rows,))
    return SamplingMetadata(*(torch.full((rows,), value) for value in (temperature, top_k, top_p, min_p)), keys)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.0}, {"top_k": 5}, {"top_p": 0.6}, {"top_p": 0.0}, {"min_p": 0.2, "top_k": 9000}]
)
def test_sampling(settings):
    logits, metadata = torch.randn(200, 500) * 2, sampling_metadata(200, **settings)
    logits[:, 3] = -torch.inf
    assert torch.equal(TUNED.sample(logits.clone(), metadata), REFERENCE.sample(logits, metadata))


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
def test_samples_follow_the_filtered_distribution(settings, weights):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(40_000, 1)
    shares = TUNED.sample(logits, sampling_metadata(40_000, **settings)).bincount(minlength=4) / 40_000
    assert_close(shares, torch.tensor(weights) / sum(weights), atol=0.01, rtol=0)


def test_fresh_and_cached_kernels_give_the_same_bits(smolvlm_folder, tmp_path):
    script = f"""
import numpy, torch
from chiasm.models.checkpoint import Checkpoint
from chiasm_encoder.families import load_vision_model
from chiasm_kernels.cpu import CpuKernels
model = load_vision_model(Checkpoint.open({str(smolvlm_folder)!r}), CpuKernels(torch.float32))
print(model.embed([numpy.random.default_rng(0).integers(0, 255, (1, 512, 512, 3))], lambda: None, 0)[0][0].tolist())
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(2))
    assert fresh == cached


def test_kernels_compiled_for_a_processor_with_no_extensions(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_linear or attention"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
