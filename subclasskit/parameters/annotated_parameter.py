"""The base of every annotation, and what a generated class must define again."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._compat import callers
from .._core import registry
from .._core.protocols import OWN_METHODS, AnnotatedTensor, ManagedTensor
from ..errors import ArgumentError
from . import copying, registered
from .annotations import (
    HOST_KEYS,
    UNSET,
    annotations_of,
    apply_annotations,
    carry_into,
    class_after_swap,
    set_requires_grad,
    without_annotations,
)
from .class_cache import ClassParts, is_registered, parts_of
from .construction import construct, is_accelerate, new_parameter, split_arguments
from .interop import compile as compile_interop
from .interop import tensor_subclasses


class AnnotatedParameter(nn.Parameter, AnnotatedTensor):
    """Takes the place of `nn.Parameter` among the bases of an annotation."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if not is_registered(cls):
            return construct(cls, args, kwargs, callers.caller_frame())
        data, requires_grad, given = split_arguments(cls, args, kwargs)
        out = new_parameter(cls.__name__, data, requires_grad)
        has_init = cls.__init__ is not AnnotatedParameter.__init__
        apply_annotations(out, {cls: {} if has_init else given})
        return out

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        """Python calls this after `nn.Parameter(annotated)` too, so `__new__` does the work."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _keeping_annotations(self, name, value))
        if name == _compat.PARAMETER_FLAG and callers.is_parameter_constructor(
            callers.caller_frame()
        ):
            registered.skip_next_init(self)

    def detach(self) -> torch.Tensor:
        # `state_dict` needs a plain tensor from this, and `nn.Parameter` the same class.
        if not torch.compiler.is_dynamo_compiling() and callers.is_parameter_constructor(
            callers.caller_frame()
        ):
            return copying.detached(self)
        return torch.Tensor.detach(self)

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

    @staticmethod
    def _sk_overrides(parts: ClassParts) -> dict[str, Any]:
        """The body of a generated class: what its first base would otherwise decide."""
        names = ["__init__"]
        if parts.host is not None or parts.has_registered:
            names += ["__copy__", "__deepcopy__", "__reduce_ex__"]
        body = {name: vars(AnnotatedParameter)[name] for name in names}
        body["__new__"] = _generated_new
        if parts.host is not None:
            body = tensor_subclasses.overrides(parts.host) | compile_interop.overrides(parts) | body
            body |= _host_overrides(parts)
        kept = OWN_METHODS if parts.host and issubclass(parts.host, ManagedTensor) else ()
        return {name: member for name, member in body.items() if name not in kept}


def _keeping_annotations(t: torch.Tensor, name: str, value: Any) -> Any:
    # `swap_tensors` replaces `__class__` and then `__dict__` through setattr.
    if name == "__class__":
        return class_after_swap(t, value)
    if name == "data" and not _compat.overrides_dispatch(t) and _compat.lacks_memory(value):
        raise ArgumentError(
            f"{type(value).__name__} has no memory that a plain parameter could take as its "
            "`.data`.\nUse sk.wrap(model, fn), which keeps the annotations."
        )
    if name == "__dict__":
        carry_into(t, value)
    elif UNSET in t.__dict__:
        t.__dict__[UNSET] -= {name}
    return value


def _host_overrides(parts: ClassParts) -> dict[str, Any]:
    host = parts.host

    def __setattr__(self: torch.Tensor, name: str, value: Any) -> None:
        if parts.has_registered and name in self.__dict__.get(HOST_KEYS, ()):
            registered.refuse_in_constructor(host, name)
        host.__setattr__(self, name, _keeping_annotations(self, name, value))

    def detach(self: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return torch.Tensor.detach(self)
        # A compiled graph would return the field values that it was traced with.
        if torch.compiler.is_compiling() and not callers.is_parameter_constructor(
            callers.caller_frame()
        ):
            return without_annotations(self)
        return copying.detached(self)

    reprs = (cls.__repr__ for cls in parts.annotations)
    ours = AnnotatedParameter.__repr__
    custom = next((method for method in reprs if method is not ours), ours)
    return {"__setattr__": __setattr__, "detach": detach, "__repr__": custom}


def _generated_new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    parts, caller = parts_of(cls), callers.caller_frame()
    if parts.host is not None and not (is_accelerate(caller) or _annotates(parts, args, kwargs)):
        # The tensor class's own code builds a result with `cls(...)` or `type(self)(...)`.
        return parts.host(*args, **kwargs)
    return construct(cls, args, kwargs, caller)


def _annotates(parts: ClassParts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call has the form `cls(data, requires_grad, **fields)`."""
    if not args or not isinstance(args[0], torch.Tensor):
        return False
    if len(args) > 2 or (len(args) == 2 and not isinstance(args[1], bool | None)):
        return False
    if isinstance(args[0], parts.host) or not parts.field_names.isdisjoint(kwargs):
        return True
    return "requires_grad" in kwargs and registry.kind_of(parts.host) == "wrapper"
