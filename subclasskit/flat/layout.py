"""Where each member lies in a buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _compat
from .unwrapping import dense, location

# torch's CPU allocator aligns to 64 bytes, and vectorized kernels round unaligned data differently.
# Aligning to a number of elements means that a cast keeps the offsets that optimizer state follows.
ALIGNMENT = 32


class ViewSpec(NamedTuple):
    """The arguments of `as_strided` for one member."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The tensor's own strides, or, if they leave gaps or overlap, packed ones in their order."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    same_start = a.device == b.device and location(a) == location(b)
    return same_start and a.shape == b.shape and a.stride() == b.stride()


class Layout:
    """Members one after another, each in its own memory format, with zeros in between."""

    def __init__(self, tensors: Sequence[torch.Tensor], strides: Sequence[tuple[int, ...]]) -> None:
        self.dtype = tensors[0].dtype
        self.device = tensors[0].device
        self.specs: list[ViewSpec] = []
        self._orders: list[list[int] | None] = []
        self._gaps: list[int] = []
        self.numel = 0
        for tensor, steps in zip(tensors, strides, strict=True):
            gap = -self.numel % ALIGNMENT
            spec = ViewSpec(tuple(tensor.shape), steps, self.numel + gap)
            order = sorted(range(tensor.dim()), key=lambda dim: -spec.strides[dim])
            self.specs.append(spec)
            self._orders.append(None if order == sorted(order) else order)
            self._gaps.append(gap)
            self.numel = spec.offset + spec.numel

    def matches(self, other: Layout) -> bool:
        return (self.specs, self.dtype, self.device) == (other.specs, other.dtype, other.device)

    def empty(self) -> torch.Tensor:
        return torch.empty(self.numel, dtype=self.dtype, device=self.device)

    def zero_gaps(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.index_fill_(0, self._gap_indices, 0) if any(self._gaps) else flat

    @functools.cached_property
    def _gap_indices(self) -> torch.Tensor:
        ends = zip(self.specs, self._gaps, strict=True)
        indices = [i for spec, gap in ends for i in range(spec.offset - gap, spec.offset)]
        return torch.tensor(indices, device=self.device)

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Each member's part of a contiguous `flat`, outside autograd."""
        cut, start = flat.detach().as_strided, flat.storage_offset()
        return [cut(shape, strides, start + offset) for shape, strides, offset in self.specs]

    def pack(self, parts: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """A new buffer with these values, and zeros for None. It is differentiable."""
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        pieces = []
        for part, spec, order, gap in zip(parts, self.specs, self._orders, self._gaps, strict=True):
            if gap:
                pieces.append(zero.expand(gap))
            if part is None:
                pieces.append(zero.expand(spec.numel))
            elif len(spec.shape) == 1:
                pieces.append(dense(part))
            else:
                pieces.append((dense(part).permute(order) if order else dense(part)).reshape(-1))
        # Under autocast, cat refuses a half type other than autocast's own.
        with _compat.DisableAutocast():
            return torch.cat(pieces)
