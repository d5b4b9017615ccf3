"""Annotations on another library's tensor class, whose code expects its own exact type.

That code is handed a twin: an instance of its own class that shares the parameter's storage and
`__dict__`. Changing the parameter's class for the call would race with other threads.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import _compat
from ..._core import registry
from ..annotations import has_dispatch
from ..class_cache import parts_of


def overrides(host: Any) -> dict[str, Any]:
    if registry.kind_of(host) == "wrapper":
        return {}
    body: dict[str, Any] = {}
    needs_twins = has_dispatch(host) and not _compat.dispatch_takes_subclasses(host)
    if needs_twins:
        body["__torch_dispatch__"] = _dispatch(host)
        body.update(_methods_that_test_types(host))
    if (
        inspect.getattr_static(host, "__torch_function__")
        is not _compat.disabled_torch_function_impl
    ):
        body["__torch_function__"] = _function(host, needs_twins)
    return body


def _twin(t: torch.Tensor, host: type) -> torch.Tensor:
    twin = _compat.as_subclass_without_state(t, host)
    object.__setattr__(twin, "__dict__", t.__dict__)
    _copy_slots(t, twin, host)
    return twin


@functools.cache
def _slots(host: type) -> list[Any]:
    members = (member for base in host.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _copy_slots(source: torch.Tensor, target: torch.Tensor, host: type) -> None:
    for slot in _slots(host):
        if hasattr(source, slot.__name__):
            slot.__set__(target, slot.__get__(source))


def _replace(value: Any, fn: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return fn(value)
    if type(value) in (list, tuple):
        return type(value)([_replace(item, fn) for item in value])
    return value


def _call_on_twins(
    host: type, fn: Callable[..., Any], args: Any, kwargs: Any, *, reshapes: bool = False
) -> Any:
    twins: dict[int, torch.Tensor] = {}
    originals: dict[int, torch.Tensor] = {}

    def twin_of(t: torch.Tensor) -> torch.Tensor:
        if type(t) is host or not isinstance(t, host) or parts_of(type(t)).host is not host:
            return t
        if id(t) not in twins:
            twin = twins[id(t)] = _twin(t, host)
            originals[id(twin)] = t
        return twins[id(t)]

    out = fn(*_replace(args, twin_of), **{k: _replace(v, twin_of) for k, v in kwargs.items()})
    for twin in twins.values():
        _copy_slots(twin, originals[id(twin)], host)
        if reshapes:
            _compat.copy_sizes_and_strides(originals[id(twin)], twin)
    return _replace(out, lambda t: originals.get(id(t), t))


def _host_types(classes: Any, host: type) -> tuple[type, ...]:
    return tuple(
        host if c.__bases__[0] is host and hasattr(c, "_sk_overrides") else c for c in classes
    )


def _dispatch(host: Any) -> Any:
    def __torch_dispatch__(
        cls: type, op: Any, classes: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return host.__torch_dispatch__(op, _host_types(classes, host), args, kwargs)

        reshapes = torch.Tag.inplace_view in getattr(op, "tags", ())
        return _call_on_twins(host, call, args, kwargs or {}, reshapes=reshapes)

    return classmethod(__torch_dispatch__)


def _function(host: Any, needs_twins: bool) -> Any:
    def __torch_function__(
        cls: type, func: Any, classes: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd has yet to see these arguments, so only a comparison can be given twins.
        if needs_twins and func is torch.equal and not torch.compiler.is_dynamo_compiling():
            return _call_on_twins(host, func, args, kwargs or {})
        return host.__torch_function__(func, _host_types(classes, host), args, kwargs or {})

    return classmethod(__torch_function__)


def _methods_that_test_types(host: type) -> dict[str, Any]:
    """Public methods such as quanto's `equal`, which compare `type(self)` with their class."""

    def on_twins(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return method(self, *args, **kwargs)
            out = _call_on_twins(host, method, (self, *args), kwargs)
            if _has_history(out):
                # Its gradient would end at a twin.
                return method(self, *args, **kwargs)
            return out

        return call

    own = (base for base in reversed(host.__mro__) if base not in nn.Parameter.__mro__)
    members = {name: member for base in own for name, member in vars(base).items()}
    return {
        name: on_twins(member)
        for name, member in members.items()
        if inspect.isfunction(member) and name == name.strip("_") and _calls_type(member)
    }


def _calls_type(function: Callable[..., Any]) -> bool:
    steps = dis.get_instructions(function)
    return any(step.opname == "LOAD_GLOBAL" and step.argval == "type" for step in steps)


def _has_history(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.grad_fn is not None
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, (list, tuple, dict)) and any(map(_has_history, items))
