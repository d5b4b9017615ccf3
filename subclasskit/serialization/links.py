"""Copying and comparing the fields of annotations. The model's own tensors go by name."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._core import fields
from ..parameters.annotations import Annotations

# How many levels of wrappers and containers a file may hold.
MAX_DEPTH = 32

_ATOMS = {type(None), bool, int, float, str}


@dataclasses.dataclass(frozen=True)
class Link:
    """Stands for one of the model's own tensors in the field of an annotation."""

    name: str


def linked(found: Annotations, names: Mapping[int, str]) -> Annotations:
    """A copy in which each tensor whose id is in `names` has become a `Link`."""
    return _map(found, lambda leaf: Link(names[id(leaf)]) if id(leaf) in names else leaf)


def resolved(found: Annotations, find: Callable[[str], torch.Tensor]) -> Annotations:
    """A copy in which each `Link` has become the tensor that `find` gives for its name."""
    return _map(found, lambda leaf: find(leaf.name) if type(leaf) is Link else leaf)


def is_constant(found: Annotations) -> bool:
    return all(type(value) in _ATOMS for values in found.values() for value in values.values())


def _map(found: Annotations, change: Callable[[Any], Any]) -> Annotations:
    return {
        cls: {name: _rebuilt(value, change, ()) for name, value in values.items()}
        for cls, values in found.items()
    }


def _rebuilt(value: Any, change: Callable[[Any], Any], inside: tuple[int, ...]) -> Any:
    """Lists, dicts and sets are copied; any other object only if something in it changes."""
    kind = type(value)
    if kind in _ATOMS or id(value) in inside or len(inside) > MAX_DEPTH:
        return value
    inside += (id(value),)
    if kind in (list, set):
        return kind(_rebuilt(item, change, inside) for item in value)
    if kind in (dict, OrderedDict):
        return kind((key, _rebuilt(item, change, inside)) for key, item in value.items())
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return tuple.__new__(kind, [_rebuilt(item, change, inside) for item in value])
    if kind is Link or not dataclasses.is_dataclass(kind):
        return change(value)
    result = value
    for field in dataclasses.fields(kind):
        old = getattr(value, field.name, None)
        new = _rebuilt(old, change, inside)
        if new is not old:
            result = copy.copy(value) if result is value else result
            object.__setattr__(result, field.name, new)
    return result


def same(a: Any, b: Any) -> bool:
    """Whether a field's value is unchanged. A tensor may have moved to another device."""
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if (a.shape, a.dtype) != (b.shape, b.dtype) or a.is_meta or b.is_meta:
            return fields.equal(a, b)
        b = b.to(a.device)
        return bool(((a == b) | ((a != a) & (b != b))).all())
    if type(a) is not type(b):
        return False
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if dataclasses.is_dataclass(a):
        names = [field.name for field in dataclasses.fields(a)]
        return all(same(getattr(a, name, None), getattr(b, name, None)) for name in names)
    return fields.equal(a, b)
