"""Putting an annotation on a tensor from the arguments of a call."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core import fields, registry
from ..errors import ArgumentError
from . import following
from .annotations import (
    DETACHED,
    STRIPPED,
    UNSET,
    apply_annotations,
    is_bookkeeping,
    require_tensor,
    set_requires_grad,
    undeclared_attributes,
    without_annotations,
)
from .class_cache import declared_fields, is_registered, parts_of
from .copying import detached


def new_parameter(owner: str, data: Any, requires_grad: Any) -> torch.Tensor:
    """A new leaf on the memory of `data`, with the annotations that `data` has."""
    data = torch.empty(0) if data is None else data
    require_tensor(data, owner, "data")
    differentiable = data.dtype.is_floating_point or data.dtype.is_complex
    if requires_grad is None:
        requires_grad = data.requires_grad if isinstance(data, nn.Parameter) else differentiable
    if not isinstance(requires_grad, bool):
        raise ArgumentError(
            f"{owner}: `requires_grad` is {requires_grad!r}.\n"
            "Pass True, False or None there, and pass fields by name."
        )
    if requires_grad and not differentiable:
        raise ArgumentError(
            f"{owner}: `requires_grad` is True, but a {data.dtype} tensor has no gradient.\n"
            "Leave it out, or pass floating data."
        )
    out = detached(data) if parts_of(type(data)).annotations else without_annotations(data)
    set_requires_grad(out, requires_grad)
    vars(out).pop(DETACHED, None)
    if STRIPPED in vars(data):
        vars(out)[STRIPPED] = True
    return out


def split_arguments(
    cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The data, `requires_grad` and fields of a call."""
    by_position = dict(zip(("data", "requires_grad"), args, strict=False))
    if len(args) > 2 or by_position.keys() & kwargs.keys():
        raise ArgumentError(
            f"{cls.__name__} takes only `data` and `requires_grad` by position, once each.\n"
            "Pass its fields by name."
        )
    given = by_position | kwargs
    return given.pop("data", None), given.pop("requires_grad", None), given


def construct(
    cls: type, args: tuple[Any, ...], kwargs: dict[str, Any], *, by_accelerate: bool
) -> torch.Tensor:
    """What `cls(data, requires_grad, **fields)` returns.

    accelerate remakes a parameter by calling its type with the whole `__dict__` or with no field,
    so `__post_init__` does not run again for it.
    """
    parts = parts_of(cls)
    data, requires_grad, given = split_arguments(cls, args, kwargs)
    if by_accelerate and parts.host is not None and registry.kind_of(parts.host) == "wrapper":
        data = parts.host(data, requires_grad=requires_grad)
    out = new_parameter(cls.__name__, data, requires_grad)
    inherited = parts_of(type(out)).field_names
    # `type(p)(data, **p.__dict__)` also passes the state of the tensor class.
    host_keys = {key for key in vars(out) if key not in inherited and not is_bookkeeping(key)}
    if parts.host is not None and host_keys <= given.keys():
        given = {k: v for k, v in given.items() if k not in host_keys}
    given = {k: v for k, v in given.items() if not is_bookkeeping(k)}
    unset = parts.field_names - inherited - given.keys()
    declared = (field for a in parts.annotations for field in declared_fields(a))
    if not by_accelerate:
        annotate_in_place(out, cls, given)
    elif any(field.name in unset and not field.has_default for field in declared):
        # A required field is missing. A preserved module puts the whole annotation back.
        out = nn.Parameter(out, out.requires_grad)
        vars(out).update({UNSET: unset} if parts.following else {})
        return out
    else:
        values = {annotation: _own_fields(annotation, given) for annotation in parts.annotations}
        for annotation in filter(is_registered, () if given else parts.annotations):
            values[annotation] = _registered_attributes(out, annotation, {})
            unset = unset.union(values[annotation])
        apply_annotations(out, values)
        vars(out).update(given)
        # `init_empty_weights` has moved the data to the meta device, from a device unknown here.
        following.follow(out, following.Placement(out.dtype, torch.device("cpu")), given)
    if unset and not given and "requires_grad" in kwargs:
        vars(out)[UNSET] = unset
    return out


def _own_fields(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in declared_fields(cls) if field.name in given}


def annotate_in_place(t: torch.Tensor, cls: type, given: Mapping[str, Any]) -> None:
    """Adds the annotations of `cls` to `t` and runs their `__post_init__`.

    A field that `t` already has keeps its value unless it is given. The caller undoes a failure.
    """
    parts, before = parts_of(cls), parts_of(type(t))
    undeclared = {k: v for k, v in given.items() if k not in parts.field_names}
    if undeclared and not parts.has_registered:
        declared = [field for a in parts.annotations for field in declared_fields(a)]
        fields.bind(cls.__name__, declared, (), undeclared)

    existing = {name: vars(t)[name] for name in before.field_names if name in vars(t)}
    values: dict[type, dict[str, Any]] = {}
    for annotation in parts.annotations:
        own = _own_fields(annotation, given)
        if is_registered(annotation):
            values[annotation] = own | _registered_attributes(t, annotation, undeclared)
        elif own or not isinstance(t, annotation):
            values[annotation] = _bind(annotation, own, existing)
    apply_annotations(t, values)
    following.place(t)

    for annotation in parts_of(type(t)).annotations:
        changed = any(issubclass(annotation, applied) for applied in values)
        if changed and annotation._sk_post_init:
            annotation._sk_post_init(t)
            derived = (
                f.name for f in declared_fields(annotation) if not f.init and f.name in given
            )
            vars(t).update((name, given[name]) for name in derived)
            following.place(t)


def _bind(cls: type, given: dict[str, Any], existing: dict[str, Any]) -> dict[str, Any]:
    declared = declared_fields(cls)
    # A field with init=False is taken only in a whole set, such as `annotations_of` returns.
    if all(field.name in given for field in declared if field.init or field.has_default):
        return given
    kept = {f.name: existing[f.name] for f in declared if f.init and f.name in existing}
    return fields.bind(cls.__name__, declared, (), kept | given)


def _registered_attributes(t: torch.Tensor, cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a third party's constructor sets when it is called with `given`.

    If it does not take those arguments, they are taken for the attributes themselves.
    """
    if not isinstance(t, cls) and _constructor_takes(cls, given):
        data = without_annotations(t)
        if registry.kind_of(type(data)) == "wrapper":
            # Many constructors call `Tensor._make_subclass`, which takes only a plain tensor.
            data = torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(data)
        made = undeclared_attributes(cls(data, **given))
        return made | {name: value for name, value in given.items() if name in made}
    for name in given:
        if inspect.isdatadescriptor(inspect.getattr_static(cls, name, None)):
            raise ArgumentError(
                f"{cls.__name__}.{name} is a property, so it cannot be stored on a parameter.\n"
                "Pass the arguments of its constructor, or the attributes that it sets."
            )
    return given


def _constructor_takes(cls: type, given: Mapping[str, Any]) -> bool:
    methods = (getattr(cls, name) for name in ("__new__", "__init__"))
    own = [method for method in methods if not method.__module__.startswith(__package__)]
    try:
        for method in own:
            inspect.signature(method).bind(cls, None, **given)
    except TypeError:
        return False
    return bool(own)
