"""The operators that compute nothing: they move elements, or put constants in their place.

These mean the same for any companion, so they need no rule. A constant counts as a plain operand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._core.op_schema import Args, Kwargs, OpSchema
from ..companions import lifted, wrap_propagating
from ..spec import WrapperSpec
from ..wrapper_base import field_values, inner_of, static_fields
from .per_field import is_of, is_random_fill, run_per_field, selectors

aten = torch.ops.aten
Handler = Callable[[WrapperSpec, OpSchema, Args, Kwargs], Any]

# Beside the views. Each name also stands for the form that works in place.
_MOVES = frozenset(
    """
    clone _lazy_clone _to_copy copy cat stack repeat flip roll rot90 where
    index _unsafe_index index_select gather take embedding masked_select
    index_put _index_put_impl _unsafe_index_put put index_copy scatter masked_scatter
    slice_scatter select_scatter diagonal_scatter as_strided_scatter
    pixel_shuffle pixel_unshuffle channel_shuffle
    _unsafe_view unsafe_split unsafe_split_with_sizes _reshape_copy
    empty_like new_empty new_empty_strided _pin_memory is_pinned record_stream is_set_to
    """.split()  # noqa: SIM905
)
_CONSTANTS = frozenset(
    ["zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero_"]
)
# Views that show other numbers than their base holds.
_REINTERPRETS = frozenset(["_neg_view", "_neg_view_copy"])


def _move(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    if "accumulate" in schema.names and schema.get("accumulate", args, kwargs):
        return NotImplemented
    # Only a rule can say what the companion of an index or a condition does to the result.
    if any(is_of(t, spec) for t in selectors(schema, args, kwargs)):
        return NotImplemented
    return run_per_field(spec, schema, args, kwargs)


def _factory(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Lifts the new tensor, so that an optimizer's state or a gradient can be written to it."""
    w = args[0]
    plain = schema.call(inner_of(w), *args[1:], **kwargs)
    is_selector = plain.dtype != w.dtype and not (plain.is_floating_point() or plain.is_complex())
    if is_selector or not spec.defines("lift"):
        return plain
    return wrap_propagating(spec, field_values(lifted(spec, plain, schema.op)) | static_fields(w))


def _fill(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w = args[0]
    return w.copy_(schema.call(torch.empty_like(inner_of(w)), *args[1:], **kwargs))


def _scatter_number(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w, dim, index, number = args
    source = torch.full(index.shape, number, dtype=w.dtype, device=w.device)
    op = aten.scatter_.src if schema.written else aten.scatter.src
    return op(w, dim, index, source)


def _pad(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w, widths = args[:2]
    padded = run_per_field(spec, schema, (w, widths), {})
    if all(width <= 0 for width in widths):
        return padded
    inside = schema.call(torch.ones(w.shape, dtype=torch.bool, device=w.device), widths)
    number = torch.full((), schema.get("value", args, kwargs), dtype=w.dtype, device=w.device)
    return torch.where(inside, padded, number)


@functools.cache
def handler_of(schema: OpSchema) -> Handler | None:
    op, name = schema.op, schema.name
    if op.namespace != "aten" or schema.has_out or "reduce" in schema.names:
        return None
    if op in (aten.scatter.value, aten.scatter_.value):
        return _scatter_number
    if op is aten.constant_pad_nd.default:
        return _pad
    if (
        name in _CONSTANTS
        or is_random_fill(schema)
        or op in (aten.fill_.Scalar, aten.zero_.default)
    ):
        return _fill if schema.written else _factory
    if name in _REINTERPRETS or op in (aten.view.dtype, aten.view_copy.dtype):
        return None
    is_view = schema.is_view or schema.changes_metadata or torch.Tag.view_copy in op.tags
    return _move if is_view or name.removesuffix("_") in _MOVES else None


def run(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    handler = handler_of(schema)
    return handler(spec, schema, args, kwargs) if handler else NotImplemented
