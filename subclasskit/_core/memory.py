"""Where the elements of plain tensors lie in memory, and which tensors overlap."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

import torch

from .. import _compat

K = TypeVar("K", bound=Hashable)


class ByteRange(NamedTuple):
    """The bytes from a tensor's first element to the end of its last."""

    # Ranges can be compared only within one space.
    space: int
    start: int
    end: int


def span_nbytes(tensor: torch.Tensor) -> int:
    """The length of the tensor's `ByteRange`, gaps included."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.itemsize


def byte_range(tensor: torch.Tensor) -> ByteRange | None:
    """None for a tensor with no memory to compare: an empty, meta, sparse or opaque one."""
    return ByteRange._make(found) if (found := _bounds(tensor)) else None


def _bounds(tensor: torch.Tensor) -> tuple[int, int, int] | None:
    try:
        pointer, size = tensor.data_ptr(), span_nbytes(tensor)
    except RuntimeError:
        return None
    if not size or not pointer:
        return None
    if tensor.is_cpu:
        # Several storages may cover one host allocation, as after `torch.from_numpy`.
        return 0, pointer, pointer + size
    if tensor.is_meta:
        return None
    # On another device the pointer may be a handle and not an address, as on MPS.
    start = int(tensor.storage_offset()) * tensor.itemsize
    return _compat.storage_identity(tensor), start, start + size


def overlapping_groups(tensors: Mapping[K, torch.Tensor]) -> list[list[K]]:
    """`MemoryIndex.groups`, with no index built in the usual case that nothing overlaps."""
    ranges = sorted(filter(None, map(_bounds, tensors.values())))
    if all(a[2] <= b[1] or a[0] != b[0] for a, b in itertools.pairwise(ranges)):
        return []
    return list(MemoryIndex(tensors.items()).groups())


class MemoryIndex(Generic[K]):
    """Plain tensors by where they lie. Several may be added under one key."""

    def __init__(self, tensors: Iterable[tuple[K, torch.Tensor]] = ()) -> None:
        # For each space, sorted blocks that do not overlap: start, end, and the keys in them.
        self._blocks: dict[int, list[tuple[int, int, list[K]]]] = {}
        ranges = [(*found, key) for key, tensor in tensors if (found := _bounds(tensor))]
        for space, start, end, key in sorted(ranges, key=operator.itemgetter(0, 1)):
            self._insert(key, space, start, end)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def add(self, key: K, tensor: torch.Tensor) -> None:
        if found := byte_range(tensor):
            self._insert(key, *found)

    def overlapping(self, tensor: torch.Tensor) -> set[K]:
        """The keys of the tensors that `tensor` may share memory with."""
        found = byte_range(tensor)
        if found is None or found.space not in self._blocks:
            return set()
        blocks = self._blocks[found.space]
        return {key for _, _, keys in blocks[_meeting(blocks, *found[1:])] for key in keys}

    def groups(self) -> Iterator[list[K]]:
        """The sets of keys whose tensors overlap. Those of the constructor are by rising offset."""
        for blocks in self._blocks.values():
            for _, _, keys in blocks:
                if len(keys) > 1 and len(distinct := list(dict.fromkeys(keys))) > 1:
                    yield distinct

    def _insert(self, key: K, space: int, start: int, end: int) -> None:
        blocks = self._blocks.setdefault(space, [])
        if not blocks or blocks[-1][1] <= start:
            blocks.append((start, end, [key]))
            return
        place = _meeting(blocks, start, end)
        met = blocks[place] or [(start, end, [])]
        keys = met[0][2]
        keys += [other for _, _, others in met[1:] for other in others] + [key]
        blocks[place] = [(min(start, met[0][0]), max(end, met[-1][1]), keys)]


def _meeting(blocks: list[tuple[int, int, list[K]]], start: int, end: int) -> slice:
    first = bisect.bisect_right(blocks, start, key=operator.itemgetter(1))
    return slice(first, bisect.bisect_left(blocks, end, first, key=operator.itemgetter(0)))
