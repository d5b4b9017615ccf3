"""The fields of a row-wise wrapper, where a row is one vector along the last dimension.

Each tensor field either starts with the leading dimensions of the value, or is shared by all rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch

from ... import _compat
from ..._core import fields
from ...errors import DefinitionError
from ..companions import propagating_spec
from ..containers import field_of
from ..spec import ANCHOR
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    can_wrap,
    field_values,
    is_encoded,
    make_wrapper,
    static_fields,
    tensor_fields,
)

Tensor = torch.Tensor
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_declaration(cls: type, declared: Sequence[fields.Field], rowwise: object) -> None:
    """Raises for what can be known to be wrong when the class is defined."""
    name = cls.__name__
    if not isinstance(rowwise, bool):
        raise DefinitionError(f"{name} was given rowwise={rowwise!r}.\nPass True or False.")
    if rowwise and not hasattr(cls, "materialize"):
        raise DefinitionError(
            f"{name} is declared rowwise=True, but has no materialize, so it encodes nothing.\n"
            "Remove rowwise=True, or define materialize(self)."
        )
    for field in declared:
        if field.shared and not (field.is_tensor or field.container):
            raise DefinitionError(
                f"{name}.{field.name} has shared=True, but is a static field, which all rows share "
                "anyway.\nRemove shared=True, or declare it as torch.Tensor."
            )
        if field.shared and not rowwise:
            raise DefinitionError(
                f"{name}.{field.name} has shared=True, but {name} is not row-wise.\n"
                "Remove shared=True, or define the class with @sk.tensor(rowwise=True)."
            )
    if rowwise and all(field.shared for field in declared if field.is_tensor or field.container):
        shared = ", ".join(f"`{field.name}`" for field in declared if field.shared) or "it has none"
        raise DefinitionError(
            f"{name} is declared rowwise=True, but all its tensor fields are shared ({shared}).\n"
            "Remove shared=True from those that hold the rows."
        )


def is_rowwise(value: object) -> TypeGuard[WrapperBase]:
    """Whether this is an instance of a row-wise class whose fields stand for some rows."""
    if not isinstance(value, WrapperBase) or not value._sk_spec.rowwise:
        return False
    return len(encoded_shape(value)) > 0


def encoded_shape(w: WrapperBase) -> Sequence[int]:
    """The shape of the value that the fields stand for, which for a lazy view is its base's."""
    return w.shape if w._sk_base is None else w._sk_base.shape


def row_fields(w: WrapperBase) -> dict[str, Tensor]:
    shared, held = w._sk_spec.shared_names, tensor_fields(w)
    held.pop(ANCHOR, None)
    return {path: t for path, t in held.items() if field_of(path) not in shared} if shared else held


def shared_fields(w: WrapperBase) -> dict[str, Tensor]:
    shared = w._sk_spec.shared_names
    held = tensor_fields(w) if shared else {}
    return {path: t for path, t in held.items() if field_of(path) in shared}


def false_declaration(w: WrapperBase, cause: str, way_out: str) -> DefinitionError:
    return DefinitionError(
        f"{w._sk_spec.name} is declared rowwise=True, but {cause}.\n"
        f"{way_out}, or remove rowwise=True."
    )


def require_leading_dims(w: WrapperBase) -> None:
    """Raises unless each field that is not shared starts with the leading dimensions."""
    leading, held = tuple(encoded_shape(w)[:-1]), row_fields(w)
    if not held:
        raise false_declaration(
            w, "every field that is not shared is None", "Keep the rows in one of them"
        )
    for name, field in held.items():
        if not can_wrap(field):
            cause = f"{w._sk_spec.name}.{name} is sparse, nested or quantized, and cannot be sliced"
            raise false_declaration(w, cause, "Keep it as an ordinary tensor")
        if field.shape[: len(leading)] != leading:
            raise false_declaration(
                w,
                f"{w._sk_spec.name}.{name} has shape {tuple(field.shape)}, which does not start "
                f"with the value's leading dimensions {leading}",
                f"Give each row its own `{name}`, declare it with sk.field(shared=True)",
            )


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps or overlaps, in the order of the strides `like`, or else contiguous."""
    order = list(reversed(range(len(shape))))
    if like is not None:
        order.sort(key=like.__getitem__)
    strides, step = [1] * len(shape), 1
    for dim in order:
        size = shape[dim]
        strides[dim] = step
        step = step * ((size or 1) if type(size) is int else torch.sym_max(size, 1))
    return tuple(strides)


def with_rows(
    w: WrapperBase, rows: Mapping[str, Tensor], rank: int, like: Sequence[int] | None = None
) -> WrapperBase:
    """The wrapper, and no lazy view, over other rows of `w`, which have `rank` leading dimensions.

    It holds the very shared fields of `w`. Its strides are in the order of `like`.
    """
    shape = torch.Size([*next(iter(rows.values())).shape[:rank], encoded_shape(w)[-1]])
    meta = TensorMeta(shape, dense_strides(shape, like), w.dtype, w.device)
    return make_wrapper(w._sk_spec, meta, field_values(w) | dict(rows))


def movable(field: Tensor) -> Tensor:
    """The bits of `field`, in a dtype that every indexing kernel takes."""
    dtype = field.dtype
    rare = dtype in _UNSIGNED or (dtype.is_floating_point and dtype.itemsize == 1)
    return field.view(_SIGNED[dtype.itemsize]) if rare and not is_encoded(field) else field


def moved(field: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`move(field)`, for a function that only moves elements."""
    bits = movable(field)
    return move(field) if bits is field else move(bits).view(field.dtype)


def map_rows(
    w: WrapperBase, fn: Callable[[Tensor], Tensor], like: Sequence[int] | None = None
) -> WrapperBase:
    """`w`, which is no lazy view, with `fn` applied to the leading dimensions of each field."""
    held = row_fields(w)
    rows = {name: moved(field, fn) for name, field in held.items()}
    name = next(iter(held))
    return with_rows(w, rows, w.dim() - 1 + rows[name].dim() - held[name].dim(), like)


def beside(index: Any, field: Tensor, w: WrapperBase) -> Any:
    """An index for `w`, as one for a field that may be offloaded to another device."""
    return index if index is None or field.device == w.device else index.to(field.device)


def same_encoding(a: WrapperBase, b: WrapperBase) -> bool:
    """Whether a row of `b` has the same value among the rows of `a`. Neither is a lazy view."""
    if a._sk_spec is not b._sk_spec or (a.dtype, a.device) != (b.dtype, b.device):
        return False
    ours, theirs = row_fields(a), row_fields(b)
    if a.shape[-1] != b.shape[-1] or ours.keys() != theirs.keys():
        return False
    for name, x in ours.items():
        y = theirs[name]
        if (x.dtype, x.device, x.shape[a.dim() - 1 :]) != (
            y.dtype,
            y.device,
            y.shape[b.dim() - 1 :],
        ):
            return False
    ours, theirs = shared_fields(a), shared_fields(b)
    if ours.keys() != theirs.keys() or not fields.equal(static_fields(a), static_fields(b)):
        return False
    return all(_known_equal(x, theirs[name]) for name, x in ours.items())


def _known_equal(a: Tensor, b: Tensor) -> bool:
    # `torch.equal` answers for the value alone.
    comparable = _compat.has_values(a) and not (propagating_spec(a) or propagating_spec(b))
    return is_same_memory(a, b) or (comparable and fields.equal(a, b))


def is_same_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two fields are equal, as far as that shows without waiting for the device."""
    if a is b:
        return True
    if type(a) is not Tensor or type(b) is not Tensor or a.dtype != b.dtype:
        return False
    layouts = [can_wrap(t) and (t.shape, t.stride(), t.storage_offset()) for t in (a, b)]
    return _compat.memory_key(a) == _compat.memory_key(b) and layouts[0] == layouts[1]
