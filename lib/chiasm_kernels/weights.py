"""Reads a checkpoint's tensors by name."""

import logging
import math
import mmap
import zlib
from collections.abc import Iterator
from typing import TypeAlias

import torch
from safetensors import safe_open
from torch import Tensor

from chiasm.errors import StartupError
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.weight_files import DTYPES, TensorInfo
from chiasm.system.resources import free_memory, require_memory
from chiasm_kernels.quantized import QuantizedWeight, one_below_another

log = logging.getLogger(__name__)

Matrix: TypeAlias = Tensor | QuantizedWeight

_WIDE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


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
        """A tensor that is not quantized."""
        tensor = self._read(name, shape)
        if tensor.dtype not in _WIDE_DTYPES:
            raise StartupError(f"The weight {self._prefix}{name} is {tensor.dtype}, which is not supported there.")
        return tensor

    def matrix(self, height: int, width: int, rows: Tensor | None = None, columns: range | None = None) -> Matrix:
        """A projection's weight, as quantized as it was published. Only these rows and columns are read."""
        rows, columns = torch.arange(height) if rows is None else rows, columns or range(width)
        scheme = self._checkpoint.quantization
        if scheme.name == "awq" and "qweight" in self:
            return self._awq(height, width, rows, columns)
        if scheme.name == "fp8" and (codes := self._read("weight", (height, width))).dtype == torch.float8_e4m3fn:
            run, runs = _runs(columns, scheme.block[1] if scheme.block else width)
            scales = self._fp8_scales(height, width)[rows][:, runs].float()
            zeros = torch.zeros(scales.shape, dtype=torch.uint8)
            return QuantizedWeight(_cut(codes.view(torch.uint8), rows, columns), scales, zeros, run, 8)
        return _cut(self.get("weight", height, width), rows, columns)

    def _awq(self, height: int, width: int, rows: Tensor, columns: range) -> QuantizedWeight:
        """AWQ stores the transpose, with eight outputs in each word."""
        block = self._checkpoint.quantization.block
        group = block[1] if block else width
        if width % group or height % 8 or (columns.start | len(columns)) % 2:
            raise StartupError(f"The AWQ weight {self._prefix}qweight cannot be cut into {len(columns)} columns.")
        run, runs = _runs(columns, group)
        words = self._read("qweight", (width, height // 8))[columns.start : columns.stop]
        bands = [_nibbles(words, band) for band in rows.split(1024)]
        return QuantizedWeight(
            torch.cat([band[:, 0::2] | band[:, 1::2] << 4 for band in bands]),
            self.get("scales", width // group, height)[runs][:, rows].T.float(),
            _nibbles(self._read("qzeros", (width // group, height // 8))[runs], rows),
            run,
            4,
        )

    def _fp8_scales(self, height: int, width: int) -> Tensor:
        """A row for each row of the matrix. One scale may stand for a block, a row or all of it."""
        name = "weight_scale_inv" if "weight_scale_inv" in self else "weight_scale"  # both multiply
        if block := self._checkpoint.quantization.block:
            return self.get(name, -(-height // block[0]), -(-width // block[1]))[torch.arange(height) // block[0]]
        return self._read(name, (height, 1), (height,), (1, 1), (1,), ()).reshape(-1, 1).expand(height, 1)

    def _read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """The shape is always checked, because the kernels trust it."""
        full_name = self._prefix + name
        if self._checkpoint.is_dummy:
            return _made_up(full_name, shapes[0])
        if name not in self:
            raise StartupError(f"{self._checkpoint.name} lacks the weight {full_name}.")
        tensor = self._checkpoint.tensors[full_name]
        if tensor.shape not in shapes:
            raise StartupError(
                f"The weight {full_name} has the shape {list(tensor.shape)}, but config.json implies {list(shapes[0])}."
            )
        return _mapped(full_name, tensor)

    def layers(self, name: str, count: int) -> Iterator["Weights"]:
        """The numbered layers under `name`, with progress in the log."""
        for index in range(count):
            yield self / f"{name}.{index}"
            if (index + 1) * 4 // count > index * 4 // count:
                log.info("Loaded %d of %d layers", index + 1, count)


def stack(
    parts: list[Weights], widths: list[int], inputs: int, rows: Tensor | None = None
) -> tuple[Matrix, Tensor | None]:
    """The weight and bias of one product that does the work of several projections of the same input.

    `rows` count through all the parts, and those of one part must be together.
    """
    rows, start = torch.arange(sum(widths)) if rows is None else rows, 0
    matrices, biases = [], []
    for part, width in zip(parts, widths, strict=True):
        own = rows[(rows >= start) & (rows < start + width)] - start
        matrices.append(part.matrix(width, inputs, own))
        biases += [part.get("bias", width)[own]] if "bias" in parts[0] else []
        start += width
    return one_below_another(matrices), torch.cat(biases) if biases else None


def _mapped(name: str, info: TensorInfo) -> Tensor:
    """A mapping for each tensor, which goes when it does: loading never holds a second copy of the model."""
    if info.file.suffix != ".bin":
        with safe_open(info.file, "pt") as weights:
            tensor: Tensor = weights.get_tensor(name)
        return tensor
    skipped = info.span.start % mmap.ALLOCATIONGRANULARITY
    with info.file.open("rb") as file:
        data = mmap.mmap(
            file.fileno(), skipped + len(info.span), access=mmap.ACCESS_COPY, offset=info.span.start - skipped
        )
    flat = torch.frombuffer(data, dtype=getattr(torch, DTYPES[info.dtype][0]), offset=skipped)
    return flat.as_strided(info.shape, info.strides).contiguous()


def _cut(matrix: Tensor, rows: Tensor, columns: range) -> Tensor:
    matrix = matrix[:, columns.start : columns.stop]
    return matrix if torch.equal(rows, torch.arange(len(matrix))) else matrix.index_select(0, rows)


def _runs(columns: range, published: int) -> tuple[int, Tensor]:
    """The length of runs that cross none of the published ones, and which published one each lies in."""
    is_within_one = columns.start // published == columns[-1] // published
    run = len(columns) if is_within_one else math.gcd(published, columns.start)
    return run, torch.tensor(columns[::run]) // published


def _nibbles(words: Tensor, rows: Tensor) -> Tensor:
    """[rows, len(words)]. From its low end, a word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    shifts = 4 * (rows % 8 // 2 + rows % 2 * 4)
    return (words.index_select(1, rows // 8) >> shifts.int() & 15).to(torch.uint8).T


def _made_up(name: str, shape: tuple[int, ...]) -> Tensor:
    """The same in every replica, and small enough that activations stay finite."""
    require_memory(8 * math.prod(shape), free_memory(), f"the random weight {name}", "Serve a smaller config.")
    # Drawing a billion numbers would take longer than loading them, so a prime count of them repeats.
    drawn = torch.randn(
        min(math.prod(shape), 100_003), generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
    )
    drawn = (drawn * 0.02 + (len(shape) == 1 and name.endswith("weight"))).bfloat16()
    return drawn.repeat(-(-math.prod(shape) // len(drawn)))[: math.prod(shape)].view(shape)
