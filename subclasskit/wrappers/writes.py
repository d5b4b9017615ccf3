"""Changing what a wrapper holds."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from .. import _torch, fields
from ..errors import DispatchError
from .dense import fully_dense
from .shells import (
    Shell,
    become,
    can_wrap,
    form_of,
    inner_of,
    is_empty,
    make,
    statics_of,
    tensors_of,
    values_of,
    whole,
    wrap,
)

Tensor = torch.Tensor


def default_reencode(self: Any, dense: Tensor) -> Any:
    """The wrapper whose fields a write leaves behind: by default, `encode(dense, **statics)`."""
    require_writable(self, "reencode")
    statics = statics_of(self)
    if statics:
        taken = inspect.signature(self.encode).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in taken.values()):
            statics = {name: value for name, value in statics.items() if name in taken}
    return self._sk_spec.cls.encode(dense, **statics)


def is_writable(w: Shell) -> bool:
    cls: Any = w._sk_spec.cls
    return hasattr(cls, "encode") or cls.reencode is not default_reencode


def require_writable(w: Shell, writer: object) -> None:
    if not is_writable(w):
        name = w._sk_spec.name
        raise DispatchError(
            f"{name} cannot be written to: {writer} would change a temporary dense copy.\n"
            f"Define {name}.encode(dense), or train its fields with sk.expose(model)."
        )


def encoded_like(w: Shell, dense: Tensor) -> Shell:
    """`dense` in the encoding of the whole wrapper `w`, with the metadata of `dense`."""
    spec = w._sk_spec
    if is_empty(dense) and (dense.shape, dense.dtype) == (w.shape, w.dtype):
        return w
    with torch.no_grad(), _torch.NoAutocast():
        new = w.reencode(dense.detach() if dense.requires_grad else dense)  # type: ignore[attr-defined]
    if not isinstance(new, Shell) or new._sk_spec is not spec or new._sk_base is not None:
        raise DispatchError(
            f"Writing to {spec.name} encoded the new value as a {type(new).__name__}.\n"
            f"Make its encode return cls(...), a whole {spec.name}."
        )
    if new.shape != dense.shape:
        raise DispatchError(
            f"{spec.name} encoded a value of shape {tuple(dense.shape)} as one of shape "
            f"{tuple(new.shape)}.\nMake its encode and materialize agree."
        )
    return make(spec, form_of(new)._replace(dtype=dense.dtype), values_of(new))


def misfit(w: Shell, new: Shell) -> str | None:
    """The name of a field that keeps `new` from being stored in the memory of `w`."""
    old, now = w.__dict__, new.__dict__
    for name in w._sk_spec.static_names:
        if not fields.equal(old[name], now[name]):
            return name
    for name in w._sk_spec.tensor_names:
        if (old[name] is None) != (now[name] is None):
            return name
    return None


def require_fit(w: Shell, new: Shell) -> None:
    name = misfit(w, new)
    if name is not None:
        cls = w._sk_spec.name
        raise DispatchError(
            f"A write would change {cls}.{name} from {_brief(w.__dict__[name])} to "
            f"{_brief(new.__dict__[name])}, which its views and aliases would not see.\n"
            f"Let {cls}.encode take `{name}` and keep it, or make it a tensor that is always there."
        )


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, Tensor) else repr(value)


def store(w: Shell, new: Shell) -> None:
    """Copies the fields of `new` into those of `w`, which every view and alias of `w` holds too."""
    for name, old in tensors_of(w).items():
        value = new.__dict__[name]
        if value is old:
            continue
        # Casting the wrapper changes the precision of a field; any other change is the encoding's.
        alike = old.dtype == value.dtype or (is_cast(old) and is_cast(value))
        if alike and old.shape == value.shape:
            old.copy_(value)
        elif isinstance(old, Shell):
            assign(old, value.to(old.device, copy=True))
        else:
            _torch.set_data(old, fully_dense(value).to(old.device, copy=True))


def is_cast(field: Tensor) -> bool:
    """Whether a cast of the wrapper converts this field. An 8-bit float is a code, like an int."""
    return field.dtype.itemsize > 1 and (field.is_floating_point() or field.is_complex())


def converted(w: Shell, value: Tensor) -> Shell:
    """`value` as a wrapper of the class of `w`, sharing its memory where that is possible."""
    spec = w._sk_spec
    if isinstance(value, Shell) and value._sk_spec is spec:
        return value
    if not can_wrap(value):
        raise DispatchError(
            f"{spec.name} cannot take a {value.layout} tensor as its data.\nMake it dense first."
        )
    if not spec.transparent:
        require_writable(w, "replacing its data")
        return encoded_like(whole(w), fully_dense(value))
    inner = inner_of(w)
    return wrap(spec, converted(inner, value) if isinstance(inner, Shell) else value, w.__dict__)


def assign(w: Shell, value: Tensor) -> None:
    """What `w.data = value` does: `w` keeps its class and identity, and leaves its old memory."""
    become(w, converted(w, torch.ops.aten.detach.default(value)))
