"""Handing a slice of a row-wise wrapper to a rule, as a wrapper over the sliced fields."""

from __future__ import annotations

from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import map_tensors
from .. import autograd
from ..aliases import mark_alias
from ..encoded.rowwise_fields import row_fields, shared_fields
from ..encoded.rowwise_views import repeats, row_slice
from ..wrapper_base import (
    WrapperBase,
    field_values,
    is_lazy_view,
    is_wrapper,
    meta_of,
    with_fields,
)

Tensor = torch.Tensor


def with_row_slices(key: Any, schema: OpSchema | None, args: Args, kwargs: Kwargs) -> Any:
    """The call with each slice replaced whose class has a rule for `key`."""
    # These address the memory of the base, or change the operand itself.
    if schema is not None and (schema.changes_metadata or schema.name.startswith("as_strided")):
        return args, kwargs
    targets = schema.targets(args, kwargs) if schema else []

    def sliced(t: Tensor) -> Tensor:
        if not is_lazy_view(t) or not t._sk_spec.rowwise or not t._sk_spec.has_rule(key):
            return t
        # A rule that writes could change a shared field under the other rows.
        written = any(t is target for target in targets)
        rows = None if written and (shared_fields(t) or repeats(meta_of(t))) else row_slice(t)
        if rows is None:
            return t
        return mark_alias(_recorded(t, rows) if autograd.is_recorded([t]) else rows, t)

    return map_tensors(sliced, (args, kwargs))


def _recorded(w: WrapperBase, rows: WrapperBase) -> WrapperBase:
    """`rows`, from which a gradient reaches the slice `w`, or the fields of its exposed base."""
    base = _compat.view_base(w)
    if w.grad_fn is not None and is_wrapper(base) and autograd.is_as_built(base):
        held = row_fields(base)
        if all(held.get(name) is field for name, field in row_fields(w).items()):
            tracked = row_slice(with_fields(w, base.__dict__["_sk_fields_with_history"]))
            if tracked is not None:
                return autograd.build(w._sk_spec, field_values(tracked))
    return _RowSlice.apply(w, [rows])


class _RowSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w: WrapperBase, rows: list[WrapperBase]) -> Tensor:
        return rows[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0], None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0]
