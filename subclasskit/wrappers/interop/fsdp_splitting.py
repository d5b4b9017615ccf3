"""Cutting an encoded wrapper into one wrapper for each rank, or saying why that cannot be.

Every rank checks every shard, so that all of them refuse the same parameters.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..._compat.callers import ShardRequest
from ...errors import DispatchError
from ..encoded import mutation
from ..encoded.field_options import widened, with_options_of
from ..encoded.meta_inference import map_leaves
from ..encoded.views import fully_dense
from ..wrapper_base import (
    WrapperBase,
    field_values,
    make_wrapper,
    meta_of,
    tensor_fields,
    with_meta,
)
from .collectives import deep_statics, ranks_agree
from .resharding import Span, leaves, slicings, transplanted, with_leaves

Tensor = torch.Tensor

# Relative errors. The first allows for a `materialize` that sums in an order which depends on the
# shape. Rounding again stays below the second, even at 4 bits; an encoding that depends on where
# a row is, such as a triangular one, does not.
_NOISE = 1e-6
_ROUNDING = 0.25


class GatherPlan(NamedTuple):
    """How the leaves of all the shards, laid end to end, make the unsharded wrapper."""

    # The unsharded wrapper, on the meta device.
    unsharded: WrapperBase
    # For each leaf, its elements in a shard of full size, and in this rank's.
    padded: list[int]
    own: list[int]
    # What `unsharded` takes for granted about this rank's shard.
    statics: list[Any]


Shard = tuple[WrapperBase, GatherPlan | None]


class _CannotSplit(Exception):
    """Carries the reason up to `split`, which names the parameter and the way out."""


def split(w: WrapperBase, size: int, request: ShardRequest) -> Shard:
    """This rank's shard of `w`, which is cut every `size` rows."""
    try:
        shard, plan = _split(w, size, request)
    except _CannotSplit as reason:
        raise DispatchError(
            f"fully_shard cannot split {request.name}, a {w._sk_spec.name} of shape "
            f"{tuple(w.shape)}, over {request.world} ranks: {reason}.\n"
            "Shard its fields by calling sk.expose first, make it dense with "
            "sk.wrap(model, sk.materialize), or list it in `ignored_params`."
        ) from reason.__cause__
    return with_meta(shard, stride=torch.empty(shard.shape, device="meta").stride()), plan


def _split(w: WrapperBase, size: int, request: ShardRequest) -> Shard:
    name, dim = w._sk_spec.name, request.dim
    if w._sk_spec.defines("encode_grad"):
        raise _CannotSplit(f"{name} keeps its gradient encoded, and FSDP reduces dense rows")
    if request.trainable and not mutation.is_writable(w):
        raise _CannotSplit(
            f"it requires grad, and {name} has no encode for an optimizer to write through"
        )
    rows = w.shape[dim]
    spans = [Span(dim, start, min(size, rows - start)) for start in range(0, rows, size)]
    joins = len(spans) == 1 or _try_on_random_values(w, size, request)

    dense = None if w.is_meta else fully_dense(w)
    first, shard, shapes = None, None, []
    for rank, span in enumerate(spans):
        piece, sliced = _shard_at(w, span, dense, request.trainable)
        joins = joins and sliced
        shapes.append([leaf.shape for leaf in leaves(piece)])
        first = piece if first is None else first
        shard = piece if rank == request.rank else shard
    if len(spans) < request.world:
        empty = _empty(first, dim)
        shard = empty if shard is None else shard
    if shard is None:
        raise _CannotSplit("it has no elements")

    joins = joins and dim == 0 and _lie_end_to_end(w, shapes)
    # Ranks that were built from different values may differ in a static field, or in `joins`.
    # With one rank, FSDP2 passes on only the first of the tensors that it is given.
    layout = (deep_statics(w), shapes) if joins else None
    if request.world == 1 or not ranks_agree(layout, request.group, request.device) or not joins:
        return shard, None
    unsharded = map_leaves(lambda leaf: leaf.to("meta"), w)
    padded, own = [shape.numel() for shape in shapes[0]], [t.numel() for t in leaves(shard)]
    return shard, GatherPlan(unsharded, padded, own, deep_statics(shard))


def _shape_with(w: WrapperBase, dim: int, rows: int) -> torch.Size:
    return torch.Size((*w.shape[:dim], rows, *w.shape[dim + 1 :]))


def _encoded(w: WrapperBase, dense: Tensor) -> WrapperBase:
    """`dense` in the class of `w`. A class's own `reencode` may count on the shape of `w`."""
    new = mutation.default_reencode(w, widened(w, dense))
    if not isinstance(new, w._sk_spec.cls) or new.shape != dense.shape:
        raise DispatchError(f"it did not return a {w._sk_spec.name} of that shape")
    values = field_values(with_options_of(w, new, dense.dtype))
    # As after a write, a field that was a wrapper still is one.
    for name, old in tensor_fields(w).items():
        if isinstance(old, WrapperBase) and values.get(name) is not None:
            values[name] = mutation.converted(old, values[name])
    return make_wrapper(w._sk_spec, meta_of(new)._replace(dtype=dense.dtype), values)


def _error(w: WrapperBase, wanted: Tensor) -> float:
    """How far the value of `w` is from `wanted`, relative to the size of that."""
    got = fully_dense(w)
    if torch.equal(got, wanted):
        return 0.0
    wide = torch.promote_types(wanted.dtype, torch.float32)
    got, wanted = (t.to(wide).nan_to_num(0.0, 1.0, -1.0) for t in (got, wanted))
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))


def _sliced(w: WrapperBase, span: Span, wanted: Tensor | None) -> WrapperBase | None:
    """That span of `w` made from slices of its fields, if some slices have the wanted value."""
    shape = _shape_with(w, span.dim, span.length)

    def like_a_new_encoding() -> WrapperBase | None:
        # This has the right static fields too, where one of them is the shape.
        template = _encoded(w, torch.zeros(shape, dtype=w.dtype, device=w.device))
        return transplanted(template, 0, w, span)

    def guesses() -> Iterator[Callable[[], WrapperBase | None]]:
        if w._sk_spec.defines("encode"):
            yield like_a_new_encoding
        for cut in slicings(w, span):
            yield functools.partial(with_leaves, w, cut, resized=True)

    for guess in guesses():
        # The user's code may fail in any way on fields that were cut wrongly.
        with contextlib.suppress(Exception):
            piece = guess()
            fits = piece is not None and piece.shape == shape
            if piece is not None and fits and (wanted is None or _error(piece, wanted) <= _NOISE):
                return piece
    return None


def _encoded_again(w: WrapperBase, wanted: Tensor) -> tuple[WrapperBase, float]:
    name, shape = w._sk_spec.name, tuple(wanted.shape)
    if not w._sk_spec.defines("encode"):
        raise _CannotSplit(
            f"no slices of its fields give a part of its value, and {name} has no encode"
        )
    try:
        piece = _encoded(w, wanted.clone())
        error = 0.0 if wanted.is_meta else _error(piece, wanted)
    except Exception as failure:
        raise _CannotSplit(
            f"{name}.encode failed on a shard of shape {shape} ({failure})"
        ) from failure
    if error > _ROUNDING:
        raise _CannotSplit(
            f"{name}.encode changes a shard of shape {shape} by {error:.0%} of its norm"
        )
    return piece, error


def _shard_at(
    w: WrapperBase, span: Span, dense: Tensor | None, trainable: bool
) -> tuple[WrapperBase, bool]:
    """One shard, and whether it is made of slices of the fields."""
    if span.length == w.shape[span.dim]:
        return map_leaves(torch.clone, w), True
    wanted = None if dense is None else dense.narrow(*span)
    piece = _sliced(w, span, wanted)
    if piece is not None:
        return piece, True
    if wanted is None:
        # `encode` may need values, which a meta tensor does not have.
        shape = _shape_with(w, span.dim, span.length)
        piece, _ = _encoded_again(w, torch.zeros(shape, dtype=w.dtype, device="cpu"))
        return map_leaves(lambda leaf: leaf.to("meta"), piece), False
    piece, error = _encoded_again(w, wanted)
    if error and not trainable:
        raise _CannotSplit(
            "it is frozen, its fields do not split, and encoding a shard would round it again"
        )
    return piece, False


def _try_on_random_values(w: WrapperBase, size: int, request: ShardRequest) -> bool:
    """Refuses a class that cannot write to a shard. Says whether its fields split for any value.

    The parameter's own value may be missing, or zeros, which hide both.
    """
    dim, random = request.dim, torch.Generator().manual_seed(0)
    try:
        if w._sk_spec.defines("encode"):
            values = torch.randn(_shape_with(w, dim, 2 * size), generator=random, device="cpu")
            probe = _encoded(w, (8 * values).to(request.device, w.dtype))
        else:
            probe = map_leaves(lambda leaf: _varied(leaf, random).to(request.device), w)
        dense = fully_dense(probe)
    except Exception:
        # The class takes only certain values. Gathering dense shards is right whatever it does.
        return False
    spans = [Span(dim, 0, size), Span(dim, size, min(size, probe.shape[dim] - size))]
    first, second = (_sliced(probe, span, dense.narrow(*span)) for span in spans)
    if w._sk_spec.defines("encode") and (request.trainable or w.is_meta):
        _encoded_again(probe, dense.narrow(*spans[1]))
    if second is not None and request.trainable and mutation.has_own_reencode(w):
        _try_own_reencode(probe, second, spans[1])
    return first is not None and second is not None


def _varied(leaf: Tensor, random: torch.Generator) -> Tensor:
    """Random values for a field. Integers may be indices, so real ones are kept."""
    if leaf.is_floating_point() or leaf.is_complex():
        return (1 + torch.rand(leaf.shape, generator=random, device="cpu")).to(leaf.dtype)
    if leaf.is_meta or bool((leaf == leaf.flatten()[:1]).all()):
        return torch.randint(2, leaf.shape, generator=random, device="cpu").to(leaf.dtype)
    return leaf


def _try_own_reencode(w: WrapperBase, shard: WrapperBase, span: Span) -> None:
    """Refuses unless a write does to a shard what it does to those rows of `w`."""
    name, dense = w._sk_spec.name, fully_dense(w)
    try:
        wanted = fully_dense(mutation.encoded_like(w, dense)).narrow(*span)
        error = _error(mutation.encoded_like(shard, dense.narrow(*span).clone()), wanted)
    except Exception as failure:
        raise _CannotSplit(f"{name}.reencode failed on a shard ({failure})") from failure
    if error > _ROUNDING:
        raise _CannotSplit(f"{name}.reencode changes a shard by {error:.0%} of its norm")


def _empty(like: WrapperBase | None, dim: int) -> WrapperBase | None:
    """The shard of a rank that is left with no rows."""
    if like is None:
        return None
    rows, shape = like.shape[dim], _shape_with(like, dim, 0)
    none = [(t[:0] if t.dim() and len(t) == rows else t).clone() for t in leaves(like)]
    empty = with_meta(with_leaves(like, none), shape=shape)
    try:
        dense = fully_dense(empty)
        if mutation.is_writable(empty):
            mutation.encoded_like(empty, dense)
    except Exception as failure:
        raise _CannotSplit(
            f"some ranks get no rows, and the class fails on such a shard ({failure})"
        ) from failure
    return empty


def _lie_end_to_end(w: WrapperBase, shapes: list[list[torch.Size]]) -> bool:
    """Whether each leaf of `w` is those of its shards, joined along their first dimension."""
    own = leaves(w)
    if any(type(t) is not Tensor or t.layout is not torch.strided for t in own):
        return False
    if len(shapes) == 1 or any(len(of_shard) != len(own) for of_shard in shapes):
        return False
    for leaf, parts in zip(own, zip(*shapes, strict=True), strict=True):
        if not leaf.dim() or any(part[1:] != leaf.shape[1:] for part in parts):
            return False
        *full, last = [part[0] for part in parts]
        if len(set(full)) != 1 or last > full[0] or sum(full) + last != len(leaf):
            return False
    return True
