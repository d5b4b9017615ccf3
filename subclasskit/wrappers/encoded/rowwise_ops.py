"""The operators that only pick or rearrange rows, and so run on a row-wise wrapper's fields.

Each returns NotImplemented for the calls that it leaves to the later steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import tensors_in
from ..spec import WrapperSpec
from ..wrapper_base import WrapperBase, is_empty, meta_of, with_fields, with_meta
from . import structural_ops
from .locking import Claim
from .meta_inference import meta_tensor
from .rowwise_check import decodes_at, verify
from .rowwise_fields import (
    beside,
    is_rowwise,
    map_rows,
    row_fields,
    same_encoding,
    shared_fields,
    with_rows,
)
from .rowwise_views import row_slice
from .views import value_of

Tensor = torch.Tensor


def leading_dim(dim: int, t: Tensor) -> int | None:
    """`dim` counted from the front, if it is a dimension of `t` and not the last."""
    dim = dim + t.dim() if dim < 0 else dim
    return dim if 0 <= dim < t.dim() - 1 else None


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _result(source: WrapperBase, new: WrapperBase) -> Any:
    """`new` with shared fields of its own, since a write to all of its rows may change those."""
    if not decodes_at(source, new.dim() - 1):
        return NotImplemented
    return with_fields(new, {name: t.clone() for name, t in shared_fields(new).items()})


def _mapped(w: Tensor, fn: Callable[[Tensor], Tensor]) -> Any:
    rows = row_slice(w)
    if rows is None:
        return NotImplemented
    # Fields that lie as the value does can be flattened when it is.
    return _result(rows, map_rows(rows, lambda field: fn(field).contiguous()))


def _index_select(w: Any, dim: int, index: Tensor) -> Any:
    if (at := leading_dim(dim, w)) is None:
        return NotImplemented
    return _mapped(w, lambda field: field.index_select(at, beside(index, field, w)))


def _index(w: Any, indices: Sequence[Tensor | None]) -> Any:
    if sum(i.dim() if i is not None and is_mask(i) else 1 for i in indices) >= w.dim():
        return NotImplemented
    take = torch.ops.aten.index.Tensor
    return _mapped(w, lambda field: take(field, [beside(i, field, w) for i in indices]))


def _gather(w: Any, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    # Only an index that is expanded along the row is known to take whole rows without reading it.
    at = leading_dim(dim, w)
    if at is None or index.dim() != w.dim() or index.shape[-1] != w.shape[-1] or is_empty(index):
        return NotImplemented
    if index.stride(-1) != 0 and index.shape[-1] != 1:
        return NotImplemented
    rows = index.select(-1, 0)

    def gather(field: Tensor) -> Tensor:
        rest = field.shape[rows.dim() :]
        spread = beside(rows, field, w)[(..., *[None] * len(rest))]
        return field.gather(at, spread.expand(*rows.shape, *rest))

    return _mapped(w, gather)


def _leading_dims(dims: Sequence[int], w: Tensor) -> list[int] | None:
    found = [at for dim in dims if (at := leading_dim(dim, w)) is not None]
    return found if dims and len(found) == len(dims) else None


def _flip(w: Any, dims: Sequence[int]) -> Any:
    at = _leading_dims(dims, w)
    rows = row_slice(w) if at else None
    if at is None or rows is None:
        return NotImplemented
    return _result(rows, map_rows(rows, lambda field: field.flip(at), rows.stride()))


def _roll(w: Any, shifts: Sequence[int], dims: Sequence[int]) -> Any:
    at = _leading_dims(dims, w)
    return NotImplemented if at is None else _mapped(w, lambda field: field.roll(shifts, at))


def _repeat(w: Any, repeats: Sequence[int]) -> Any:
    if len(repeats) < max(w.dim(), 1) or repeats[-1] != 1:
        return NotImplemented
    rank = w.dim() - 1
    return _mapped(w, lambda field: field.repeat([*repeats[:-1], *[1] * (field.dim() - rank)]))


def _joined(join: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int, rank: int) -> Any:
    # Encoding a plain operand would change its values, so the result is then dense.
    if not all(is_rowwise(t) and t.dim() == tensors[0].dim() for t in tensors):
        return NotImplemented
    parts = [rows for t in tensors if (rows := row_slice(t)) is not None]
    if len(parts) < len(tensors) or not all(same_encoding(parts[0], p) for p in parts[1:]):
        return NotImplemented
    held = [row_fields(part) for part in parts]
    joined = {name: join([each[name] for each in held], dim).contiguous() for name in held[0]}
    return _result(parts[0], with_rows(parts[0], joined, rank))


def _cat(tensors: Sequence[Tensor], dim: int) -> Any:
    first = next((t for t in tensors if is_rowwise(t) and not is_empty(t)), tensors[-1])
    if (at := leading_dim(dim, first)) is None:
        return NotImplemented

    def adds_nothing(t: Tensor) -> bool:
        """A cache starts as an empty plain tensor, and torch lets that one have a single dim."""
        if t is first or not is_empty(t) or t.device != first.device:
            return False
        fits = t.shape in ((0,), (*first.shape[:at], 0, *first.shape[at + 1 :]))
        return fits and torch.promote_types(t.dtype, first.dtype) == first.dtype

    return _joined(torch.cat, [t for t in tensors if not adds_nothing(t)], at, first.dim() - 1)


def _stack(tensors: Sequence[Tensor], dim: int) -> Any:
    rank = tensors[0].dim()
    at = dim + rank + 1 if dim < 0 else dim
    return _joined(torch.stack, tensors, at, rank) if 0 <= at < rank else NotImplemented


def _embedding(weight: Any, indices: Tensor, *for_backward: Any) -> Any:
    rows = row_slice(weight) if weight.dim() == 2 else None
    if rows is None:
        return NotImplemented
    flat = indices.reshape(-1)
    found = map_rows(rows, lambda field: field.index_select(0, beside(flat, field, rows)))
    return value_of(found).view(*indices.shape, rows.shape[-1])


_BY_OVERLOAD: dict[str, Callable[..., Any]] = {
    "aten.index_select.default": _index_select,
    "aten.index.Tensor": _index,
    "aten.gather.default": _gather,
    "aten.flip.default": _flip,
    "aten.roll.default": _roll,
    "aten.repeat.default": _repeat,
    "aten.cat.default": _cat,
    "aten.stack.default": _stack,
    "aten.embedding.default": _embedding,
}
_COPIES = ("aten::clone", "aten::_to_copy", "aten::empty_like")
_SLICES = ("select", "slice", "split", "split_with_sizes", "unbind")


def applies(spec: WrapperSpec, schema: OpSchema) -> bool:
    known = str(schema.op) in _BY_OVERLOAD or schema.qualified_name in _COPIES
    known = known or (schema.is_view and schema.name in _SLICES)
    return spec.rowwise and known and not (schema.has_out or schema.decompose)


def run(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    if schema.is_view:
        # The view itself is lazy. A false declaration is to raise where the user has relied on it.
        w = args[0]
        if is_rowwise(w) and leading_dim(schema.get("dim", args, kwargs), w) is not None:
            verify(w)
        return NotImplemented
    if schema.qualified_name in _COPIES:
        return _copy_of_slice(spec, schema, args[0], kwargs)
    args, kwargs = schema.filled(args, kwargs)
    handler = _BY_OVERLOAD[str(schema.op)]
    return Claim(tensors_in(args[:1])).run(handler, *args, *kwargs.values())


def _copy_of_slice(spec: WrapperSpec, schema: OpSchema, w: WrapperBase, options: Kwargs) -> Any:
    layout = options.get("memory_format") or torch.preserve_format
    ordinary = w._sk_base is None and layout != torch.contiguous_format
    rows = None if ordinary else row_slice(w)
    if rows is None:
        return NotImplemented
    stride = torch.empty_like(meta_tensor(meta_of(w)), memory_format=layout).stride()
    copy = structural_ops.run(spec, schema, (with_meta(rows, stride=stride),), options)
    if copy is NotImplemented or not copy.is_contiguous():
        return copy
    return with_fields(copy, {name: t.contiguous() for name, t in row_fields(copy).items()})
