"""The dense value of an encoded wrapper, and of a lazy view of one.

A lazy view is its base's fields plus its own sizes, strides and offset into the base's value.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import map_tensors
from ...errors import DispatchError
from ..companions import require_no_companions
from ..spec import ANCHOR, WrapperSpec
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    field_values,
    inner_of,
    is_empty,
    is_encoded,
    is_traced,
    make_view,
    meta_of,
    view_base,
)
from .declared_meta import declared_meta, require_as_declared, traced_value
from .locking import Claim
from .meta_inference import decode, meta_tensor, shapeless
from .rowwise_views import narrowed

Tensor = torch.Tensor
aten = torch.ops.aten
# The views whose metadata needs no meta tensor to find.
ALIASES = _T, _DETACH, _ALIAS = aten.t.default, aten.detach.default, aten.alias.default


def value_of(w: WrapperBase) -> Tensor:
    """The value of one encoded wrapper or lazy view. It may share memory with a field.

    It has the strides, dtype and device that `w` shows, by which torch has chosen a kernel.
    """
    return Claim((w,)).run(_value_of, w)


def _value_of(w: WrapperBase) -> Tensor:
    if is_empty(w):
        return torch.empty_strided(w.shape, w.stride(), dtype=w.dtype, device=w.device)
    if w._sk_spec.rowwise:
        w = narrowed(w)
    base = view_base(w)
    dense = _decode_as_declared(base) if w._sk_spec.has_tensor_meta else decode(base)
    if dense.shape != base.shape:
        raise DispatchError(
            f"{w._sk_spec.name} has shape {tuple(base.shape)}, but its materialize now returns "
            f"{tuple(dense.shape)}.\nBuild a new wrapper instead of replacing a field."
        )
    if dense.dtype != base.dtype or dense.device != base.device:
        dense = dense.to(base.device, base.dtype)
    if dense.stride() != base.stride() or dense.is_conj() or dense.is_neg():
        dense = _laid_out(dense, meta_of(base))
    if base is w:
        return dense
    if is_transposed(w):
        return dense.t()
    if is_encoded(dense):
        dense = strided_copy(dense, meta_of(base))
    return strided_view(dense, meta_of(w))


def _decode_as_declared(w: WrapperBase) -> Tensor:
    if w.__dict__[ANCHOR] is not None:
        if w.is_meta:
            return meta_tensor(meta_of(w))
        if is_traced(w):
            with _compat.traced_decoding():
                return traced_value(w, value_of)
    dense = decode(w)
    if (declared := declared_meta(shapeless(w._sk_spec, field_values(w)))) is not None:
        require_as_declared(w, declared, dense)
    return dense


def _laid_out(dense: Tensor, meta: TensorMeta) -> Tensor:
    # The stride of a dimension of size one moves no element, so changing it needs no copy.
    if type(dense) is Tensor and _is_all_of(meta_of(dense)._replace(offset=meta.offset), meta):
        return dense.as_strided(meta.shape, meta.stride)
    return strided_copy(dense, meta)


def fully_dense(t: Tensor) -> Tensor:
    """The value of `t` through all of our layers, outside autograd. It refuses companions."""
    require_no_companions(t, "A step that takes only dense tensors")
    return value_alone(t)


def dense_with_companions(t: Tensor) -> Tensor:
    """Like `fully_dense`, but it stops at a propagating wrapper."""
    while isinstance(t, WrapperBase) and not t._sk_spec.companions:
        t = value_of(t) if t._sk_spec.encoded else inner_of(t)
    return t


def value_alone(t: Tensor) -> Tensor:
    """Like `fully_dense`, for a caller that has been asked for the value without companions."""
    while isinstance(t, WrapperBase):
        t = value_of(t) if t._sk_spec.encoded else inner_of(t)
    return t


def strided_copy(dense: Tensor, meta: TensorMeta) -> Tensor:
    """A copy of `dense` in memory of its own, with the strides of `meta`."""
    while is_encoded(dense):
        dense = value_of(dense)
    return dense.new_empty_strided(meta.shape, meta.stride).copy_(dense)


def strided_view(dense: Tensor, meta: TensorMeta) -> Tensor:
    """The view, with this metadata, of a tensor that has no gaps or overlaps."""
    if dense.dtype != meta.dtype:
        count = dense.numel() * dense.dtype.itemsize // meta.dtype.itemsize
        usable = count * meta.dtype.itemsize // dense.dtype.itemsize
        dense = dense.as_strided((usable,), (1,)).view(meta.dtype)
    view = dense.as_strided(meta.shape, meta.stride, dense.storage_offset() + meta.offset)
    if meta.conj:
        view = view.conj()
    return _compat.neg_view(view) if meta.neg else view


def transposed(meta: TensorMeta) -> TensorMeta:
    return tuple.__new__(TensorMeta, (meta[0][::-1], meta[1][::-1], *meta[2:]))


def is_transposed(w: WrapperBase) -> bool:
    """Whether `w` is a lazy view that is exactly the transpose of a matrix."""
    base = w._sk_base
    return base is not None and len(base.shape) == 2 and meta_of(w) == transposed(base)


def meta_view(w: WrapperBase) -> Tensor:
    """A meta tensor that sits in its storage as `w` sits in its base's value."""
    base = w._sk_base
    return meta_tensor(meta_of(w)) if base is None else strided_view(meta_tensor(base), meta_of(w))


def _view_with(w: WrapperBase, meta: TensorMeta, base: TensorMeta) -> WrapperBase:
    """The view of `w`'s base with this metadata. It is lazy unless it is all of the base."""
    return make_view(w, meta, None if _is_all_of(meta, base) else base)


def _is_all_of(meta: TensorMeta, base: TensorMeta) -> bool:
    if len(meta.shape) != len(base.shape) or meta[2:] != base[2:] or meta.shape != base.shape:
        return False
    for n, a, b in zip(base.shape, meta.stride, base.stride, strict=True):
        if not (a == b or n == 1):
            return False
    return True


def view_from_meta(w: WrapperBase, on_meta: Tensor) -> WrapperBase:
    """The view of `w`'s base that a view of `meta_view(w)` describes."""
    meta, base = meta_of(on_meta)._replace(device=w.device), w._sk_base or meta_of(w)
    if on_meta.numel():
        last = meta.offset + sum((n - 1) * s for n, s in zip(meta.shape, meta.stride, strict=True))
        if (last + 1) * meta.dtype.itemsize > math.prod(base.shape) * base.dtype.itemsize:
            raise DispatchError(
                f"A view of shape {tuple(meta.shape)} reaches past the end of a "
                f"{w._sk_spec.name} of shape {tuple(base.shape)}, whose memory cannot grow.\n"
                "Call sk.materialize on it first."
            )
    return _view_with(w, meta, base)


def lazy_view(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Runs a view operator without decoding anything."""
    w, op = args[0], schema.op
    if op is _DETACH or op is _ALIAS:
        return make_view(w, None, w._sk_base)
    if op is _T and len((meta := meta_of(w)).shape) == 2:
        return _view_with(w, transposed(meta), w._sk_base or meta)
    views = schema.call(meta_view(w), *args[1:], **kwargs)
    return map_tensors(lambda on_meta: view_from_meta(w, on_meta), views)
