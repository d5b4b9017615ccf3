"""Moving a block of elements between encoded wrappers by slicing their fields, with no rounding.

A class does not say how its fields line up with its value. So the slices are guessed from the
shapes, and whoever uses a guess first decodes it and compares.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from ... import _compat
from ..._core.pytree import leaf_tensors
from ..encoded.meta_inference import map_leaves
from ..encoded.rowwise_fields import same_encoding
from ..encoded.rowwise_views import row_slice
from ..encoded.views import fully_dense
from ..wrapper_base import WrapperBase, meta_of, view_base

Tensor = torch.Tensor
# A range along each dimension, with both of its ends given.
Box = tuple[slice, ...]
# Another library's tensor in a field is sent and sliced as one tensor.
leaves = functools.partial(leaf_tensors, through=WrapperBase)

# A relative error that allows for a `materialize` which sums in an order that depends on the shape.
NOISE = 1e-6
MOST_GUESSES = 1024


def with_leaves(w: WrapperBase, new: Sequence[Tensor], *, resized: bool = False) -> WrapperBase:
    """A wrapper like `w` over other leaves. Unless `resized`, it says that it has `w`'s shape."""
    left = iter(new)
    return map_leaves(lambda _: next(left), w, resized=resized)


def all_of(t: Tensor) -> Box:
    return tuple(slice(0, size) for size in t.shape)


def box_of(w: WrapperBase) -> Box | None:
    """What `w` shows of its base, if it is a slice with no step and some elements."""
    meta, base = meta_of(w), w._sk_base or meta_of(w)
    if meta.stride != base.stride or (meta.dtype, meta.conj, meta.neg) != (base.dtype, *base[5:]):
        return None
    if not w.numel():
        return None
    starts = [meta.offset // step % size for size, step in zip(*base[:2], strict=True)]
    box = tuple(slice(start, start + n) for start, n in zip(starts, meta.shape, strict=True))
    return box if all(s.stop <= size for s, size in zip(box, base.shape, strict=True)) else None


def relative_error(got: Tensor, wanted: Tensor) -> float:
    if torch.equal(got, wanted):
        return 0.0
    wide = torch.promote_types(wanted.dtype, torch.float32)
    got, wanted = (t.to(wide).nan_to_num(0.0, 1.0, -1.0) for t in (got, wanted))
    # The squares of small values would vanish.
    peak = torch.maximum(got.abs().max(), wanted.abs().max())
    got, wanted = (t / peak.where(peak > 0, 1) for t in (got, wanted))
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))


def _in_proportion(part: slice, size: int, length: int) -> slice | None:
    """The same share of `length` as `part` is of `size`, if it has whole ends."""
    (start, a), (stop, b) = divmod(part.start * length, size), divmod(part.stop * length, size)
    return None if a or b else slice(start, stop)


def cuts(leaf: Tensor, w: Tensor, box: Box, dims: Sequence[int]) -> dict[tuple[int, ...], Box]:
    """The parts of a leaf that may hold that box of `w`, the likeliest first.

    The key names the leaf's axis that runs along each of `dims`, or has -1 where none does.
    """
    found = {}
    options = [[*sorted(range(leaf.dim()), key=lambda a, d=d: abs(a - d)), -1] for d in dims]  # type: ignore[misc]
    for axes in itertools.product(*options):
        along = {axis: dim for axis, dim in zip(axes, dims, strict=True) if axis >= 0}
        index = [
            _in_proportion(box[along[a]], w.shape[along[a]], n) if a in along else slice(0, n)
            for a, n in enumerate(leaf.shape)
        ]
        if len(along) + axes.count(-1) == len(dims) and None not in index:
            found[axes] = tuple(filter(None, index))
    return found


def transplants(
    target: WrapperBase, box: Box, source: WrapperBase, source_box: Box
) -> Iterator[WrapperBase]:
    """Copies of `target`, each of which may hold that box of `source` in its own.

    A leaf that is not cut, such as one scale for the whole tensor, is the source's.
    """
    ours, theirs = leaves(target), leaves(source)
    if len(ours) != len(theirs):
        return
    ranges = zip(box, source_box, all_of(target), all_of(source), strict=True)
    dims = [dim for dim, (first, *rest) in enumerate(ranges) if any(s != first for s in rest)]
    options = []
    for old, given in zip(ours, theirs, strict=True):
        into, out_of = cuts(old, target, box, dims), cuts(given, source, source_box, dims)
        pairs = [(into[axes], given[out_of[axes]]) for axes in into if axes in out_of]
        options.append([(index, part) for index, part in pairs if old[index].shape == part.shape])
    for chosen in itertools.islice(itertools.product(*options), MOST_GUESSES):
        new = [leaf.clone() for leaf in ours]
        for leaf, (index, part) in zip(new, chosen, strict=True):
            leaf[index].copy_(part)
        yield with_leaves(target, new)


def with_part(
    target: WrapperBase, box: Box, source: WrapperBase, kept: Sequence[Box]
) -> WrapperBase | None:
    """`target` with the slice `source` of the same class in `box`, if their fields allow it.

    Outside `box` it has the values of `target` in the boxes `kept`, and any elsewhere.
    """
    source_box = box_of(source)
    if source_box is None:
        return None
    origin = view_base(source).to(target.device, target.dtype)
    if not isinstance(origin, WrapperBase):
        return None
    # A wrong guess may be fields that cannot be sliced, or that `materialize` cannot read.
    with contextlib.suppress(Exception):
        wanted = fully_dense(target).clone()
        wanted[box] = fully_dense(origin)[source_box]
        for new in transplants(target, box, origin, source_box):
            with contextlib.suppress(Exception):
                got = fully_dense(new)
                if all(relative_error(got[b], wanted[b]) <= NOISE for b in (box, *kept)):
                    return new
    return None


def copy_exactly(target: WrapperBase, source: WrapperBase) -> bool:
    """Does `target.copy_(source)` between slices of one class, if their fields allow it."""
    rows, given = row_slice(target), row_slice(source)
    if rows is not None and given is not None and same_encoding(rows, given):
        # The write to a row-wise wrapper is exact already, and needs no search.
        return False
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        return False
    if any(t.is_meta or _compat.is_fake(t) for t in (target, source)):
        return False
    into, box = view_base(target), box_of(target)
    new = None if box is None else with_part(into, box, source, [all_of(into)])
    if new is not None:
        for old, leaf in zip(leaves(into), leaves(new), strict=True):
            old.copy_(leaf)
    return new is not None
