"""Finding which rows of its base a lazy view shows, and slicing the fields to match.

A slice of a row-wise wrapper is a lazy view like any other, so it has the strides, the aliasing and
the saved form that those have. Whatever uses it first narrows it to views of the fields.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..containers import ContainerAttribute
from ..spec import BASE_PREFIX, WrapperSpec
from ..wrapper_base import TensorMeta, WrapperBase, field_values, is_empty, make_wrapper, meta_of
from .rowwise_check import decodes_at, verify
from .rowwise_fields import dense_strides, is_rowwise, row_fields, with_rows

Tensor = torch.Tensor


class _Axis(NamedTuple):
    """Dimensions of the base that can be walked as one, and how a view walks them."""

    dims: tuple[int, ...]
    size: int
    stride: int
    start: int = 0
    # For each dimension of the view that moves along the axis, slowest first: it, and its step.
    moves: tuple[tuple[int, int], ...] = ()


class _Rows(NamedTuple):
    """The rows that a view reaches."""

    # The dimensions of the view that lead from row to row.
    dims: list[int]
    # Views of the fields, with those as their leading dimensions.
    fields: dict[str, Tensor]
    # Where in each row the view lies.
    within: _Axis


def row_slice(w: Tensor) -> WrapperBase | None:
    """A wrapper that equals `w` and is no lazy view, if `w` is made of whole rows.

    Its fields are those of `w`, or views of them. Only its strides may differ from those of `w`.
    """
    if not is_rowwise(w):
        return None
    base, meta = w._sk_base, meta_of(w)
    if base is None:
        verify(w)
        return w
    if not meta.shape or (meta.shape[-1], meta.dtype) != (base.shape[-1], base.dtype):
        return None
    if not is_empty(w):
        rows = _locate(w, meta, base)
        return rows and _as_slice(w, meta, base, rows)
    verify(w)
    rank, leading = len(base.shape) - 1, meta.shape[:-1]
    empty = {name: t.new_empty((*leading, *t.shape[rank:])) for name, t in row_fields(w).items()}
    return with_rows(w, empty, len(leading))


def narrowed(w: WrapperBase) -> WrapperBase:
    """An alias of `w` whose fields leave out the rows that `w` does not reach, or most of those."""
    base = w._sk_base
    if base is None or not is_rowwise(w) or len(base.shape) < 2 or is_empty(w):
        return w
    meta = meta_of(w)
    if meta.dtype != base.dtype or (len(base.shape) == 2 and shows_all(meta, base)):
        return w
    rows = _locate(w, meta, base)
    if rows is None:
        return _cropped(w, meta, base)
    whole = None if repeats(meta) else _as_slice(w, meta, base, rows)
    if whole is not None:
        return whole

    rank, own = max(len(rows.dims), 1), len(base.shape) - 1
    if not decodes_at(w, rank):
        if rank > own:
            return _cropped(w, meta, base)
        rank = own
    extra = rank - len(rows.dims)
    like = [math.prod(base.shape)] * extra + [meta.stride[dim] for dim in rows.dims]
    fields = {name: t[(None,) * extra] if extra else t for name, t in rows.fields.items()}
    inner = meta_of(with_rows(w, fields, rank, [*like, base.stride[-1]]))
    strides = [inner.stride[0] if size == 1 else 0 for size in meta.shape]
    for dim, stride in zip(rows.dims, inner.stride[extra:], strict=False):
        strides[dim] = stride
    for dim, step in rows.within.moves:
        strides[dim] = step * inner.stride[-1]
    meta = meta._replace(stride=tuple(strides), offset=rows.within.start * inner.stride[-1])
    return make_wrapper(w._sk_spec, meta, field_values(w) | fields, inner)


def repeats(meta: TensorMeta) -> bool:
    """Whether a dimension is expanded."""
    return any(step == 0 and size > 1 for size, step in zip(meta.shape, meta.stride, strict=True))


def shows_all(meta: TensorMeta, base: TensorMeta) -> bool:
    """Whether a view shows each element of its base once."""
    if meta.dtype != base.dtype or math.prod(meta.shape) != math.prod(base.shape):
        return False
    layouts = zip(meta.shape, meta.stride, dense_strides(meta.shape, meta.stride), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in layouts)


def _as_slice(
    w: WrapperBase, meta: TensorMeta, base: TensorMeta, rows: _Rows
) -> WrapperBase | None:
    if not meta.shape or meta.shape[-1] != base.shape[-1] or meta.conj or meta.neg:
        return None
    leading, rank = meta.shape[:-1], len(meta.shape) - 1
    along = ((rank, 1),) if base.shape[-1] != 1 else ()
    if rows.within.moves != along or not decodes_at(w, rank):
        return None
    fields, count = rows.fields, len(rows.dims)
    if count < rank:
        spread = tuple(slice(None) if dim in rows.dims else None for dim in range(rank))
        fields = {name: t[spread].expand(*leading, *t.shape[count:]) for name, t in fields.items()}
    return with_rows(w, fields, rank, None if repeats(meta) else meta.stride)


def _locate(w: WrapperBase, meta: TensorMeta, base: TensorMeta) -> _Rows | None:
    """None for a view that does not lie alike in each row of a grid, such as a diagonal."""
    held, rank = row_fields(w), len(base.shape) - 1
    verify(w)
    # Dimensions are merged only if they have to be, as after `flatten`.
    for merge in (False, True):
        axes = _walked(meta, _axes(base, list(held.values()) if merge else None))
        if axes is None:
            continue
        leading = [axis for axis in axes if axis.dims != (rank,)]
        within = next((axis for axis in axes if axis.dims == (rank,)), _Axis((rank,), 1, 1))
        found = {name: _sliced(t, rank, leading, meta.shape) for name, t in held.items()}
        fields = {name: t for name, t in found.items() if t is not None}
        if len(fields) == len(held):
            return _Rows(sorted(dim for axis in leading for dim, _ in axis.moves), fields, within)
    return None


def _slowest_first(meta: TensorMeta) -> list[int]:
    moving = [dim for dim, size in enumerate(meta.shape) if size != 1 and meta.stride[dim] != 0]
    return sorted(moving, key=lambda dim: -meta.stride[dim])


def _axes(base: TensorMeta, fields: Sequence[Tensor] | None) -> list[_Axis]:
    """The base's dimensions, slowest first. Those that all of `fields` can flatten are merged."""
    axes: list[_Axis] = []
    for dim in _slowest_first(base):
        axis = _Axis((dim,), base.shape[dim], base.stride[dim])
        outer = axes[-1].dims[-1] if axes else None
        leading = outer is not None and len(base.shape) - 1 not in (outer, dim)
        if fields and leading and all(t.stride(outer) == t.stride(dim) * axis.size for t in fields):
            dims, size, *_ = axes.pop()
            axis = _Axis((*dims, dim), size * axis.size, axis.stride)
        axes.append(axis)
    return axes


def _walked(meta: TensorMeta, axes: list[_Axis]) -> list[_Axis] | None:
    """The axes with the view's moves, if each of its dimensions stays on one axis."""
    left, walked = _slowest_first(meta), []
    for axis in axes:
        start = last = meta.offset // axis.stride % axis.size
        moves = []
        while left and meta.stride[left[0]] >= axis.stride:
            dim = left.pop(0)
            if meta.stride[dim] % axis.stride != 0:
                return None
            moves.append((dim, meta.stride[dim] // axis.stride))
            last = last + (meta.shape[dim] - 1) * moves[-1][1]
        if last >= axis.size:
            return None
        walked.append(axis._replace(start=start, moves=tuple(moves)))
    return walked


def _sliced(field: Tensor, rank: int, axes: list[_Axis], shape: Sequence[int]) -> Tensor | None:
    # `as_strided` would be shorter, but a compiled graph does not keep a tensor's storage offset.
    order = [dim for axis in axes for dim in axis.dims]
    field = _permuted(field, order + [dim for dim in range(rank) if dim not in order])
    if len(axes) != rank:
        field = field.view((*[axis.size for axis in axes], *field.shape[rank:]))
    for index, axis in reversed(list(enumerate(axes))):
        taken = _taken(field, index, axis.start, [(shape[dim], step) for dim, step in axis.moves])
        if taken is None:
            return None
        field = taken
    dims = [dim for axis in axes for dim, _ in axis.moves]
    return _permuted(field, sorted(range(len(dims)), key=dims.__getitem__))


def _permuted(field: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return field
    return field.permute(*order, *range(len(order), field.dim()))


def _taken(field: Tensor, dim: int, start: int, moves: list[tuple[int, int]]) -> Tensor | None:
    """`field` with one dimension for each count and step in place of `dim`."""
    if not moves:
        return field.select(dim, start)
    (count, step), *inner = moves
    if not inner:
        return torch.ops.aten.slice.Tensor(field, dim, start, start + (count - 1) * step + 1, step)
    # The dimension is cut into blocks, and the faster moves have to stay inside one.
    if start + count * step <= field.shape[dim]:
        field, start, block = field.narrow(dim, start, count * step), 0, step
    else:
        block = math.gcd(int(step), int(field.shape[dim]))
    if start % block + sum((n - 1) * by for n, by in inner) >= block:
        return None
    blocks = field.unflatten(dim, (field.shape[dim] // block, block))
    inside = _taken(blocks, dim + 1, start % block, inner)
    return None if inside is None else _taken(inside, dim, start // block, [(count, step // block)])


def _cropped(w: WrapperBase, meta: TensorMeta, base: TensorMeta) -> WrapperBase:
    """`w` over only that range of its base's slowest dimension which it reaches."""
    dim = next(iter(_slowest_first(base)), None)
    if dim is None or dim == len(base.shape) - 1:
        return w
    end = meta.offset + sum((n - 1) * step for n, step in zip(meta.shape, meta.stride, strict=True))
    first = meta.offset // base.stride[dim]
    count = end // base.stride[dim] - first + 1
    fields = {name: t.narrow(dim, first, count) for name, t in row_fields(w).items()}
    inner = base._replace(shape=torch.Size([*base.shape[:dim], count, *base.shape[dim + 1 :]]))
    meta = meta._replace(offset=meta.offset - first * base.stride[dim])
    return make_wrapper(w._sk_spec, meta, field_values(w) | fields, inner)


class _Field:
    """A tensor field as an attribute. On a slice it shows only the rows of the slice, if `sliced`.

    It is no `property`, whose body the compiler would trace.
    """

    def __init__(self, name: str, *, sliced: bool) -> None:
        self.name, self.sliced = name, sliced

    @_compat.never_compiled(callees=True)
    def __get__(self, w: Any, owner: Any = None) -> Any:
        if w is None:
            return self
        state = w.__dict__
        if self.name not in state:
            raise AttributeError(f"{type(w).__name__}.{self.name} has not been set", name=self.name)
        rows = row_slice(w) if self.sliced and state.get("_sk_base") is not None else None
        return (state if rows is None else rows.__dict__)[self.name]

    def __set__(self, w: Any, value: Any) -> None:
        w.__dict__[self.name] = value


class _Container(ContainerAttribute):
    def shown(self, w: Any) -> Mapping[str, Any]:
        sliced = w._sk_base is not None and self.name not in w._sk_spec.shared_names
        rows = row_slice(w) if sliced else None
        return vars(w if rows is None else rows)


def add_field_attributes(spec: WrapperSpec) -> None:
    """Gives a row-wise class its fields, and under a prefix the whole ones that a view holds."""
    for name in spec.tensor_names:
        setattr(spec.cls, name, _Field(name, sliced=name not in spec.shared_names))
        setattr(spec.cls, BASE_PREFIX + name, _Field(name, sliced=False))
    for name in spec.containers:
        setattr(spec.cls, name, _Container(name))
