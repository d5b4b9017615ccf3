"""The dense value of an encoded wrapper, and of a lazy view of one.

A lazy view is its base's fields plus its own sizes, strides and offset into the base's value.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from .. import _torch
from ..errors import DispatchError
from ..operators import Args, Kwargs, Plan, map_tensors
from .forms import decode, stand_in
from .shells import (
    Form,
    Shell,
    as_view_of,
    form_of,
    inner_of,
    is_empty,
    is_encoded,
    make,
    values_of,
    whole,
)

Tensor = torch.Tensor
_T, _DETACH, _ALIAS = (
    torch.ops.aten.t.default,
    torch.ops.aten.detach.default,
    torch.ops.aten.alias.default,
)


def value_of(w: Shell) -> Tensor:
    """The value of one encoded wrapper or lazy view. It may share memory with a field."""
    if is_empty(w):
        return torch.empty_strided(w.shape, w.stride(), dtype=w.dtype, device=w.device)
    base = whole(w)
    dense = decode(base)
    if dense.shape != base.shape:
        raise DispatchError(
            f"{w._sk_spec.name} has shape {tuple(base.shape)}, but its materialize now returns "
            f"{tuple(dense.shape)}.\nBuild a new wrapper instead of replacing a field."
        )
    if dense.dtype != base.dtype:
        dense = dense.to(base.dtype)
    if base is w:
        return dense
    if is_transposed(w):
        return dense.t()
    if is_encoded(dense) or dense.is_conj() or dense.is_neg() or dense.stride() != base.stride():
        dense = laid_out(dense, form_of(base))
    return seen_as(dense, form_of(w))


def fully_dense(t: Tensor) -> Tensor:
    """The value of `t` through all of our layers, outside autograd."""
    while isinstance(t, Shell):
        t = inner_of(t) if t._sk_spec.transparent else value_of(t)
    return t


def laid_out(dense: Tensor, form: Form) -> Tensor:
    """A copy of `dense` in memory of its own, with the strides of `form`."""
    while is_encoded(dense):
        dense = value_of(dense)
    return dense.new_empty_strided(form.shape, form.stride).copy_(dense)


def seen_as(dense: Tensor, form: Form) -> Tensor:
    """The view with this form of a tensor that has no gaps or overlaps."""
    if dense.dtype != form.dtype:
        count = dense.numel() * dense.dtype.itemsize // form.dtype.itemsize
        usable = count * form.dtype.itemsize // dense.dtype.itemsize
        dense = dense.as_strided((usable,), (1,)).view(form.dtype)
    view = dense.as_strided(form.shape, form.stride, dense.storage_offset() + form.offset)
    if form.conj:
        view = view.conj()
    return _torch.neg_view(view) if form.neg else view


def transposed(form: Form) -> Form:
    return Form(form.shape[::-1], form.stride[::-1], *form[2:])


def is_transposed(w: Shell) -> bool:
    """Whether `w` is a lazy view that is exactly the transpose of a matrix."""
    base = w._sk_base
    return base is not None and len(base.shape) == 2 and form_of(w) == transposed(base)


def meta_view(w: Shell) -> Tensor:
    """A meta tensor that sits in its storage as `w` sits in its base's value."""
    base = w._sk_base
    return stand_in(form_of(w)) if base is None else seen_as(stand_in(base), form_of(w))


def view_with(w: Shell, form: Form) -> Shell:
    """The view of `w`'s base with this form, which is a whole wrapper if it is all of the base."""
    base = w._sk_base or form_of(w)
    if not _is_all_of(form, base):
        return as_view_of(make(w._sk_spec, form, values_of(w), base), w)
    return as_view_of(make(w._sk_spec, form, values_of(w)), w)


def _is_all_of(form: Form, base: Form) -> bool:
    if len(form.shape) != len(base.shape) or form[2:] != base[2:] or form.shape != base.shape:
        return False
    return all(
        a == b or n == 1 for n, a, b in zip(base.shape, form.stride, base.stride, strict=True)
    )


def view_from_meta(w: Shell, meta: Tensor) -> Shell:
    """The view of `w`'s base that a view of `meta_view(w)` describes."""
    form, base = form_of(meta)._replace(device=w.device), w._sk_base or form_of(w)
    if meta.numel():
        last = form.offset + sum((n - 1) * s for n, s in zip(form.shape, form.stride, strict=True))
        if (last + 1) * form.dtype.itemsize > math.prod(base.shape) * base.dtype.itemsize:
            raise DispatchError(
                f"A view of shape {tuple(form.shape)} reaches past the end of a "
                f"{w._sk_spec.name} of shape {tuple(base.shape)}, whose memory cannot grow.\n"
                "Call sk.materialize on it first."
            )
    return view_with(w, form)


def lazy_view(plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    """Runs a view operator without decoding anything."""
    w, op = args[0], plan.op
    if op is _DETACH or op is _ALIAS:
        return as_view_of(make(w._sk_spec, form_of(w), values_of(w), w._sk_base), w)
    if op is _T and w.dim() == 2:
        return view_with(w, transposed(form_of(w)))
    views = plan.call(meta_view(w), *args[1:], **kwargs)
    return map_tensors(lambda meta: view_from_meta(w, meta), views)
