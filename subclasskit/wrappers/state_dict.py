"""Keeping the non-persistent fields of wrappers out of `state_dict()`.

torch makes an entry with `detach`, which has to keep every field. So a module gets two hooks when
it is given such a wrapper. Pickles of the module name both.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core import fields
from .._core.pytree import inner_tensors, tensors_in
from ..errors import ArgumentError
from .containers import taken_apart
from .encoded.meta_inference import anchored
from .spec import ANCHOR, LEFT_OUT
from .wrapper_base import (
    WrapperBase,
    declared_values,
    field_values,
    set_data_from,
    tensor_fields,
    with_fields,
)

Tensor = torch.Tensor
# The new values of some fields of a wrapper, given the model's tensor in its place.
Change = Callable[[WrapperBase, Any], dict[str, Any]]


@functools.cache
def watch_modules() -> None:
    """Called when a class with a non-persistent field is defined."""
    nn.modules.module.register_module_parameter_registration_hook(_on_registration)
    nn.modules.module.register_module_buffer_registration_hook(_on_registration)


def _on_registration(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    # An entry that `load_state_dict(assign=True)` puts in the place of a plain tensor.
    if isinstance(tensor, WrapperBase) and is_incomplete(tensor):
        set_data_from(tensor, filled(tensor, None, name))
    add_hooks(module, tensor)


def is_incomplete(entry: Tensor) -> bool:
    """Whether a state dict has left out any of its fields."""
    return any(w.__dict__.get(LEFT_OUT) for w in _layers(entry))


def filled(entry: Any, own: Tensor | None, name: str) -> WrapperBase:
    """`entry` with those fields taken from `own`, or else from their defaults."""
    return _changed(entry, own, functools.partial(_filled, name))


def _layers(t: object) -> Iterator[WrapperBase]:
    if isinstance(t, WrapperBase):
        yield t
    if isinstance(t, Tensor) and type(t) not in (Tensor, nn.Parameter):
        for inner in inner_tensors(t).values():
            yield from _layers(inner)


def _has_non_persistent(t: object) -> bool:
    if type(t) in (Tensor, nn.Parameter) or not isinstance(t, Tensor):
        return False
    if not isinstance(t, WrapperBase):
        return any(map(_has_non_persistent, inner_tensors(t).values()))
    inner = tensor_fields(t).values()
    return bool(t._sk_spec.non_persistent) or any(map(_has_non_persistent, inner))


def add_hooks(module: nn.Module, tensor: Tensor | None) -> None:
    """Gives the module its hooks if it needs them for this tensor, and does not have them yet."""
    if _has_non_persistent(tensor) and not _compat.has_state_dict_hook(module, leave_out):
        module.register_state_dict_post_hook(leave_out)
        module.register_load_state_dict_pre_hook(fill_in)


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    return {**_compat.tensor_table(module, True), **_compat.tensor_table(module, False)}


def leave_out(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key, own in _own_tensors(module).items():
        entry = state.get(prefix + key)
        # With `keep_vars` the entry is the parameter itself.
        if entry is not own and _has_non_persistent(entry):
            state[prefix + key] = _changed_entry(entry, None, _emptied)


def fill_in(module: nn.Module, state: dict[str, Any], prefix: str, *args: Any) -> None:
    for key, own in _own_tensors(module).items():
        entry = state.get(prefix + key)
        if _has_non_persistent(entry):
            fill = functools.partial(_filled, prefix + key)
            state[prefix + key] = _changed_entry(entry, own, fill)


def _changed_entry(entry: Any, own: Any, change: Change) -> Tensor:
    """A new entry, with the annotations of the old one, or the `DTensor` around its wrapper."""
    if isinstance(entry, WrapperBase):
        duplicate = copy.copy(entry)
        set_data_from(duplicate, _changed(entry, own, change))
        return duplicate
    names, context = entry.__tensor_flatten__()
    inner = {name: getattr(entry, name) for name in names}
    for name in names:
        if _has_non_persistent(inner[name]):
            inner[name] = _changed_entry(inner[name], getattr(own, name, None), change)
    return type(entry).__tensor_unflatten__(inner, context, entry.shape, entry.stride())


def _changed(w: WrapperBase, own: Any, change: Change) -> WrapperBase:
    """`w` with `change` applied to each of its layers. `own` is the model's tensor, if any."""
    spec = w._sk_spec
    while isinstance(own, WrapperBase) and own._sk_spec is not spec and own._sk_spec.transparent:
        own = own.__dict__[own._sk_spec.inner]
    alike = isinstance(own, WrapperBase) and own._sk_spec is spec
    held = tensor_fields(own) if alike else {spec.inner: own} if spec.transparent else {}
    changes = {}
    for path, field in tensor_fields(w).items():
        new = _changed(field, held.get(path), change) if isinstance(field, WrapperBase) else field
        if new is not field:
            changes[path] = new
    if spec.non_persistent:
        changes |= change(w, own if alike else None)
    if not changes:
        return w
    if ANCHOR in spec.hidden:
        changes = anchored(spec, field_values(w) | changes, w.device)
    return with_fields(w, changes)


def _held_as(w: WrapperBase, name: str, value: Any) -> dict[str, Any]:
    is_container = name in w._sk_spec.containers and value is not None
    return taken_apart(w._sk_spec, name, value) if is_container else {name: value}


def _emptied(w: WrapperBase, own: Any) -> dict[str, Any]:
    """A field that has its default stays, since loading could not do better."""
    values, left_out = declared_values(w), []
    changes: dict[str, Any] = {}
    for field in w._sk_spec.non_persistent:
        default = field.make_default() if field.has_default else None
        if not (field.has_default and fields.equal(values[field.name], default, exact=True)):
            changes |= _held_as(w, field.name, default)
            left_out.append(field.name)
    return changes | {LEFT_OUT: tuple(left_out)} if left_out else {}


def _filled(where: str, w: WrapperBase, own: Any) -> dict[str, Any]:
    values = {} if own is None else declared_values(own)
    changes: dict[str, Any] = {LEFT_OUT: ()}
    for field in w._sk_spec.non_persistent:
        on_meta = not w.is_meta and any(t.is_meta for t in tensors_in(values.get(field.name)))
        if own is not None and not on_meta:
            changes |= _held_as(w, field.name, values[field.name])
        elif field.name in w.__dict__[LEFT_OUT] and not field.has_default:
            name = w._sk_spec.name
            raise ArgumentError(
                f"{where} has no value for {name}.{field.name}, which has persistent=False and no "
                f"default.\nGive the field a default, or load into a model whose {name} has it."
            )
    return changes
