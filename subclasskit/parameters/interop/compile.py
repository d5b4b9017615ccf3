"""What compile and export need of an annotated parameter: a flatten protocol, and its methods."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from ..._compat import callers
from ..annotations import Annotations, add_classes, annotations_of
from ..class_cache import BODY_HOOKS, ClassParts, definitions
from ..parameter import DEFINITION_HOOKS


class _Context:
    """A tensor class's flatten context, with the fields of the annotations beside it.

    The fields take no part in equality: dynamo guards on those that the code reads, and a
    change to any other must not cause a recompilation.
    """

    inner: Any
    annotations: Annotations

    def __eq__(self, other: object) -> bool:
        return self.inner == _inner(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.inner)

    def __repr__(self) -> str:
        return repr(self.inner)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Context:
        return _context(copy.deepcopy(self.inner, memo), self.annotations)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Only the compile cache pickles this, and a field may hold anything.
        return _context, (self.inner, {})


# Dynamo unpacks the context of a DTensor, and libraries index their own.
_CONTAINERS = {
    kind: type(f"_{kind.__name__.title()}Context", (_Context, kind), {})
    for kind in (tuple, list, dict)
}


def _context(inner: Any, annotations: Annotations) -> _Context:
    container = _CONTAINERS.get(type(inner))
    context = _Context() if container is None else container(inner)
    context.inner, context.annotations = inner, annotations
    return context


def _inner(context: Any) -> Any:
    return context.inner if isinstance(context, _Context) else context


class _Inlined:
    """An annotation's method on a wrapper, in a form that dynamo traces into.

    Dynamo puts a wrapper's bound method in the graph whole. It could then return only tensors,
    and nothing would guard the fields that it reads.
    """

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, instance: Any, cls: Any = None) -> Any:
        method = getattr(self.owner, self.name)
        return method if instance is None else functools.partial(method, instance)


class _Method(property):
    """An annotation's method on a plain parameter. It is an ordinary bound method in eager code.

    Strict export forgets the class of a parameter and refuses its bound methods. Compile knows
    the class, and traces the getter of a property.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__(lambda instance: functools.partial(method, instance))
        self.method = method
        # Compile guards on `Cls.name.fget`, and `Cls.name` is the function itself.
        vars(method)["fget"] = self.fget

    def __get__(self, instance: Any, cls: Any = None) -> Any:
        if instance is None:
            return self.method
        bind = functools.partial if torch.compiler.is_exporting() else types.MethodType
        return bind(self.method, instance)


def _make_methods_exportable(cls: type) -> None:
    for name, member in list(vars(cls).items()):
        if not inspect.isfunction(member):
            continue
        if not name.startswith("__") and not hasattr(torch.Tensor, name):
            setattr(cls, name, _Method(member))
        # Dynamo follows `super()` only to a plain function, and that matters more.
        for base, called in itertools.product(cls.__mro__[1:], callers.names_beside_super(member)):
            if isinstance(vars(base).get(called), _Method):
                setattr(base, called, getattr(base, called))


def _inlined_methods(parts: ClassParts) -> dict[str, _Inlined]:
    owners: dict[str, type] = {}
    for cls in parts.annotations:
        for name, owner in definitions(cls).items():
            if issubclass(owner, owners.get(name, object)):
                owners[name] = owner
    return {
        name: _Inlined(owner, name)
        for name, owner in owners.items()
        if isinstance(vars(owner).get(name), types.FunctionType | _Method)
        and not hasattr(parts.host, name)
    }


def _overrides(parts: ClassParts, body: dict[str, Any]) -> dict[str, Any]:
    host = parts.host
    if not hasattr(host, "__tensor_flatten__"):
        return body

    def flatten(self: torch.Tensor) -> tuple[list[str], _Context]:
        names, inner = host.__tensor_flatten__(self)
        return names, _context(inner, annotations_of(self))

    def unflatten(tensors: Any, context: Any, outer_size: Any, outer_stride: Any) -> torch.Tensor:
        out = host.__tensor_unflatten__(tensors, _inner(context), outer_size, outer_stride)
        if isinstance(context, _Context):
            add_classes(out, context.annotations)
            for values in context.annotations.values():
                vars(out).update(values)
        return out

    body = body | {
        "__tensor_flatten__": flatten,
        "__tensor_unflatten__": staticmethod(unflatten),
        **_inlined_methods(parts),
    }
    if hasattr(host, "__metadata_guard__"):
        guard = host.__metadata_guard__
        body["__metadata_guard__"] = staticmethod(lambda a, b: guard(_inner(a), _inner(b)))
    return body


BODY_HOOKS.append(_overrides)
DEFINITION_HOOKS.append(_make_methods_exportable)
