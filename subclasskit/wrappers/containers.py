"""Fields that are lists, tuples or dicts of tensors.

Inside a wrapper a container is taken apart: its keys are a static field under its own name, and
each item is a tensor field under a path such as `factors.0`. So whatever handles tensor fields
handles items too. `flattened` and `nested` convert from and to the fields as the user sees them.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from .. import _compat
from ..errors import ArgumentError
from .spec import WrapperSpec

Keys = tuple[Hashable, ...] | None


@functools.lru_cache(maxsize=1024)
def item_paths(name: str, keys: Keys) -> tuple[str, ...]:
    return tuple(f"{name}.{key}" for key in keys or ())


def field_of(path: str) -> str:
    """The name of the declared field that a tensor belongs to."""
    return path.partition(".")[0]


def tensor_paths(spec: WrapperSpec, values: Mapping[str, Any]) -> Sequence[str]:
    """The keys of `values` that hold a tensor or None, in declared order."""
    if not spec.containers:
        return spec.tensor_names
    paths: list[str] = []
    for name in spec.tensor_holders:
        paths += item_paths(name, values.get(name)) if name in spec.containers else (name,)
    return paths


def all_paths(spec: WrapperSpec, values: Mapping[str, Any]) -> Sequence[str]:
    if not spec.containers:
        return spec.names
    items = (path for name in spec.containers for path in item_paths(name, values.get(name)))
    return [*spec.names, *items]


def tensors_among(spec: WrapperSpec, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {path: t for path in tensor_paths(spec, values) if (t := values.get(path)) is not None}


def update_fields(spec: WrapperSpec, state: dict[str, Any], values: Mapping[str, Any]) -> None:
    """`state.update(values)`, which also removes the items that a container has lost."""
    gone = [
        path
        for name in spec.containers.keys() & values.keys()
        for path in item_paths(name, state.get(name))
        if path not in item_paths(name, values[name])
    ]
    state.update(values)
    for path in gone:
        del state[path]


def taken_apart(spec: WrapperSpec, name: str, container: Any) -> dict[str, Any]:
    """The keys and the items of one container field."""
    field, kind = spec.field(name), spec.containers[name]
    if container is None and field.is_optional:
        return {name: None}
    if not isinstance(container, Mapping if kind is dict else list | tuple):
        raise ArgumentError(
            f"{spec.name}.{name} is a {kind.__name__} of tensors, but was given a "
            f"{type(container).__name__}.\nPass a {kind.__name__}."
        )
    items = dict(container) if kind is dict else dict(enumerate(container))
    for key, item in items.items():
        is_word = type(key) is str and key and "." not in key
        if not (is_word or (type(key) is int and str(key) not in items)):
            raise ArgumentError(
                f"{spec.name}.{name} has the key {key!r}, which cannot be part of a parameter's "
                "name.\nUse integers, or strings that are not empty and have no dot."
            )
        if not isinstance(item, torch.Tensor):
            raise ArgumentError(
                f"{spec.name}.{name}[{key!r}] is a {type(item).__name__}.\nPass only tensors in "
                f"`{name}`, and keep anything else in a static field."
            )
    keys = tuple(items)
    return {name: keys, **dict(zip(item_paths(name, keys), items.values(), strict=True))}


def flattened(spec: WrapperSpec, values: Mapping[str, Any]) -> dict[str, Any]:
    """The user's fields as a wrapper holds them."""
    flat = {**spec.hidden, **values}
    for name in spec.containers:
        if name in values:
            flat |= taken_apart(spec, name, values[name])
    return flat


def nested(spec: WrapperSpec, values: Mapping[str, Any]) -> dict[str, Any]:
    """The declared fields, as the constructor takes them. The containers are new ones."""
    return {
        f.name: put_together(spec, f.name, values) if f.name in spec.containers else values[f.name]
        for f in spec.fields
    }


def put_together(spec: WrapperSpec, name: str, values: Mapping[str, Any]) -> Any:
    kind, keys = spec.containers[name], values[name]
    if keys is None:
        return None
    items = [values[path] for path in item_paths(name, keys)]
    return dict(zip(keys, items, strict=True)) if kind is dict else kind(items)


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise ArgumentError(
        f"{self.field} cannot be changed in place, since the wrapper holds its tensors and not the "
        "container.\nWrite to one of the tensors, or assign a new container to the field."
    )


class _ReadOnlyList(list[torch.Tensor]):
    __slots__ = ("field",)
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append = clear = extend = _refuse
    insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _ReadOnlyDict(dict[Hashable, torch.Tensor]):
    __slots__ = ("field",)
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


_READ_ONLY: dict[type, Any] = {list: _ReadOnlyList, dict: _ReadOnlyDict}


def read_only(spec: WrapperSpec, name: str, value: Any) -> Any:
    """The value of a field, such that a change which the wrapper would not see raises."""
    if name in spec.containers and type(value) in _READ_ONLY:
        value = _READ_ONLY[type(value)](value)
        value.field = f"{spec.name}.{name}"
    return value


class ContainerAttribute:
    """A container field as an attribute of the class."""

    def __init__(self, name: str) -> None:
        self.name = name

    @_compat.never_compiled(callees=True)
    def __get__(self, w: Any, owner: Any = None) -> Any:
        if w is None:
            return self
        if self.name not in w.__dict__:
            raise AttributeError(f"{type(w).__name__}.{self.name} is not set", name=self.name)
        return read_only(w._sk_spec, self.name, put_together(w._sk_spec, self.name, self.shown(w)))

    def __set__(self, w: Any, value: Any) -> None:
        update_fields(w._sk_spec, w.__dict__, taken_apart(w._sk_spec, self.name, value))

    def shown(self, w: Any) -> Mapping[str, Any]:
        return w.__dict__


class _ItemAttribute:
    def __init__(self, name: str, index: int) -> None:
        self.name, self.index = name, index

    @_compat.never_compiled(callees=True)
    def __get__(self, w: Any, owner: Any = None) -> Any:
        if w is None:
            return self
        paths = item_paths(self.name, w.__dict__[self.name])
        if self.index >= len(paths):
            raise AttributeError(f"{type(w).__name__}.{self.name} has {len(paths)} items")
        return w.__dict__[paths[self.index]]


def item_attributes(spec: WrapperSpec, values: Mapping[str, Any]) -> dict[str, str]:
    """An attribute for each item, by path. The compiler reads inner tensors by such names."""
    names = {}
    for name in spec.containers:
        for index, path in enumerate(item_paths(name, values[name])):
            attribute = names[path] = f"_sk_item_{name}_{index}"
            if attribute not in vars(spec.cls):
                setattr(spec.cls, attribute, _ItemAttribute(name, index))
    return names
