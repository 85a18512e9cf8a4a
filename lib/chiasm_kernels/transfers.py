"""Asynchronous copies to and from a GPU, which block neither the host nor the compute stream. No-ops on a CPU."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from chiasm.system.resources import MIB


@cache
def _stream(direction: str, device: torch.device) -> torch.cuda.Stream:
    """Returns the CUDA stream that is kept for copies in one direction."""
    return torch.cuda.Stream(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to `device` through pinned memory. A large copy runs on a stream of its own."""
    if device.type != "cuda" or tensor.is_cuda or not tensor.numel():
        return tensor.to(device)
    pinned = tensor.contiguous().pin_memory()
    if tensor.nbytes < MIB:
        return pinned.to(device, non_blocking=True)
    copy_stream, compute_stream = _stream("up", device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copy_stream):
        moved = pinned.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    moved.record_stream(compute_stream)
    return moved


class Download:
    """An asynchronous copy to the host. `wait` waits only for GPU work that was queued before the copy was created."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._done = tensors, None
        if tensors[0].is_cuda:
            copy_stream = _stream("down", tensors[0].device)
            copy_stream.wait_stream(torch.cuda.current_stream(tensors[0].device))
            with torch.cuda.stream(copy_stream):
                self._tensors = [each.to("cpu", non_blocking=True) for each in tensors]
            for each in tensors:
                each.record_stream(copy_stream)
            self._done = copy_stream.record_event()

    def wait(self) -> Sequence[Tensor]:
        if self._done:
            self._done.synchronize()
        return self._tensors


def synchronize(device: torch.device) -> None:
    """Synchronizes a GPU, which raises if its CUDA context has had an unrecoverable error."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
