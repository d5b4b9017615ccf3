"""Choosing a model's parameters by name or by predicate."""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .._core.module_tree import (
    Entry,
    named_modules,
    named_slots,
    unique_tensors,
    without_wrapper_levels,
)
from ..errors import ArgumentError

Where = str | Callable[[str, nn.Parameter], bool]
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"{caller}: `model` is a {type(model).__name__}.\nPass a torch.nn.Module."
        )


def _is_predicate(where: object) -> bool:
    if isinstance(where, type) or not callable(where):
        return False
    try:
        inspect.signature(where).bind("name", "param")
    except (TypeError, ValueError) as error:
        # A built-in function may have no signature, which raises ValueError.
        return isinstance(error, ValueError)
    return True


def select(model: nn.Module, where: Where, caller: str) -> list[Entry]:
    """The parameters that match under any of their names. It is an error if none does.

    A name may have or lack the levels that `torch.compile` and `checkpoint_wrapper` add.
    """
    require_module(model, caller)
    if not (isinstance(where, str) or _is_predicate(where)):
        raise ArgumentError(
            f"{caller}: `where` is {where!r}.\n"
            'Pass a glob such as "*.weight", or a function (name, param) -> bool.'
        )

    def wanted(name: str, param: Any) -> bool:
        return fnmatch.fnmatchcase(name, where) if isinstance(where, str) else where(name, param)

    slots = named_slots(named_modules(model, attribute_paths=True))
    every = unique_tensors({name: slot for name, slot in slots.items() if slot.is_parameter})

    def matching(*spellings: Callable[[str], str]) -> list[Entry]:
        return [
            entry
            for entry in every
            if any(wanted(spell(name), entry.tensor) for spell in spellings for name in entry.names)
        ]

    if isinstance(where, str):
        chosen = matching(str, without_wrapper_levels)
    else:
        # A predicate may be there to exclude a name, so both spellings cannot count at once.
        chosen = matching(str) or matching(without_wrapper_levels)
    if not chosen:
        names = ", ".join(entry.names[0] for entry in every[:6]) + ", ..." * (len(every) > 6)
        raise ArgumentError(
            f"{caller}: where={where!r} matches no parameter of {type(model).__name__}.\n"
            + (f"Match a whole name, such as: {names}" if every else "It has none.")
        )
    return chosen
