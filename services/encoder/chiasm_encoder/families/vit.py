"""The transformer block that every vision tower is made of, and what goes before and after it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chiasm.errors import StartupError
from chiasm_encoder.media.tiles import Tile
from chiasm_kernels.modules import Mlp, load_gated_mlp, load_layer_norm, load_linear, load_rms_norm
from chiasm_kernels.reference import ACTIVATIONS, Kernels, Linear, Norm
from chiasm_kernels.transfers import upload
from chiasm_kernels.weights import Weights


@dataclass(frozen=True)
class BlockShape:
    width: int
    mlp_width: int
    heads: int
    eps: float
    activation: str  # silu means a gated MLP
    uses_rms: bool = False

    # The names of the weights.
    norms: tuple[str, str] = ("norm1", "norm2")
    qkv: tuple[str, ...] = ("attn.qkv",)
    attention_out: str = "attn.proj"
    qk_norms: tuple[str, ...] = ()  # over all heads together
    scales: tuple[str, ...] = ()  # on what attention, and the MLP, add to the residual

    def pixel_bytes(self, kernels: Kernels, patch_size: int) -> float:
        """The most working memory for each pixel: a block's activations, and the pixels on their way in."""
        return (8 * self.width + 3 * self.mlp_width) * kernels.activation_dtype.itemsize / patch_size**2 + 48


class Scope(NamedTuple):
    """Which rows attend to each other, and how they are rotated."""

    lengths: list[int]
    cos: Tensor
    sin: Tensor

    @classmethod
    def of_tiles(cls, hidden: Tensor, tiles: int) -> "Scope":
        no_angles = torch.empty(len(hidden), 0, device=hidden.device)
        return cls([len(hidden) // tiles] * tiles, no_angles, no_angles)


class Block:
    def __init__(self, kernels: Kernels, weights: Weights, shape: BlockShape) -> None:
        width, norm = shape.width, load_rms_norm if shape.uses_rms else load_layer_norm
        self._kernels = kernels
        self._heads = shape.heads
        attention_norm, mlp_norm = [norm(kernels, weights / name, width, shape.eps) for name in shape.norms]
        self._qkv = load_linear(kernels, weights, shape.qkv, [width] * 3, width, norm=attention_norm)
        self._qk_norms = [load_rms_norm(kernels, weights / name, width, 1e-6) for name in shape.qk_norms]
        self._attention_out = projection(kernels, weights, shape.attention_out, width, width)
        self._scales = [kernels.activations(weights.get(name, width)) for name in shape.scales]
        if shape.activation == "silu":
            self._mlp = load_gated_mlp(kernels, weights / "mlp", width, shape.mlp_width, norm=mlp_norm)
        else:
            up = projection(kernels, weights, "mlp.fc1", shape.mlp_width, width, mlp_norm, shape.activation)
            self._mlp = Mlp(up, projection(kernels, weights, "mlp.fc2", width, shape.mlp_width))

    def update(self, hidden: Tensor, scope: Scope, rebalance: Callable[[], None]) -> None:
        """In place, on [patches, width]."""
        rebalance()
        qkv = self._qkv(hidden).unflatten(1, (3, -1))
        for index, norm in enumerate(self._qk_norms):
            norm.update(qkv[:, index])
        self._add(
            0, hidden, self._attention_out, self._kernels.full_attention(qkv.unflatten(2, (self._heads, -1)), *scope)
        )
        rebalance()
        self._add(1, hidden, self._mlp, hidden)

    def _add(self, branch: int, hidden: Tensor, operation: Linear | Mlp, x: Tensor) -> None:
        if self._scales:
            hidden.addcmul_(operation(x), self._scales[branch])
        else:
            operation.add_to(hidden, x)


class Pixels:
    """Scales and normalizes as a checkpoint's processor does."""

    def __init__(self, kernels: Kernels, processor: Mapping[str, Any]) -> None:
        self._device = kernels.device
        self._scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        values = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize", True) else (0, 1)
        self._mean, self._deviation = (torch.tensor(value, device=kernels.device) for value in values)

    def __call__(self, tiles: Sequence[Tile]) -> Tensor:
        """[frames of all tiles, height, width, 3]"""
        pixels = upload(torch.from_numpy(np.concatenate(tiles)), self._device).float()
        return (pixels * self._scale - self._mean) / self._deviation


def square_patches(pixels: Tensor, size: int) -> Tensor:
    """[tiles, height, width, 3] to a row for each patch, ordered as a convolution's weight is."""
    return _split(pixels, size).permute(0, 1, 3, 5, 2, 4).flatten(3).flatten(0, 2)


def merge_squares(hidden: Tensor, size: int) -> Tensor:
    """[tiles, rows, columns, width] to a row for each square of size x size patches."""
    return _split(hidden, size).transpose(2, 3).flatten(3).flatten(0, 2)


def _split(grid: Tensor, size: int) -> Tensor:
    tiles, rows, columns, depth = grid.shape
    return grid.reshape(tiles, rows // size, size, columns // size, size, depth)


def projection(
    kernels: Kernels,
    weights: Weights,
    name: str,
    outputs: int,
    inputs: int,
    norm: Norm | None = None,
    activation: str = "",
) -> Linear:
    if activation not in ACTIVATIONS:
        raise StartupError(f"The tower's activation {activation!r} is not supported.")
    return load_linear(kernels, weights, [name], [outputs], inputs, norm=norm, activation=activation)


def convolution(kernels: Kernels, weights: Weights, outputs: int, *window: int) -> Linear:
    """One whose stride is its window is a plain product."""
    bias = weights.get("bias", outputs) if "bias" in weights else None
    return kernels.linear(weights.get("weight", outputs, *window).flatten(1), bias)
