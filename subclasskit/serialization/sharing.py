"""Where the values of plain tensors lie in memory, and which of them overlap."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .._core.memory import MemoryIndex, span_nbytes

# Where a tensor lies in memory that others use too: the first of them, its distance in bytes
# from that one, and its strides.
Place = tuple[str, int, tuple[int, ...]]


def overlapping(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    return list(MemoryIndex(tensors.items()).groups())


def places(tensors: Mapping[str, torch.Tensor]) -> dict[str, Place]:
    """How the tensors share memory, in a form that two sets of tensors can be compared by."""
    found = {}
    for group in overlapping(tensors):
        first = min(group)
        for key in group:
            distance = tensors[key].data_ptr() - tensors[first].data_ptr()
            found[key] = first, distance, tensors[key].stride()
    return found


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor's range of memory, without a copy."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), start, (span_nbytes(tensor),), (1,))


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory holds its values, which that of a conjugate view does not."""
    if tensor.is_conj() or tensor.is_neg():
        return tensor.detach().resolve_conj().resolve_neg()
    return tensor
