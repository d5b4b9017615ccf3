"""What `keep_dtype` and `persistent=False` mean for a write, which `encode` knows nothing of."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ... import _compat
from ..._core import fields
from ..containers import field_of
from ..spec import LEFT_OUT
from ..wrapper_base import (
    WrapperBase,
    field_values,
    static_fields,
    tensor_fields,
    view_base,
    with_fields,
)
from .fallback_tracking import untracked
from .meta_inference import infer, raw_materialize, without_fields

Tensor = torch.Tensor
# Whether `materialize` reads a field, by what it may branch on.
_IS_READ: dict[Hashable, bool] = {}
_MOST_KNOWN = 4096


def follows_casts(field: Tensor) -> bool:
    """Whether a cast of the wrapper converts this field. An 8-bit float is a code, like an int."""
    return field.dtype.itemsize > 1 and (field.is_floating_point() or field.is_complex())


def widened(w: WrapperBase, dense: Tensor) -> Tensor:
    """`dense` as `encode` is to get it, so that a kept field is not computed in a cast's dtype."""
    if not (w._sk_spec.keep_dtype and follows_casts(dense)):
        return dense
    return dense.to(torch.promote_types(dense.dtype, infer(w._sk_spec, field_values(w)).dtype))


def with_options_of(w: WrapperBase, new: WrapperBase, dtype: torch.dtype) -> WrapperBase:
    """`new`, which was encoded from a `widened` value of this dtype to take the place of `w`."""
    spec = w._sk_spec
    if spec.keep_dtype:
        held, changes = tensor_fields(w), {}
        for path, field in tensor_fields(new).items():
            old = held.get(path, field)
            if not (follows_casts(field) and follows_casts(old)):
                continue
            if field_of(path) in spec.keep_dtype:
                changes[path] = field.to(old.dtype)
            elif field.dtype == new.dtype != dtype:
                changes[path] = field.to(dtype)
        new = with_fields(new, changes)
    return with_unread_statics(w, new)


def with_unread_statics(w: WrapperBase, new: WrapperBase) -> WrapperBase:
    """`new` with those non-persistent static fields of `w` that have no bearing on the value."""
    own, given = w.__dict__, new.__dict__
    names = [
        field.name
        for field in w._sk_spec.non_persistent
        if not (field.is_tensor or field.container)
        and (field.name in given[LEFT_OUT] or not fields.equal(own[field.name], given[field.name]))
        and not _is_read(w, field.name)
    ]
    if not names:
        return new
    left_out = tuple(
        field.name
        for field in w._sk_spec.non_persistent
        if field.name in (own if field.name in names else given)[LEFT_OUT]
    )
    return with_fields(new, {name: own[name] for name in names} | {LEFT_OUT: left_out})


def _is_read(w: WrapperBase, name: str) -> bool:
    others = [value for key, value in static_fields(w).items() if key != name]
    statics = [v if isinstance(v, int | float | str) else id(v) for v in others]
    key = (w._sk_spec, name, *tensor_fields(w), *statics)
    if key not in _IS_READ:
        if len(_IS_READ) >= _MOST_KNOWN:
            _IS_READ.clear()
        with torch.no_grad(), untracked(), _compat.DisableAutocast():
            _IS_READ[key] = isinstance(without_fields(view_base(w), [name], raw_materialize), str)
    return _IS_READ[key]
