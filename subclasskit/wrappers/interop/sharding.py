"""Cutting an encoded wrapper into one wrapper for each rank, or saying why that cannot be."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._core.protocols import BlockTensor
from ..encoded import mutation
from ..encoded.meta_inference import map_leaves
from ..encoded.rowwise_check import verify
from ..encoded.rowwise_fields import dense_strides, is_rowwise, map_rows, row_fields
from ..wrapper_base import WrapperBase, is_encoded, is_lazy_view, unwrap_transparent, with_meta
from .resharding import leaves, with_leaves
from .shard_search import CannotSplit, Request, Span, Split, search, sizes_that_split

Tensor = torch.Tensor
# How the columns of a row-wise class split is tried on this many rows.
_SAMPLED_ROWS = 8


def split(w: WrapperBase, request: Request) -> Split:
    """This rank's shard, which is contiguous and has memory of its own. Raises `CannotSplit`."""
    # The trials may call an `encode` that rounds at random.
    with _compat.UndoingDraws(request.device):
        shard, shapes = _split(w, request)
    return Split(with_meta(shard, stride=dense_strides(shard.shape)), shapes)


def _split(w: WrapperBase, request: Request) -> Split:
    name = w._sk_spec.name
    if is_lazy_view(w):
        raise CannotSplit(f"it is a view of a {name}. Encode its values as a wrapper of their own")
    if not w.numel():
        raise CannotSplit("it has no elements")
    if isinstance(w, BlockTensor):
        return _by_blocks(w, request)
    if w._sk_spec.defines("encode_grad") and not request.exposed:
        raise CannotSplit(f"{name} keeps its gradient encoded, and that of a shard is dense")
    if request.trainable and not mutation.is_writable(w):
        raise CannotSplit(
            f"it requires grad, and {name} has no encode for an optimizer to write through"
        )
    if not _rows_stay_encoded(w):
        return search(w, request)
    verify(w)
    if request.dim < w.dim() - 1:
        return _from_views(w, request, _rows)
    return _by_columns(w, request)


def _rows_stay_encoded(w: Tensor) -> bool:
    """Whether `w` is row-wise, and so is each field of it that is encoded."""
    if not is_rowwise(w):
        return False
    inner = map(unwrap_transparent, row_fields(w).values())
    return all(_rows_stay_encoded(t) and t.dim() >= w.dim() for t in inner if is_encoded(t))


def _from_views(w: WrapperBase, request: Request, cut: Callable[[Any, Span], Any]) -> Split:
    spans = request.spans(w)
    shapes = [[leaf.shape for leaf in leaves(cut(w, span))] for span in spans]
    return Split(map_leaves(_compact, cut(w, spans[request.rank])), shapes)


_compact = functools.partial(torch.clone, memory_format=torch.contiguous_format)


def _rows(w: WrapperBase, span: Span) -> WrapperBase:
    def narrow(field: Tensor) -> Tensor:
        view = field.narrow(*span)
        # The leaves of a lazy view are those of its base.
        return view.clone() if is_lazy_view(unwrap_transparent(view)) else view

    return map_rows(w, narrow)


def _by_blocks(w: Any, request: Request) -> Split:
    step, spans = w._sk_block_shape()[request.dim], request.spans(w)
    if spans[0].length % step:
        sizes = sizes_that_split(step, w.shape[request.dim])
        raise CannotSplit(f"a shard of size {spans[0].length} would cut a block. {sizes}")
    if request.exposed:
        raise CannotSplit("its shards are of another class. Parallelize it without sk.expose")
    return _from_views(w, request, lambda w, span: w._sk_narrow(*span))


def _by_columns(w: WrapperBase, request: Request) -> Split:
    """The declaration says nothing of columns, but what holds for a few rows holds for all."""
    sample = w
    for dim in range(w.dim() - 1):
        sample = _rows(sample, Span(dim, 0, min(w.shape[dim], _SAMPLED_ROWS)))
    piece, shapes = search(sample, request)
    if shapes is None or w.shape[:-1] == sample.shape[:-1] or not piece.numel():
        return search(w, request)
    rank, parts, whole = w.dim() - 1, [], []
    for index, (leaf, sampled) in enumerate(zip(leaves(w), leaves(sample), strict=True)):
        # A shared field has no rows, so the sample has all of it.
        lead = rank if leaf.shape != sampled.shape else 0
        sizes = [torch.Size((*leaf.shape[:lead], *of_rank[index][lead:])) for of_rank in shapes]
        own = sizes[request.rank]
        for axis in (a for a in range(leaf.dim()) if own[a] != leaf.shape[a]):
            leaf = leaf.narrow(axis, sum(size[axis] for size in sizes[: request.rank]), own[axis])
        parts.append(_compact(leaf))
        whole.append(sizes)
    return Split(with_leaves(piece, parts, resized=True), [*map(list, zip(*whole, strict=True))])
