"""Choosing a model's parameters by name or by predicate."""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from ..errors import ArgumentError

Where = str | Callable[[str, nn.Parameter], bool]


@dataclass
class Match:
    """One parameter with every place that holds it; there are several if it is tied."""

    param: nn.Parameter
    names: list[str] = field(default_factory=list)
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)


def require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"{caller}: `model` is a {type(model).__name__}.\nPass a torch.nn.Module."
        )


def every_parameter(model: nn.Module) -> list[Match]:
    """Each distinct parameter of the model, in the order of `named_parameters()`."""
    found: dict[int, Match] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)
        for key, param in own:
            match = found.setdefault(id(param), Match(param))
            match.names.append(f"{prefix}.{key}" if prefix else key)
            if not any(holder is module and name == key for holder, name in match.slots):
                match.slots.append((module, key))
    return list(found.values())


def _is_predicate(where: object) -> bool:
    if isinstance(where, type) or not callable(where):
        return False
    try:
        inspect.signature(where).bind("name", "param")
    except TypeError:
        return False
    except ValueError:
        # A built-in function may have no signature.
        return True
    return True


def select(model: nn.Module, where: Where, caller: str) -> list[Match]:
    """The parameters for which any of their names matches. Matching nothing is an error."""
    require_module(model, caller)
    if not (isinstance(where, str) or _is_predicate(where)):
        raise ArgumentError(
            f"{caller}: `where` is {where!r}.\n"
            'Pass a glob such as "*.weight", or a function (name, param) -> bool.'
        )

    def wanted(name: str, param: nn.Parameter) -> bool:
        return fnmatch.fnmatchcase(name, where) if isinstance(where, str) else where(name, param)

    every = every_parameter(model)
    chosen = [match for match in every if any(wanted(name, match.param) for name in match.names)]
    if not chosen:
        names = ", ".join(match.names[0] for match in every[:6]) + ", ..." * (len(every) > 6)
        raise ArgumentError(
            f"{caller}: where={where!r} matches no parameter of {type(model).__name__}.\n"
            + (f"Match a whole name, such as: {names}" if every else "It has none.")
        )
    return chosen
