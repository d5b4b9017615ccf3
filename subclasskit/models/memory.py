"""Where the values of plain tensors lie in memory, and which of them overlap."""

from __future__ import annotations

from collections.abc import Mapping

import torch

# Where a tensor lies in memory that others use too: the first of them, its distance in bytes
# from that one, and its strides.
Place = tuple[str, int, tuple[int, ...]]


def extent(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.itemsize


def overlapping(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The groups of tensors whose ranges of memory overlap, each by rising address."""
    spans = sorted(
        # An address means something only on its own device.
        ("" if t.is_cpu else str(t.device), t.data_ptr(), order, key, extent(t))
        for order, (key, t) in enumerate(tensors.items())
    )
    groups: list[list[str]] = []
    group: list[str] = []
    current, end = "", 0
    for device, start, _, key, size in spans:
        if not size:
            continue
        if start >= end or device != current:
            group, current, end = [], device, 0
        group.append(key)
        end = max(end, start + size)
        if len(group) == 2:
            groups.append(group)
    return groups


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
    return raw.set_(tensor.untyped_storage(), start, (extent(tensor),), (1,))


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory holds its values, which that of a conjugate view does not."""
    if tensor.is_conj() or tensor.is_neg():
        return tensor.detach().resolve_conj().resolve_neg()
    return tensor
