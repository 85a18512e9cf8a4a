"""Reads a checkpoint's tensors by name."""

import logging
import math
import zlib
from collections.abc import Iterator

import torch
from safetensors import safe_open
from torch import Tensor

from chiasm.checkpoint import Checkpoint
from chiasm.errors import StartupError
from chiasm.machine import free_memory, require_memory

log = logging.getLogger(__name__)


class Weights:
    """The tensors under one prefix. They are views of the file: copy what is to be kept."""

    def __init__(self, checkpoint: Checkpoint, prefix: str = "") -> None:
        self._checkpoint = checkpoint
        self._prefix = prefix

    def __truediv__(self, name: str) -> "Weights":
        return Weights(self._checkpoint, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._checkpoint.tensors

    def among(self, *names: str) -> "Weights":
        """The first of these places that holds anything: layouts differ with a checkpoint's age."""
        places = [self / name for name in names]
        found = (place for place in places if any(name.startswith(place._prefix) for name in self._checkpoint.tensors))
        return next(found, places[0])

    def get(self, name: str, *shape: int) -> Tensor:
        """The shape is always checked, because the kernels trust it."""
        full_name = self._prefix + name
        if self._checkpoint.is_dummy:
            return _made_up(full_name, shape)
        if name not in self:
            raise StartupError(f"{self._checkpoint.name} lacks the weight {full_name}.")
        # A mapping for each tensor, which goes when it does: loading never holds a second copy of the model.
        with safe_open(self._checkpoint.tensors[full_name].file, "pt") as file:
            tensor: Tensor = file.get_tensor(full_name)
        if tensor.shape != shape:
            raise StartupError(
                f"The weight {full_name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}."
            )
        return self._unscaled(name, tensor) if tensor.dtype == torch.float8_e4m3fn else tensor

    def _unscaled(self, name: str, matrix: Tensor) -> Tensor:
        """FP8 with a scale for each block, as DeepSeek publishes, widened to bfloat16."""
        height, width = self._checkpoint.config["quantization_config"]["weight_block_size"]
        rows, columns = matrix.shape
        scales = self.get(f"{name}_scale_inv", -(-rows // height), -(-columns // width))
        return (matrix.float() * scales[torch.arange(rows) // height][:, torch.arange(columns) // width]).bfloat16()

    def layers(self, name: str, count: int) -> Iterator["Weights"]:
        """The numbered layers under `name`, with progress in the log."""
        for index in range(count):
            yield self / f"{name}.{index}"
            if (index + 1) * 4 // count > index * 4 // count:
                log.info("Loaded %d of %d layers", index + 1, count)


def stack(parts: list[Weights], widths: list[int], inputs: int) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one product that does the work of several projections of the same input."""
    sized = list(zip(parts, widths, strict=True))
    weight = torch.cat([part.get("weight", width, inputs) for part, width in sized])
    return weight, torch.cat([part.get("bias", width) for part, width in sized]) if "bias" in parts[0] else None


def _made_up(name: str, shape: tuple[int, ...]) -> Tensor:
    """The same in every replica, and small enough that activations stay finite."""
    require_memory(8 * math.prod(shape), free_memory(), f"the random weight {name}", "Serve a smaller config.")
    # Drawing a billion numbers would take longer than loading them, so a prime count of them repeats.
    drawn = torch.randn(
        min(math.prod(shape), 100_003), generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
    )
    drawn = (drawn * 0.02 + (len(shape) == 1 and name.endswith("weight"))).bfloat16()
    return drawn.repeat(-(-math.prod(shape) // len(drawn)))[: math.prod(shape)].view(shape)
