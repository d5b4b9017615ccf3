"""Calling a third party's parameter class, whose `__new__` and `__init__` are left as they are."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch

from .._compat import callers
from .annotations import add_classes, is_bookkeeping, set_class
from .class_cache import is_registered, name_clash, parts_of
from .construction import construct, is_accelerate

_CONSTRUCTING: ContextVar[type | None] = ContextVar("constructing", default=None)


def adopt(cls: Any) -> None:
    """Sends calls of `cls`, and of the subclasses that it already has, through `_call`."""
    cls.__class__ = _metaclass(cls.__class__)
    for subclass in cls.__subclasses__():
        adopt(subclass)


@functools.cache
def _metaclass(original: type) -> type:
    if original.__call__ is _call:
        return original
    return type("Registered", (original,), {"__call__": _call})


def _call(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    caller = callers.caller_frame()
    if is_accelerate(caller) and len(args) == 1:
        # It passes the instance's attributes or nothing, whatever the constructor takes.
        return construct(cls, args, kwargs, caller)
    annotations = parts_of(cls).annotations
    if not is_registered(cls):
        # Its own code builds a result with `cls(...)`, where the other annotations would come
        # back with their defaults in place of the values that they had.
        owner = next((a for a in annotations if is_registered(a) and _is_inside(caller, a)), None)
        return cls.__new__(cls, *args, **kwargs) if owner is None else owner(*args, **kwargs)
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


def _is_inside(frame: FrameType, cls: type) -> bool:
    """Whether `frame` runs a method of `cls`, or of one of its bases."""
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_qualname
    return any(
        base.__module__ == module and function.startswith(f"{base.__qualname__}.")
        for base in cls.__mro__
    )


def refuse_in_constructor(host: type, name: str) -> None:
    """Stops a registered constructor from setting an attribute that is the tensor class's."""
    cls = _CONSTRUCTING.get()
    if cls is not None and not is_bookkeeping(name):
        raise name_clash(host, cls, name)


def skip_next_init(t: torch.Tensor) -> None:
    """Keeps `nn.Parameter(t)` from running a registered `__init__` with its own arguments.

    That would reset the attributes, at every `Module.to` under the swap flag.
    """
    if is_registered(type(t)):
        set_class(t, _without_init(type(t)))


@functools.cache
def _without_init(cls: type) -> type:
    return type(cls)(cls.__name__, (cls,), {"__init__": lambda t, *_, **__: set_class(t, cls)})
