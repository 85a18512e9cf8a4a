"""Blocks that vision towers are made of."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from chiasm_kernels.plain import Kernels, Linear
from chiasm_kernels.weights import Weights, stack


def load_linear(kernels: Kernels, parts: list[Weights], outputs: int, inputs: int) -> Linear:
    return kernels.linear(*stack(parts, [outputs] * len(parts), inputs), many_rows=True)


class LayerNorm:
    def __init__(self, kernels: Kernels, weights: Weights, width: int, eps: float) -> None:
        self._weight = kernels.activations(weights.get("weight", width))
        self._bias = kernels.activations(weights.get("bias", width))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class SiglipLayer:
    def __init__(self, kernels: Kernels, weights: Weights, width: int, mlp_width: int, heads: int, eps: float) -> None:
        attention = weights / "self_attn"
        self._kernels = kernels
        self._head_shape = (3, heads, width // heads)
        self._attention_norm = LayerNorm(kernels, weights / "layer_norm1", width, eps)
        self._qkv = load_linear(kernels, [attention / f"{name}_proj" for name in "qkv"], width, width)
        self._attention_out = load_linear(kernels, [attention / "out_proj"], width, width)
        self._mlp_norm = LayerNorm(kernels, weights / "layer_norm2", width, eps)
        self._up = load_linear(kernels, [weights / "mlp.fc1"], mlp_width, width)
        self._down = load_linear(kernels, [weights / "mlp.fc2"], width, mlp_width)

    def update(self, hidden: Tensor, tiles: int, rebalance: Callable[[], None]) -> None:
        """In place, on [tiles * patches, width]."""
        rebalance()
        qkv = self._qkv(self._attention_norm(hidden)).view(tiles, -1, *self._head_shape)
        self._attention_out.add_to(hidden, self._kernels.full_attention(qkv))
        rebalance()
        self._down.add_to(hidden, self._kernels.gelu_tanh(self._up(self._mlp_norm(hidden))))
