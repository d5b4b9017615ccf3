"""Annotations on another library's tensor class, whose code expects its own exact type.

That code is handed an alias: an instance of its own class that shares the parameter's storage and
`__dict__`. Changing the parameter's class for the call would race with other threads.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MemberDescriptorType
from typing import Any

import torch
from torch import nn

from ... import _compat
from ..._compat import callers
from ..._core import registry
from ..._core.protocols import AnnotatedTensor
from ..._core.pytree import map_tensors, tensors_in
from ..annotations import has_dispatch
from ..class_cache import BODY_HOOKS, ClassParts, parts_of


def _overrides(parts: ClassParts, body: dict[str, Any]) -> dict[str, Any]:
    host = parts.host
    if host is None or registry.kind_of(host) == "wrapper":
        return body
    needs_aliases = has_dispatch(host) and not _compat.dispatch_takes_subclasses(host)

    def __torch_dispatch__(
        cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return host.__torch_dispatch__(op, _host_types(types, host), args, kwargs)

        reshapes = torch.Tag.inplace_view in getattr(op, "tags", ())
        return _call_on_aliases(host, call, args, kwargs or {}, reshapes=reshapes)

    def __torch_function__(
        cls: type, fn: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd has yet to see these arguments, so only a comparison can be given aliases.
        if needs_aliases and fn is torch.equal and not torch.compiler.is_dynamo_compiling():
            return _call_on_aliases(host, fn, args, kwargs or {})
        return host.__torch_function__(fn, _host_types(types, host), args, kwargs or {})

    added: dict[str, Any] = {}
    if needs_aliases:
        added = _methods_that_test_types(host)
        added["__torch_dispatch__"] = classmethod(__torch_dispatch__)
    torch_function = inspect.getattr_static(host, "__torch_function__")
    if torch_function is not _compat.disabled_torch_function_impl:
        added["__torch_function__"] = classmethod(__torch_function__)
    return added | body


@functools.cache
def _slots(host: type) -> list[Any]:
    values = (value for base in host.__mro__ for value in vars(base).values())
    return [value for value in values if isinstance(value, MemberDescriptorType)]


def _copy_slots(source: torch.Tensor, target: torch.Tensor, host: type) -> None:
    for slot in _slots(host):
        if hasattr(source, slot.__name__):
            slot.__set__(target, slot.__get__(source))


def _call_on_aliases(
    host: type, fn: Callable[..., Any], args: Any, kwargs: Any, *, reshapes: bool = False
) -> Any:
    aliases: dict[int, torch.Tensor] = {}
    originals: dict[int, torch.Tensor] = {}

    def alias_of(t: torch.Tensor) -> torch.Tensor:
        if type(t) is host or not isinstance(t, host) or parts_of(type(t)).host is not host:
            return t
        if id(t) not in aliases:
            alias = aliases[id(t)] = _compat.as_subclass_without_state(t, host)
            object.__setattr__(alias, "__dict__", t.__dict__)
            _copy_slots(t, alias, host)
            originals[id(alias)] = t
        return aliases[id(t)]

    def aliased(value: Any) -> Any:
        # A mapping keeps its identity, since the method may fill it, as it does a state dict.
        return value if isinstance(value, Mapping) else map_tensors(alias_of, value)

    out = fn(*map(aliased, args), **{name: aliased(value) for name, value in kwargs.items()})
    for alias in aliases.values():
        _copy_slots(alias, originals[id(alias)], host)
        if reshapes:
            _compat.copy_sizes_and_strides(originals[id(alias)], alias)
    return map_tensors(lambda t: originals.get(id(t), t), out)


def _host_types(classes: Any, host: type) -> tuple[type, ...]:
    return tuple(
        host if c.__bases__[0] is host and issubclass(c, AnnotatedTensor) else c for c in classes
    )


def _methods_that_test_types(host: type) -> dict[str, Any]:
    """Public methods such as quanto's `equal`, which compare `type(self)` with their class."""

    def on_aliases(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return method(self, *args, **kwargs)
            out = _call_on_aliases(host, method, (self, *args), kwargs)
            if any(t.grad_fn is not None for t in tensors_in(out)):
                # Its gradient would end at an alias.
                return method(self, *args, **kwargs)
            return out

        return call

    own = (base for base in reversed(host.__mro__) if base not in nn.Parameter.__mro__)
    methods = {name: value for base in own for name, value in vars(base).items()}
    return {
        name: on_aliases(method)
        for name, method in methods.items()
        if inspect.isfunction(method) and name == name.strip("_") and callers.calls_type(method)
    }


BODY_HOOKS.append(_overrides)
