"""Projections, norms and MLPs, which language models and vision towers share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chiasm_kernels.reference import Kernels, Linear, Norm
from chiasm_kernels.shard import WHOLE, Shard
from chiasm_kernels.weights import Weights, stack


def load_linear(
    kernels: Kernels,
    weights: Weights,
    names: Sequence[str],
    widths: list[int],
    inputs: int,
    *,
    norm: Norm | None = None,
    activation: str = "",
    rows: Tensor | None = None,
) -> Linear:
    """One product for several projections of the same input. A single name holds them all already."""
    stacked = stack([weights / name for name in names], widths if len(names) > 1 else [sum(widths)], inputs, rows)
    return kernels.linear(*stacked, norm=norm, activation=activation)


def load_row_parallel_linear(kernels: Kernels, weights: Weights, outputs: int, inputs: int, shard: Shard) -> Linear:
    """A projection of this rank's part of the input. The ranks' results add up to the whole."""
    bias = weights.get("bias", outputs) if "bias" in weights and not shard.rank else None
    return kernels.linear(weights.matrix(outputs, inputs, columns=shard.part(inputs)), bias)


def load_rms_norm(kernels: Kernels, weights: Weights, width: int, eps: float) -> Norm:
    return Norm(kernels, kernels.activations(weights.get("weight", width)[None]), eps)


def load_layer_norm(kernels: Kernels, weights: Weights, width: int, eps: float = 1e-5) -> Norm:
    return Norm(
        kernels, kernels.activations(torch.stack([weights.get(name, width) for name in ("weight", "bias")])), eps
    )


class Mlp:
    """Called and added to a residual like a `Linear`."""

    def __init__(self, up: Linear, down: Linear) -> None:
        self.up = up
        self.down = down

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self.down.add_to(residual, self.up(x))


def load_gated_mlp(
    kernels: Kernels,
    weights: Weights,
    width: int,
    inner: int,
    gate_up: Sequence[str] = ("gate_proj", "up_proj"),
    down: str = "down_proj",
    *,
    norm: Norm | None = None,
    shard: Shard = WHOLE,
) -> Mlp:
    """The ranks' results add up to the whole."""
    rows = torch.cat([shard.rows(inner), shard.rows(inner) + inner])
    up = load_linear(kernels, weights, gate_up, [inner, inner], width, norm=norm, activation="swiglu", rows=rows)
    return Mlp(up, load_row_parallel_linear(kernels, weights / down, width, inner, shard))
