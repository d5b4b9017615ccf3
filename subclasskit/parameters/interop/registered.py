"""`sk.register`: a third party's parameter class, which keeps its `__new__` and `__init__`."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn

from ... import _compat
from ..._compat import callers
from ..._core import registry
from ...errors import ArgumentError
from ..annotated_parameter import AnnotatedParameter
from ..annotations import (
    HOST_KEYS,
    add_classes,
    apply_annotations,
    has_dispatch,
    is_bookkeeping,
    set_class,
)
from ..class_cache import (
    BODY_HOOKS,
    ClassParts,
    add_annotation,
    describe,
    is_registered,
    name_clash,
    parts_of,
)
from ..construction import construct, new_parameter, split_arguments
from ..parameter import refuse_slots, with_base

_Class = TypeVar("_Class", bound=type)
_CONSTRUCTING: ContextVar[type | None] = ContextVar("constructing", default=None)


def register(cls: _Class, *, name: str | None = None) -> _Class:
    """Admits a third party's `nn.Parameter` subclass as an annotation, and returns it.

    Its constructor and methods stay its own, and its fields are the attributes of its instances.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Parameter)) or cls is nn.Parameter:
        raise ArgumentError(
            f"sk.register was given {describe(cls)}.\nPass a subclass of nn.Parameter. "
            "Other tensor classes take annotations without being registered."
        )
    if registry.kind_of(cls) == "annotation" and name in (None, registry.name_of(cls)):
        return cls
    if has_dispatch(cls) or issubclass(cls, nn.UninitializedParameter):
        raise ArgumentError(
            f"{cls.__name__} changes what operators do, so it is a tensor class.\n"
            "It takes annotations without being registered."
        )
    refuse_slots(cls)
    if hasattr(cls, "_sk_fields"):
        raise ArgumentError(
            f"{cls.__name__} is or derives from a class defined with @sk.parameter.\n"
            "Use that decorator for it."
        )
    # First, so that a name that is taken leaves the class as it was.
    add_annotation(cls, name, registered=True)
    with_base(cls, _RegisteredParameter)
    _intercept_calls(cls)
    return cls


@functools.cache
def stand_in(cls: type) -> type:
    """A registered subclass of `cls`, which can go on a wrapper while `cls` stays as it is.

    Pickles name this function.
    """
    if registry.kind_of(cls) is not None:
        return cls
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_sk_stands_for": cls}
    made: Any = register(type(cls)(cls.__name__, (cls,), body), name=f"{registry.location(cls)}*")
    if registry.is_importable(cls):
        made._sk_reference = _Reference(cls)
    return made


class _Reference:
    """A pickle holds this for a stand-in, which the process that reads it has yet to make."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return stand_in, (self.cls,)


class _RegisteredParameter(AnnotatedParameter):
    """Takes the place of `nn.Parameter` among the bases of a registered class."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if not is_registered(cls):
            return super().__new__(cls, *args, **kwargs)
        data, requires_grad, given = split_arguments(cls, args, kwargs)
        out = new_parameter(cls.__name__, data, requires_grad)
        has_init = cls.__init__ is not AnnotatedParameter.__init__
        apply_annotations(out, {cls: {} if has_init else given})
        return out

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # After `nn.Parameter(self)` sets this flag, Python calls `__init__` with the arguments of
        # that call. It would reset the attributes at every `Module.to` under the swap flag.
        is_flag = name == _compat.PARAMETER_FLAG and is_registered(type(self))
        if is_flag and callers.called_by_parameter_constructor():
            set_class(self, _skipping_one_init(type(self)))


@functools.cache
def _skipping_one_init(cls: type) -> type:
    return type(cls)(cls.__name__, (cls,), {"__init__": lambda t, *_, **__: set_class(t, cls)})


def _intercept_calls(cls: Any) -> None:
    """Sends calls of `cls`, and of the subclasses that it already has, through `_call`."""
    cls.__class__ = _metaclass(cls.__class__)
    for subclass in cls.__subclasses__():
        _intercept_calls(subclass)


@functools.cache
def _metaclass(original: type) -> type:
    if original.__call__ is _call:
        return original
    return type("Registered", (original,), {"__call__": _call})


def _call(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and callers.calling_package() == "accelerate":
        return construct(cls, args, kwargs, by_accelerate=True)
    annotations = parts_of(cls).annotations
    if not is_registered(cls):
        # A registered class's methods build results with `type(self)(...)`. On a generated class,
        # the other annotations would come back with their defaults in place of their values.
        for owner in filter(is_registered, annotations):
            if callers.called_by_method_of(owner):
                return owner(*args, **kwargs)
        return cls.__new__(cls, *args, **kwargs)
    token = _CONSTRUCTING.set(cls)
    try:
        out = cls.__new__(cls, *args, **kwargs)
        if isinstance(out, torch.Tensor):
            # `nn.Parameter.__new__(cls, wrapper)` returns the bare wrapper.
            add_classes(out, [cls])
            cls.__init__(out, *args, **kwargs)
    finally:
        _CONSTRUCTING.reset(token)
    return out


def _guard_host_attributes(parts: ClassParts, body: dict[str, Any]) -> dict[str, Any]:
    """Stops a registered constructor from setting an attribute of the tensor class."""
    if parts.host is None or not parts.has_registered:
        return body

    def __setattr__(self: torch.Tensor, name: str, value: Any) -> None:
        is_hosts = name in self.__dict__.get(HOST_KEYS, ()) and not is_bookkeeping(name)
        if is_hosts and (cls := _CONSTRUCTING.get()) is not None:
            raise name_clash(parts.host, cls, name)
        body["__setattr__"](self, name, value)

    return body | {"__setattr__": __setattr__}


BODY_HOOKS.append(_guard_host_attributes)
