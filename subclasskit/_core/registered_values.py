"""Classes of field values that files hold by name, as the state that the user's functions give."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError, DefinitionError
from .registry import location


class Registration(NamedTuple):
    cls: type
    name: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


BY_CLASS: dict[type, Registration] = {}
_BY_NAME: dict[str, Registration] = {}


def add(new: Registration) -> None:
    """A class that is defined again in the same place, as in a notebook, takes over the name."""
    holder = _BY_NAME.get(new.name)
    if holder is not None and location(holder.cls) != location(new.cls):
        raise DefinitionError(
            f"{location(new.cls)} asks for the name {new.name!r}, which {location(holder.cls)} "
            "has.\nFiles find a value's class by its name, so give one of them another."
        )
    BY_CLASS[new.cls] = _BY_NAME[new.name] = new


def to_state(value: Any, where: str) -> tuple[str, Any]:
    """The name and the state of a value whose class is registered."""
    found = BY_CLASS[type(value)]
    try:
        state = found.to_state(value)
    except Exception as error:
        raise ArgumentError(
            f"{where} cannot be stored: the to_state of {found.name!r} raised {error!r:.200}.\n"
            "Mend that function."
        ) from error
    if type(state) is found.cls:
        raise ArgumentError(
            f"{where} cannot be stored: the to_state of {found.name!r} returned another "
            f"{found.cls.__name__}.\nReturn numbers, strings, tensors or containers of them."
        )
    return found.name, state


def from_state(name: str, state: Any, where: str) -> Any:
    """Pickles name this function, so its path and arguments may never change."""
    found = _BY_NAME.get(name)
    if found is None:
        raise ArgumentError(
            f"{where} holds a value of {name!r}, which is not registered.\n"
            f"Call sk.register_value(cls, {name!r}, to_state, from_state) before loading."
        )
    try:
        return found.from_state(state)
    except Exception as error:
        raise ArgumentError(
            f"{where} cannot be loaded: the from_state of {name!r} raised {error!r:.200}.\n"
            "Make that function take the state that was saved."
        ) from error


torch.serialization.add_safe_globals([from_state])


class _Pickled:
    """Unpickles as the registered value, by a call that default `torch.load` allows."""

    def __init__(self, value: Any, where: str) -> None:
        name, state = to_state(value, where)
        self._arguments = name, for_pickle(state, where), where

    def __reduce__(self) -> tuple[Any, ...]:
        return from_state, self._arguments


def for_pickle(value: Any, where: str, above: tuple[int, ...] = ()) -> Any:
    """What to pickle in place of `value`, so that registered values in it go by name."""
    kind = type(value)
    if kind in BY_CLASS:
        return _Pickled(value, where)
    if not BY_CLASS or kind not in (list, tuple, dict) or id(value) in above:
        return value
    old = dict(value.items() if kind is dict else enumerate(value))
    new = {k: for_pickle(item, f"{where}.{k}", (*above, id(value))) for k, item in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    return new if kind is dict else kind(new.values())
