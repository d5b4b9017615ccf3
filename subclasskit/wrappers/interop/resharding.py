"""Moving a range of rows between encoded wrappers by slicing their fields, with no rounding.

A class does not say how its fields line up with its value. So the slices are guessed from the
shapes, and whoever uses a guess first decodes it and compares.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ... import _compat
from ..._core.pytree import leaf_tensors
from ..encoded.meta_inference import map_leaves
from ..encoded.rowwise_fields import same_encoding
from ..encoded.rowwise_views import row_slice
from ..encoded.views import fully_dense
from ..wrapper_base import WrapperBase, meta_of, view_base

Tensor = torch.Tensor
# Another library's tensor in a field is sent and sliced as one tensor.
leaves = functools.partial(leaf_tensors, through=WrapperBase)


class Span(NamedTuple):
    dim: int
    start: int
    length: int


def with_leaves(w: WrapperBase, new: list[Tensor], *, resized: bool = False) -> WrapperBase:
    """A wrapper like `w` over other leaves. Unless `resized`, it says that it has `w`'s shape."""
    left = iter(new)
    return map_leaves(lambda _: next(left), w, resized=resized)


def transplanted(
    target: WrapperBase, at: int, source: WrapperBase, span: Span
) -> WrapperBase | None:
    """A copy of `target` that may hold that span of `source` from `at` on; None if it cannot.

    A leaf whose size differs between the two is taken to be in proportion to the rows. Any other,
    such as one scale for the whole tensor, is the source's.
    """
    ours, theirs = leaves(target), leaves(source)
    if [t.dim() for t in ours] != [t.dim() for t in theirs]:
        return None
    rows, source_rows = target.shape[span.dim], source.shape[span.dim]
    new = []
    for old, given in zip(ours, theirs, strict=True):
        axes = [d for d in range(old.dim()) if old.shape[d] != given.shape[d]]
        if len(axes) > 1:
            return None
        leaf = region = old.clone()
        for axis in axes:
            first = at * old.shape[axis] // rows
            count = (at + span.length) * old.shape[axis] // rows - first
            origin = span.start * given.shape[axis] // source_rows
            if origin + count > given.shape[axis]:
                return None
            region, given = leaf.narrow(axis, first, count), given.narrow(axis, origin, count)
        region.copy_(given)
        new.append(leaf)
    return with_leaves(target, new)


def slicings(w: WrapperBase, span: Span) -> Iterator[list[Tensor]]:
    """Each way to cut those leaves of `w` that are as long as it is, the most thorough first."""
    old, rows = leaves(w), w.shape[span.dim]
    options = [
        (True, False) if t.dim() > span.dim and t.shape[span.dim] == rows else (False,) for t in old
    ]
    for chosen in filter(any, itertools.product(*options)):
        yield [(t.narrow(*span) if cut else t).clone() for t, cut in zip(old, chosen, strict=True)]


def _span_of(w: WrapperBase, dim: int) -> Span | None:
    """The range along `dim` that `w` shows of its base, if it is such a slice and no more."""
    meta, base = meta_of(w), w._sk_base or meta_of(w)
    if meta.stride != base.stride or (meta.dtype, meta.conj, meta.neg) != (base.dtype, *base[5:]):
        return None
    start, rest = divmod(meta.offset, base.stride[dim])
    others = all(meta.shape[d] == base.shape[d] for d in range(w.dim()) if d != dim)
    return Span(dim, start, meta.shape[dim]) if others and not rest else None


def copy_exactly(target: WrapperBase, source: WrapperBase) -> bool:
    """Does `target.copy_(source)` between slices of one class, if their fields allow it.

    A distributed checkpoint is loaded by such copies when the number of ranks has changed.
    """
    rows, given = row_slice(target), row_slice(source)
    if rows is not None and given is not None and same_encoding(rows, given):
        # The write to a row-wise wrapper is exact already, and needs no search.
        return False
    into, origin = view_base(target), view_base(source)
    if (target.shape, target.dtype) != (source.shape, source.dtype) or not target.numel():
        return False
    if into.dim() != origin.dim() or into.dim() != target.dim():
        return False
    if any(t.is_meta or _compat.is_fake(t) for t in (target, source)):
        return False
    dims = [d for d in range(into.dim()) if into.shape[d] != origin.shape[d]]
    if len(dims) != 1:
        return False
    ours, theirs = _span_of(target, dims[0]), _span_of(source, dims[0])
    new = ours and theirs and transplanted(into, ours.start, origin, theirs)
    if ours is None or new is None:
        return False
    wanted = fully_dense(into).clone()
    wanted.narrow(*ours).copy_(fully_dense(source))
    # A wrong guess may be fields that `materialize` cannot read.
    matches = False
    with contextlib.suppress(Exception):
        matches = torch.equal(fully_dense(new), wanted)
    if matches:
        for old, leaf in zip(leaves(into), leaves(new), strict=True):
            old.copy_(leaf)
    return matches
