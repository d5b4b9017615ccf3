"""Turning a write by index into the same write to a copy of only the rows that it names."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.transaction import Step
from .rowwise_fields import movable
from .rowwise_ops import is_mask, leading_dim

Tensor = torch.Tensor
# These take a list of indices, and the rest a dimension and one index.
_PUTS = ("index_put_", "_index_put_impl_")
INDEX_WRITES = frozenset([*_PUTS, "index_copy_", "index_fill_", "index_add_", "index_reduce_"])


class IndexedRows(NamedTuple):
    """The copy has the rank of the target, and its rows along the first of the indexed `dims`.

    Dropping repeated indices would wait for the device. So a row is copied as often as it is named,
    the operator changes only its first copy, and that one is written back for all of them.
    """

    dims: list[int]
    # For each of `dims`, where the copied rows are in the target.
    coordinates: list[Tensor]
    # For each copied row, the first copy of the same row.
    first: Tensor
    # The operator's positional arguments after the target, for the copy.
    args: list[Any]
    # The position among those of the source, if its rows simply replace whole rows.
    source: int | None

    def _in_front(self, field: Tensor) -> tuple[Tensor, list[Any]]:
        shape = (-1, *[1] * (len(self.dims) - 1))
        index = [each.to(field.device).view(shape) for each in self.coordinates]
        return field.movedim(self.dims, list(range(len(self.dims)))), index

    def gather(self, field: Tensor) -> Tensor:
        moved, index = self._in_front(field)
        return moved[tuple(index)].movedim(list(range(len(self.dims))), self.dims)

    def scatter(self, field: Tensor, rows: Tensor) -> Step:
        """The step that writes back what `gather` took from `field`."""
        moved, index = self._in_front(movable(field))
        rows = movable(rows).index_select(self.dims[0], self.first.to(rows.device))
        return moved.index_put_, index, rows.movedim(self.dims, list(range(len(self.dims))))


def indexed_rows(schema: OpSchema, args: Args, kwargs: Kwargs, w: Tensor) -> IndexedRows | None:
    """None if the call reaches every row or is malformed, which the dense operator will report."""
    is_put, rank = schema.name in _PUTS, w.dim() - 1
    indices: list[Tensor | None] | None
    if is_put:
        indices = _without_masks(args[1], w)
    else:
        dim = leading_dim(args[1], w)
        indices = None if dim is None else [*[None] * dim, args[2]]
    if indices is None or len(indices) > w.dim():
        return None
    named = {dim: i.to(w.device) for dim, i in enumerate(indices[:rank]) if i is not None}
    if not named or any(i.dtype not in (torch.int32, torch.int64) for i in named.values()):
        return None
    dims, spread = list(named), torch.broadcast_tensors(*(i.long() for i in named.values()))
    in_rows = len(indices) > rank and indices[rank] is not None
    if in_rows and spread[0].numel() > math.prod(w.shape[dim] for dim in dims):
        return None
    if not is_put and schema.name != "index_fill_":
        # These refuse a negative index, which indexing would count from the end.
        spread = (torch.where(spread[0] < 0, spread[0] - w.shape[dims[0]], spread[0]),)

    keys = spread[0] % w.shape[dims[0]]
    for dim, index in zip(dims[1:], spread[1:], strict=True):
        keys = keys * w.shape[dim] + index % w.shape[dim]
    ordered, order = keys.flatten().sort()
    slots = torch.searchsorted(ordered, keys.flatten()).view(keys.shape)
    local = list(indices)
    for dim in dims:
        local[dim] = slots if dim == dims[0] else torch.zeros_like(slots)

    if is_put:
        rest = [local, *args[2:]]
        source = None if in_rows or schema.get("accumulate", args, kwargs) else 1
    else:
        rest = [dims[0], slots, *args[3:]]
        source = 2 if schema.name == "index_copy_" else None
    coordinates = [index.flatten()[order] for index in spread]
    return IndexedRows(dims, coordinates, torch.searchsorted(ordered, ordered), rest, source)


def _without_masks(indices: list[Tensor | None], w: Tensor) -> list[Tensor | None] | None:
    """One index for each dimension. A mask over elements, or a tracer's, cannot name its rows."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            found.append(index)
            continue
        covered = w.shape[:-1][len(found) : len(found) + index.dim()]
        if not index.dim() or index.shape != covered or not _compat.has_values(index):
            return None
        found += index.nonzero().unbind(1)
    return found
