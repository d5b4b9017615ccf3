"""Calling a third party's parameter class, whose `__new__` and `__init__` are left as they are."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import _torch_annot as _torch
from .combining import is_registered, parts_of
from .constructing import construct, is_accelerate
from .state import add_classes, set_class


def adopt(cls: type) -> None:
    """Sends calls of `cls`, and of the subclasses that it already has, through `_call`."""
    cls.__class__ = _metaclass(type(cls))
    for subclass in cls.__subclasses__():
        adopt(subclass)


@functools.cache
def _metaclass(original: type) -> type:
    if original.__call__ is _call:
        return original
    return type("Registered", (original,), {"__call__": _call})


def _call(cls: Any, *args: Any, **kwargs: Any) -> Any:
    caller = _torch.caller_frame()
    if is_accelerate(caller) and len(args) == 1:
        # It passes the instance's attributes or nothing, whatever the constructor takes.
        return construct(cls, args[0], kwargs.pop("requires_grad", None), kwargs, caller)
    parts_of(cls)
    out = cls.__new__(cls, *args, **kwargs)
    if is_registered(cls) and isinstance(out, torch.Tensor):
        # `nn.Parameter.__new__(cls, wrapper)` returns the bare wrapper.
        add_classes(out, [cls])
        cls.__init__(out, *args, **kwargs)
    return out


def skip_next_init(t: torch.Tensor) -> None:
    """Keeps `nn.Parameter(t)` from running a registered `__init__` with its own arguments.

    That would reset the attributes, at every `Module.to` under the swap flag.
    """
    if is_registered(type(t)):
        set_class(t, _without_init(type(t)))


@functools.cache
def _without_init(cls: type) -> type:
    return type(cls)(cls.__name__, (cls,), {"__init__": lambda t, *_, **__: set_class(t, cls)})
