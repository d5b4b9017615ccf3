"""Changing what a wrapper holds."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ... import _compat
from ..._core import fields
from ...errors import DispatchError
from ..wrapper_base import (
    WrapperBase,
    can_wrap,
    inner_of,
    is_empty,
    set_data_from,
    static_fields,
    tensor_fields,
    view_base,
    with_meta,
    wrap_transparent,
)
from .views import fully_dense

Tensor = torch.Tensor
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# Fields that are only aliases of a model's parameters, by id. Resizing one would not reach those.
_BORROWED: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def default_reencode(self: Any, dense: Tensor) -> Any:
    """The wrapper whose fields a write leaves behind: by default, `encode(dense, **statics)`."""
    require_writable(self, "reencode")
    statics = static_fields(self)
    if statics:
        taken = inspect.signature(self.encode).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in taken.values()):
            statics = {name: value for name, value in statics.items() if name in taken}
    return self._sk_spec.cls.encode(dense, **statics)


def is_writable(w: WrapperBase) -> bool:
    return w._sk_spec.defines("encode") or has_own_reencode(w)


def has_own_reencode(w: WrapperBase) -> bool:
    return w._sk_spec.cls.reencode is not default_reencode


def require_writable(w: WrapperBase, writer: object) -> None:
    if not is_writable(w):
        name = w._sk_spec.name
        raise DispatchError(
            f"{name} cannot be written to: {writer} would change a temporary dense copy.\n"
            f"Define {name}.encode(dense), or train its fields with sk.expose(model)."
        )


def encoded_like(w: WrapperBase, dense: Tensor) -> WrapperBase:
    """`dense` in the encoding of `w`, which is no lazy view, with the metadata of `dense`."""
    spec = w._sk_spec
    if is_empty(dense) and (dense.shape, dense.dtype) == (w.shape, w.dtype):
        return w
    with torch.no_grad(), _compat.DisableAutocast():
        new = w.reencode(dense.detach() if dense.requires_grad else dense)  # type: ignore[attr-defined]
    if not isinstance(new, WrapperBase) or new._sk_spec is not spec or new._sk_base is not None:
        raise DispatchError(
            f"Writing to {spec.name} encoded the new value as a {type(new).__name__}.\n"
            f"Make its encode return cls(...), a {spec.name} that is not a view."
        )
    if new.shape != dense.shape:
        raise DispatchError(
            f"{spec.name} encoded a value of shape {tuple(dense.shape)} as one of shape "
            f"{tuple(new.shape)}.\nMake its encode and materialize agree."
        )
    return with_meta(new, dtype=dense.dtype)


def mismatched_field(w: WrapperBase, new: WrapperBase) -> str | None:
    """The name of a field that keeps `new` from being stored in the memory of `w`."""
    old, now = w.__dict__, new.__dict__
    for name in w._sk_spec.static_names:
        if not fields.equal(old[name], now[name]):
            return name
    for name in w._sk_spec.tensor_names:
        if (old[name] is None) != (now[name] is None):
            return name
    return None


def require_fit(w: WrapperBase, new: WrapperBase) -> None:
    name = mismatched_field(w, new)
    if name is not None:
        cls = w._sk_spec.name
        raise DispatchError(
            f"A write would change {cls}.{name} from {_brief(w.__dict__[name])} to "
            f"{_brief(new.__dict__[name])}, which its views and aliases would not see.\n"
            f"Let {cls}.encode take `{name}` and keep it, or make it a tensor that is always there."
        )


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, Tensor) else repr(value)


def store(w: WrapperBase, new: WrapperBase) -> None:
    """Copies the fields of `new` into those of `w`, which every view and alias of `w` holds too."""
    held = tensor_fields(w)
    changed = {name: t for name, t in tensor_fields(new).items() if t is not held[name]}
    if len(held) > 1:
        changed = _safe_to_store(w, held, changed)
    for name, value in changed.items():
        old = held[name]
        if id(old) in _BORROWED and not _fits(value, old):
            raise DispatchError(
                f"A write would make {w._sk_spec.name}.{name} {value.dtype} of shape "
                f"{tuple(value.shape)}, but it is exposed as {old.dtype} of shape "
                f"{tuple(old.shape)}.\nMake the write before calling sk.expose."
            )
    for name, value in changed.items():
        old = held[name]
        if old.layout in _COMPRESSED:
            # `copy_` needs as many stored elements, and assigning its `.data` does nothing.
            old.resize_as_sparse_(value).copy_(value)
        elif _fits(value, old):
            old.copy_(value)
        elif isinstance(old, WrapperBase):
            assign(old, value.to(old.device, copy=True))
        else:
            _compat.set_data(old, fully_dense(value).to(old.device, copy=True))


def _fits(value: Tensor, field: Tensor) -> bool:
    # Casting the wrapper changes the precision of a field; any other change is the encoding's.
    alike = field.dtype == value.dtype or (follows_casts(field) and follows_casts(value))
    return alike and field.shape == value.shape


def mark_borrowed(w: WrapperBase, given: Mapping[str, Any]) -> None:
    """Says that `w` was built from `given` for one use, and that a write must reach those."""
    for name, field in tensor_fields(w).items():
        if field is not given.get(name, field) or isinstance(field, WrapperBase):
            _BORROWED[id(field)] = field


def _safe_to_store(
    w: WrapperBase, held: dict[str, Tensor], changed: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The new values of fields, such that storing one of them cannot disturb another."""
    safe = dict(changed)
    for name, value in changed.items():
        for other, field in held.items():
            if other == name:
                continue
            if field is held[name] and changed.get(other) is not value:
                cls = w._sk_spec.name
                raise DispatchError(
                    f"{cls}.{name} and {cls}.{other} are one tensor, and a write gives them "
                    "different values.\nBuild the wrapper with a clone for one of them."
                )
            if other in changed and _compat.memory_key(value) == _compat.memory_key(field):
                safe[name] = value.clone()
    return safe


def follows_casts(field: Tensor) -> bool:
    """Whether a cast of the wrapper converts this field. An 8-bit float is a code, like an int."""
    return field.dtype.itemsize > 1 and (field.is_floating_point() or field.is_complex())


def converted(w: WrapperBase, value: Tensor) -> WrapperBase:
    """`value` as a wrapper of the class of `w`, sharing its memory where that is possible."""
    spec = w._sk_spec
    if isinstance(value, WrapperBase) and value._sk_spec is spec:
        return value
    if not can_wrap(value):
        raise DispatchError(
            f"{spec.name} cannot take a {value.layout} tensor as its data.\nMake it dense first."
        )
    if not spec.transparent:
        require_writable(w, "replacing its data")
        return encoded_like(view_base(w), fully_dense(value))
    inner = inner_of(w)
    return wrap_transparent(
        spec, converted(inner, value) if isinstance(inner, WrapperBase) else value, w.__dict__
    )


def assign(w: WrapperBase, value: Tensor) -> None:
    """What `w.data = value` does: `w` keeps its class and identity, and leaves its old memory."""
    set_data_from(w, converted(w, torch.ops.aten.detach.default(value)))
