"""Recording and restoring annotations, whose fields refer to the model's own tensors by name."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._core import registered_values
from .._core.pytree import children, with_children
from .._core.transaction import Transaction
from .._core.warn import warn_once
from ..errors import ArgumentError, SubclassError
from ..parameters.annotations import Annotations, apply_annotations, fallback_value
from ..parameters.class_cache import parts_of, stands_for

# How many levels of wrappers and containers a file may hold.
MAX_DEPTH = 32

_CONSTANTS = {type(None), bool, int, float, str}
_CONTAINERS = (list, tuple, dict, OrderedDict)


@dataclasses.dataclass(frozen=True)
class Link:
    """Stands for one of the model's own tensors in the field of an annotation."""

    name: str


def to_links(found: Annotations, names: Mapping[int, str]) -> Annotations:
    """A copy in which each tensor whose id is in `names` has become a `Link`."""
    return _map(found, lambda leaf: Link(names[id(leaf)]) if id(leaf) in names else leaf)


def from_links(found: Annotations, find: Callable[[str], torch.Tensor]) -> Annotations:
    """A copy in which each `Link` has become the tensor that `find` gives for its name."""
    return _map(found, lambda leaf: find(leaf.name) if type(leaf) is Link else leaf)


def renamed(found: Annotations, rename: Callable[[str], str]) -> Annotations:
    return _map(found, lambda leaf: Link(rename(leaf.name)) if type(leaf) is Link else leaf)


def persistent(found: Annotations) -> Annotations:
    """The annotations without the classes and the fields that files leave out."""
    kept = {}
    for cls, values in found.items():
        if stands_for(cls):
            warn_once(
                ("unregistered class in a file", cls),
                f"{cls.__name__} is not registered, so files leave out the class and its "
                f"attributes. Call sk.register({cls.__name__}) before sk.wrap.",
            )
        elif left_out := parts_of(cls).non_persistent:
            kept[cls] = {k: v for k, v in values.items() if k not in left_out}
        else:
            kept[cls] = values
    return kept


def complete(param: torch.Tensor, name: str) -> None:
    """Gives its default to each field with an option that loading has left without a value."""
    state = vars(param)
    for key, field in parts_of(type(param)).with_options.items():
        value = state.get(key)
        is_meta = isinstance(value, torch.Tensor) and value.is_meta and not param.is_meta
        if is_meta or (key not in state and not field.persistent):
            state[key] = fallback_value(field, name)


def restore(param: torch.Tensor, found: Annotations, name: str, undo: Transaction) -> None:
    undo.save_python_state(param)
    try:
        apply_annotations(param, found)
    except SubclassError as error:
        raise ArgumentError(f"{name} cannot take its annotations back. {error}") from error


def is_record(cls: type) -> bool:
    """Whether `cls` is a dataclass or a named tuple."""
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def is_constant(found: Annotations) -> bool:
    return all(type(value) in _CONSTANTS for values in found.values() for value in values.values())


def _map(found: Annotations, fn: Callable[[Any], Any]) -> Annotations:
    return {cls: {k: _copy(v, fn, ()) for k, v in values.items()} for cls, values in found.items()}


def _copy(value: Any, fn: Callable[[Any], Any], above: tuple[int, ...]) -> Any:
    """Unlike `tree_map`, this enters only what a file can hold, and keeps unchanged dataclasses."""
    kind = type(value)
    if kind in _CONSTANTS or id(value) in above or len(above) > MAX_DEPTH:
        return value
    above += (id(value),)
    if kind is set:
        return {_copy(item, fn, above) for item in value}
    is_container = kind in _CONTAINERS or (is_record(kind) and kind is not Link)
    if not is_container or kind in registered_values.BY_CLASS:
        return fn(value)
    if (old := children(value)) is None:
        return fn(value)
    new = {key: _copy(child, fn, above) for key, child in old.items()}
    unchanged = dataclasses.is_dataclass(kind) and all(new[key] is old[key] for key in old)
    return value if unchanged else with_children(value, new)
