"""Copies to and from a GPU that make neither the host nor the device's other work wait. On a CPU they do nothing."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from chiasm.system.resources import MIB


@cache
def _stream(direction: str, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or tensor.is_cuda or not tensor.numel():
        return tensor.to(device)
    pinned = tensor.contiguous().pin_memory()
    if tensor.nbytes < MIB:
        return pinned.to(device, non_blocking=True)
    copying, computing = _stream("up", device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        moved = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


class Download:
    """Waits only for the work that was queued before it was made."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._done = tensors, None
        if tensors[0].is_cuda:
            copying = _stream("down", tensors[0].device)
            copying.wait_stream(torch.cuda.current_stream(tensors[0].device))
            with torch.cuda.stream(copying):
                self._tensors = [each.to("cpu", non_blocking=True) for each in tensors]
            for each in tensors:
                each.record_stream(copying)
            self._done = copying.record_event()

    def wait(self) -> Sequence[Tensor]:
        if self._done:
            self._done.synchronize()
        return self._tensors


def require_working(device: torch.device) -> None:
    """Raises after a fault that a GPU's context does not recover from."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
