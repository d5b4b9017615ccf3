"""What calling a wrapper class does, and assigning to one of its tensor fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .. import _compat
from .._core import fields
from .._core.op_schema import Args, Kwargs
from .._core.protocols import AnnotatedTensor
from .._core.warn import warn_once
from ..errors import ArgumentError, DefinitionError
from . import autograd
from .companions import separate, wrap_propagating
from .containers import field_of, flattened, taken_apart, tensors_among, update_fields
from .encoded.meta_inference import anchored, shapeless
from .encoded.rowwise_views import row_slice
from .spec import ANCHOR, LEFT_OUT, WrapperSpec
from .wrapper_base import (
    WrapperBase,
    attributes_of,
    can_wrap,
    field_values,
    is_traced,
    set_data_from,
    with_fields,
    wrap_transparent,
)

Tensor = torch.Tensor


def construct(cls: type[WrapperBase], args: Args, kwargs: Kwargs) -> WrapperBase:
    spec = vars(cls).get("_sk_spec")
    if spec is None:
        raise DefinitionError(
            f"{cls.__name__} derives from a wrapper class but has not been defined as one.\n"
            "Decorate it with @sk.tensor."
        )
    values = flattened(spec, fields.bind(spec.name, spec.fields, args, kwargs))
    _check_values(spec, values)
    if spec.defines("__post_init__"):
        values = _post_init(spec, values)
        _check_values(spec, values)

    tensors = tensors_among(spec, values)
    if not tensors:
        values = anchored(spec, values)
    if autograd.is_recorded(tensors.values()):
        # A write to the wrapper would change the value of a field but not its history.
        values |= {name: t.clone() for name, t in tensors.items() if not _is_made_of_leaves(t)}
    w = autograd.build(spec, separate(spec, values) if spec.companions else values)
    for t in tensors.values():
        if isinstance(t, AnnotatedTensor):
            w.__dict__["_sk_around"] = type(t).__name__
        elif isinstance(t, WrapperBase) and "_sk_around" in t.__dict__:
            w.__dict__["_sk_around"] = t.__dict__["_sk_around"]
    return w


def warn_of_lost_annotations(w: WrapperBase) -> None:
    """Called as `w` becomes a parameter. Until then, wrapping an annotated one loses nothing."""
    if lost := w.__dict__.pop("_sk_around", None):
        warn_once(
            ("annotations under a wrapper", lost),
            f"A {w._sk_spec.name} that was built around a {lost} is becoming a parameter, and "
            "lacks its annotations.\nUse sk.wrap(model, fn), which moves them, or build the "
            "wrapper around the parameter's `.detach()`.",
            stacklevel=4,
        )


def _is_made_of_leaves(t: Tensor) -> bool:
    """Such a field is not copied, so a write reaches the parameters of nested exposed wrappers."""
    if t.grad_fn is None:
        return True
    built = isinstance(t, WrapperBase) and autograd.is_as_built(t)
    return built and all(map(_is_made_of_leaves, t.__dict__["_sk_fields_with_history"].values()))


def _post_init(spec: WrapperSpec, values: dict[str, Any]) -> dict[str, Any]:
    """The fields after the user's `__post_init__`."""
    # An encoded wrapper has no shape yet: the hook may be there to reject these very fields.
    w: Any = shapeless(spec, values)
    if not spec.encoded and len(values) == len(spec.names):
        if spec.transparent:
            w = wrap_transparent(spec, values[spec.inner], values)
        else:
            w = wrap_propagating(spec, values)
        w._sk_under_construction = True
    w.__post_init__()
    for name in spec.names:
        if name not in w.__dict__:
            raise DefinitionError(
                f"{spec.name}.__post_init__ did not set `{name}`, which has init=False.\n"
                "Set it there, or give it a default."
            )
    for name in attributes_of(w):
        if name != "_sk_under_construction":
            raise DefinitionError(
                f"{spec.name}.__post_init__ set `{name}`, which is not a field, so a view, a cast "
                "or a parameter would lack it.\nDeclare it with dataclasses.field(init=False), or "
                "make it a property."
            )
    return field_values(w)


def replace_field(w: WrapperBase, name: str, value: Any) -> None:
    """What `w.field = value` does for a tensor field. Views of `w` keep the old one."""
    spec = w._sk_spec
    changes = taken_apart(spec, name, value) if name in spec.containers else {name: value}
    _check_values(spec, changes)
    given = tensors_among(spec, changes)
    if any(autograd.is_recorded([t]) and not is_traced(t) for t in given.values()):
        raise ArgumentError(
            f"{spec.name}.{name} was assigned a tensor that requires grad, which no gradient would "
            f"reach.\nBuild a new {spec.name} from it, use sk.expose, or assign its `.detach()`."
        )
    if w._sk_base is not None and (rows := row_slice(w)) is not None:
        # The slice has shown only its own rows of each field, and that is what is replaced.
        set_data_from(w, rows)
    if ANCHOR in spec.hidden or spec.containers:
        changes = anchored(spec, field_values(w) | changes, w.device)
    if name in changes.get(LEFT_OUT, ()):
        changes[LEFT_OUT] = tuple(other for other in changes[LEFT_OUT] if other != name)
    # As in torch, replacing the data is no write for autograd, but replacing one field is.
    saved = w.__dict__.get("_sk_saved_versions")
    if spec.transparent and not is_traced(value):
        set_data_from(w, wrap_transparent(spec, value, w.__dict__))
    elif spec.companions:
        values = separate(spec, {**field_values(w), name: value})
        changes = {name: values[name]}
        set_data_from(w, wrap_propagating(spec, values))
    elif w._sk_on_assign is not None:
        w._sk_on_assign(with_fields(w, changes))
    update_fields(spec, w.__dict__, changes)
    w.__dict__.pop("_sk_fields_with_history", None)
    if saved is not None:
        w.__dict__["_sk_saved_versions"] = saved
        for path in {name, *given} - spec.containers.keys():
            saved.assigned(path)


def _is_or_lists_tensor(value: Any) -> bool:
    """Any other object is the user's own, such as a configuration, and may hold what it likes."""
    if isinstance(value, list | tuple):
        return any(map(_is_or_lists_tensor, value))
    return isinstance(value, Tensor)


def _check_values(spec: WrapperSpec, values: Mapping[str, Any]) -> None:
    for path, value in values.items():
        if path in spec.hidden or path in spec.containers:
            continue
        spec.has_held_wrappers |= isinstance(value, WrapperBase)
        field, name = spec.field(field_of(path)), f"{spec.name}.{path}"
        if not (field.is_tensor or field.container):
            if _is_or_lists_tensor(list(value.values()) if isinstance(value, dict) else value):
                raise ArgumentError(
                    f"{name} was given a tensor, but it is a static field, which casts, moves and "
                    "gradients would pass by.\nDeclare it as torch.Tensor or a container such as "
                    "list[torch.Tensor], or pass a number."
                )
        elif not isinstance(value, Tensor):
            if value is not None or not field.is_optional:
                raise ArgumentError(
                    f"{name} is a tensor field, but was given a {type(value).__name__}.\n"
                    "Pass a torch.Tensor."
                )
        elif _compat.is_functorch_wrapped(value):
            raise ArgumentError(
                f"{name} was given a tensor that torch.func is transforming, and the transform "
                f"cannot see inside a wrapper.\nBuild the {spec.name} first and pass it in."
            )
        elif spec.transparent and not can_wrap(value):
            raise ArgumentError(
                f"{name} was given a sparse, nested or quantized tensor, which has no strides for "
                f"{spec.name} to show.\nDefine materialize, so that the wrapper is an encoded one."
            )
