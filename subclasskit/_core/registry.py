"""The classes that the program has defined, by a name that is stable across runs."""

from __future__ import annotations

import functools
import sys
from typing import Literal

import torch

from ..errors import ArgumentError, DefinitionError

Kind = Literal["annotation", "wrapper"]

_CLASSES: dict[str, type] = {}
_ENTRIES: dict[type, tuple[str, Kind]] = {}


def location(cls: type) -> str:
    # A spawned process runs the main script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def add(cls: type, kind: Kind, name: str | None = None) -> None:
    """Records `cls` under `name`, by default its module and qualified name.

    A class that is defined again in the same place, as in a notebook, takes over the name.
    """
    if name is not None and not (isinstance(name, str) and name):
        raise DefinitionError(
            f"The name of {cls.__name__} is {name!r}.\nPass a string that is not empty."
        )
    name = name or location(cls)
    holder = _CLASSES.get(name)
    if holder is not None and location(holder) != location(cls):
        raise DefinitionError(
            f"{location(cls)} asks for the name {name!r}, which {location(holder)} has.\n"
            "Checkpoints find a class by its name, so give one of them another."
        )
    _CLASSES[name] = cls
    _ENTRIES[cls] = (name, kind)
    if name == location(cls):
        torch.serialization.add_safe_globals([cls])


def kind_of(cls: type) -> Kind | None:
    """What exactly this class was defined as; None for generated and unknown classes."""
    entry = _ENTRIES.get(cls)
    return entry[1] if entry else None


def name_of(cls: type) -> str:
    return _ENTRIES[cls][0]


def lookup(name: str) -> type:
    """The class with this stable name. Nothing is ever imported to find it."""
    cls = _CLASSES.get(name)
    if cls is None:
        last = name.rpartition(".")[2]
        near = [known for known in _CLASSES if known.rpartition(".")[2] == last]
        hint = f" If it is now {near[0]}, define that with name={name!r}." if near else ""
        raise ArgumentError(
            f"No class named {name!r} has been defined.\nImport its module before loading.{hint}"
        )
    return cls


def reference(cls: type) -> type | str:
    """How a pickle refers to `cls`: as itself if it can be imported, else by its stable name.

    A name given to the decorator always wins, since it stays valid when the class moves.
    """
    if cls not in _ENTRIES:
        return cls
    if is_importable(cls) and name_of(cls) == location(cls):
        return cls
    return vars(cls).get("_sk_reference", name_of(cls))


def is_importable(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    found = functools.reduce(lambda a, b: getattr(a, b, None), cls.__qualname__.split("."), module)
    return found is cls


def resolve(ref: type | str) -> type:
    """The inverse of `reference`."""
    return lookup(ref) if isinstance(ref, str) else ref
