"""Norms and MLPs, which language models and vision towers share."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional

from chiasm_kernels.plain import Kernels, Linear
from chiasm_kernels.weights import Weights, stack


def load_linear(
    kernels: Kernels, weights: Weights, names: Sequence[str], widths: list[int], inputs: int, *, many_rows: bool = False
) -> Linear:
    """One product for several projections of the same input. A single name holds them all already."""
    parts = [weights / name for name in names]
    return kernels.linear(*stack(parts, widths if len(names) > 1 else [sum(widths)], inputs), many_rows=many_rows)


class RmsNorm:
    def __init__(self, kernels: Kernels, weights: Weights, width: int, eps: float) -> None:
        self._kernels = kernels
        self._weight = kernels.activations(weights.get("weight", width))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)

    def update(self, view: Tensor) -> None:
        """In place, along the last axis of any view."""
        view.copy_(self(view.flatten(0, -2).contiguous()).view_as(view))


class LayerNorm:
    def __init__(self, kernels: Kernels, weights: Weights, width: int, eps: float = 1e-5) -> None:
        self._weight = kernels.activations(weights.get("weight", width))
        self._bias = kernels.activations(weights.get("bias", width))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class Mlp:
    """Called and added to a residual like a `Linear`."""

    def __init__(self, up: Linear, activate: Callable[[Tensor], Tensor], down: Linear) -> None:
        self._up = up
        self._activate = activate
        self._down = down

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activate(self._up(x)))

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self._down.add_to(residual, self._activate(self._up(x)))


def load_gated_mlp(
    kernels: Kernels,
    weights: Weights,
    width: int,
    inner: int,
    gate_up: Sequence[str] = ("gate_proj", "up_proj"),
    down: str = "down_proj",
    *,
    many_rows: bool = False,
) -> Mlp:
    up = load_linear(kernels, weights, gate_up, [inner, inner], width, many_rows=many_rows)
    return Mlp(up, kernels.swiglu, load_linear(kernels, weights, [down], [width], inner, many_rows=many_rows))
