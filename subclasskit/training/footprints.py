"""Finding out whose memory a tensor lies in."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator

import torch


class Footprints:
    """The memory of some parameters, as sorted address ranges that do not overlap.

    Addresses find what the graph does not show: `w.detach()`, `w.data`, a wrapper's field.
    """

    def __init__(self) -> None:
        self._ranges: dict[torch.device, list[tuple[int, int, set[int]]]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def add(self, param: torch.Tensor) -> None:
        for device, start, end in _spans(param):
            ranges, met = self._ranges[device], self._overlapping(device, start, end)
            owners = {id(param)}
            for other_start, other_end, others in ranges[met]:
                start, end, owners = min(start, other_start), max(end, other_end), owners | others
            ranges[met] = [(start, end, owners)]

    def owners(self, tensor: torch.Tensor) -> set[int]:
        """The ids of the parameters that `tensor` may share memory with."""
        found: set[int] = set()
        for device, start, end in _spans(tensor):
            if device in self._ranges:
                for _, _, owners in self._ranges[device][self._overlapping(device, start, end)]:
                    found |= owners
        return found

    def shared(self) -> set[int]:
        """The ids of the parameters that overlap another one."""
        groups = (owners for ranges in self._ranges.values() for _, _, owners in ranges)
        return {owner for owners in groups if len(owners) > 1 for owner in owners}

    def _overlapping(self, device: torch.device, start: int, end: int) -> slice:
        ranges = self._ranges[device]
        first = bisect.bisect_right(ranges, start, key=lambda one: one[1])
        return slice(first, bisect.bisect_left(ranges, end, first, key=lambda one: one[0]))


def _spans(tensor: torch.Tensor) -> Iterator[tuple[torch.device, int, int]]:
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _spans(inner)
        return
    try:
        start, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError:
        # Sparse and opaque tensors have no address. Autograd's version check still covers them.
        return
    if start and tensor.numel():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        yield tensor.device, start, start + (last + 1) * tensor.element_size()
