"""The base of every annotation, and what a generated class must define again."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import nn

from .. import _compat
from .._compat import callers
from .._core import registry
from .._core.protocols import AnnotatedTensor
from ..errors import ArgumentError
from . import copying, following
from .annotations import (
    DETACHED,
    HOST_KEYS,
    UNSET,
    annotations_of,
    apply_annotations,
    set_requires_grad,
    without_annotations,
)
from .class_cache import BODY_HOOKS, ClassParts, class_for, parts_of
from .construction import construct


class AnnotatedParameter(nn.Parameter, AnnotatedTensor):
    """Takes the place of `nn.Parameter` among the bases of an annotation."""

    _sk_post_init: ClassVar[Callable[[Any], None] | None] = None
    # The attributes whose assignment concerns a field that follows the parameter.
    _sk_watched: ClassVar[frozenset[str]] = frozenset()

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        parts, by_accelerate = parts_of(cls), callers.calling_package() == "accelerate"
        if parts.host is not None and not by_accelerate and not _annotates(parts, args, kwargs):
            # The tensor class's own code builds a result with `cls(...)` or `type(self)(...)`.
            return parts.host(*args, **kwargs)
        return construct(cls, args, kwargs, by_accelerate=by_accelerate)

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        """Python calls this after `nn.Parameter(annotated)` too, so `__new__` does the work."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._sk_watched:
            return _set_watched(self, name, value, super().__setattr__)
        super().__setattr__(name, _keeping_annotations(self, name, value))

    def detach(self) -> torch.Tensor:
        # `state_dict` needs a plain tensor from this, and `nn.Parameter` the same class.
        if not torch.compiler.is_dynamo_compiling() and callers.called_by_parameter_constructor():
            return copying.detached(self)
        return torch.Tensor.detach(self)

    def share_memory_(self) -> Any:
        following.share_memory(self)
        return super().share_memory_()

    def _sk_copy_annotations_to(self, other: torch.Tensor, convert: Callable[[Any], Any]) -> None:
        found = annotations_of(self).items()
        apply_annotations(other, {c: {k: convert(v) for k, v in f.items()} for c, f in found})

    __copy__ = copying.shallow_copy
    __deepcopy__ = copying.deep_copy
    __reduce_ex__ = copying.reduce

    @reprlib.recursive_repr()
    def __repr__(self) -> str:  # type: ignore[override]
        data = without_annotations(self)
        set_requires_grad(data, self.requires_grad)
        calls = (
            f"{cls.__name__}({', '.join(f'{k}={v!r}' for k, v in values.items())})"
            for cls, values in annotations_of(self).items()
        )
        return f"Parameter with {', '.join(calls)} containing:\n{data!r}"


def _keeping_annotations(t: torch.Tensor, name: str, value: Any) -> Any:
    """The value that `t.name = value` assigns."""
    # `swap_tensors` and lazy modules replace `__class__` and then `__dict__` through setattr.
    if name == "__class__":
        ours, theirs = parts_of(type(t)), parts_of(value)
        return class_for(theirs.host, (*ours.annotations, *theirs.annotations))
    if name == "data" and not _compat.overrides_dispatch(t) and _compat.lacks_memory(value):
        raise ArgumentError(
            f"{type(value).__name__} has no memory that a plain parameter could take as its "
            "`.data`.\nUse sk.wrap(model, fn), which keeps the annotations."
        )
    if name == "__dict__":
        parts = parts_of(type(t))
        if parts.has_registered and parts.host is not None:
            value.setdefault(HOST_KEYS, frozenset(value) - parts.field_names)
        value.update(_kept_fields(t, value))
        if value.pop(DETACHED, False):
            value.pop(UNSET, None)
    elif UNSET in t.__dict__:
        t.__dict__[UNSET] -= {name}
    return value


def _kept_fields(t: torch.Tensor, incoming: dict[str, Any]) -> dict[str, Any]:
    """The fields of `t` that a new `__dict__` has no value of its own for."""
    unset = incoming.get(UNSET, ()) if DETACHED in incoming else ()
    own = (item for fields in annotations_of(t).values() for item in fields.items())
    return {key: value for key, value in own if key not in incoming or key in unset}


def watched_attributes(names: Collection[str]) -> frozenset[str]:
    """The `_sk_watched` of a class with these following fields."""
    return frozenset(["data", "__dict__", *names] if names else ())


def _set_watched(t: torch.Tensor, name: str, value: Any, assign: Callable[..., None]) -> None:
    before = None
    if name == "data":
        before = following.placement_of(t)
    elif name == "__dict__":
        following.follow_swap(t, value, _kept_fields(t, value))
    else:
        following.check_value(type(t), name, value)
    assign(name, _keeping_annotations(t, name, value))
    if before is not None:
        following.follow(t, before)
    elif name != "__dict__" and following.is_dtensor(t):
        following.shard_alike(t, [name])


def _overrides(parts: ClassParts, body: dict[str, Any]) -> dict[str, Any]:
    """The methods of a generated class that its first base would otherwise decide."""
    host, names = parts.host, ["__new__", "__init__"]
    if host is not None or parts.has_registered:
        names += ["__copy__", "__deepcopy__", "__reduce_ex__"]
    body = body | {name: vars(AnnotatedParameter)[name] for name in names}
    watched = watched_attributes(parts.following)
    if host is None:
        return body | {"_sk_watched": watched}
    # The host may call the base's `__setattr__` after the one below, which must not act twice.
    body["_sk_watched"] = frozenset()

    def __setattr__(self: torch.Tensor, name: str, value: Any) -> None:
        if name in watched:
            return _set_watched(self, name, value, functools.partial(host.__setattr__, self))
        host.__setattr__(self, name, _keeping_annotations(self, name, value))

    def detach(self: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return torch.Tensor.detach(self)
        if callers.called_by_parameter_constructor():
            return copying.detached(self)
        # A compiled graph would return the field values that it was traced with.
        if torch.compiler.is_compiling():
            return without_annotations(self)
        return copying.state_dict_entry(self)

    def share_memory_(self: torch.Tensor) -> Any:
        following.share_memory(self)
        return host.share_memory_(self)

    if parts.following:
        body["share_memory_"] = share_memory_
    reprs = (cls.__repr__ for cls in parts.annotations)
    ours = AnnotatedParameter.__repr__
    custom = next((method for method in reprs if method is not ours), ours)
    return body | {"__setattr__": __setattr__, "detach": detach, "__repr__": custom}


def _annotates(parts: ClassParts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call has the form `cls(data, requires_grad, **fields)`."""
    if not args or not isinstance(args[0], torch.Tensor):
        return False
    if len(args) > 2 or (len(args) == 2 and not isinstance(args[1], bool | None)):
        return False
    if isinstance(args[0], parts.host) or not parts.field_names.isdisjoint(kwargs):
        return True
    return "requires_grad" in kwargs and registry.kind_of(parts.host) == "wrapper"


BODY_HOOKS.append(_overrides)
