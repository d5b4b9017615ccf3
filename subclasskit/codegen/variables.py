"""Noticing that a variable has been assigned, whose old value a traced graph may hold."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch

# Holding these keeps no memory to speak of alive.
_WATCHED = (int, float, str, type(None), torch.dtype, types.FunctionType)
_SPECIAL = ("__", "_sk_")


class _Space(NamedTuple):
    """Some names of a class or module, and the values that they had. A missing one has None."""

    variables: Mapping[str, Any]
    names: tuple[str, ...]
    values: tuple[Any, ...]


def _space(variables: Mapping[str, Any], names: Sequence[str]) -> _Space:
    return _Space(variables, tuple(names), tuple(map(variables.get, names)))


class Variables(NamedTuple):
    spaces: Sequence[_Space]

    @classmethod
    def of(cls, classes: Sequence[type], constants: Sequence[torch.Tensor]) -> Variables:
        """Those of these classes and their modules that hold a plain value, or such a tensor."""
        bases = {base for each in classes for base in each.__mro__ if _is_users(base)}
        modules = {sys.modules.get(base.__module__) for base in bases} - {None}
        wanted = set(map(id, constants))

        def names_in(owner: object) -> list[str]:
            public = [(n, v) for n, v in list(vars(owner).items()) if not n.startswith(_SPECIAL)]
            return [name for name, value in public if id(value) in wanted or _is_plain(value)]

        # An assignment to a class may hide the attribute of its base.
        attributes = list({name for base in bases for name in names_in(base)})
        spaces = [_space(vars(base), attributes) for base in bases]
        return cls(spaces + [_space(vars(module), names_in(module)) for module in modules])

    def are_unchanged(self) -> bool:
        for variables, names, values in self.spaces:
            if not all(map(is_, map(variables.get, names), values)):
                return False
        return True

    def without_changed(self, old: Variables) -> Variables:
        """Less the numbers and strings that `old` did not watch, or saw with other values."""
        same = {pair for s in old.spaces for pair in zip(s.names, map(id, s.values), strict=True)}

        def is_kept(name: str, value: Any) -> bool:
            return (name, id(value)) in same or type(value) not in (int, float, str)

        return Variables(
            [
                _space(variables, [name for name in names if is_kept(name, variables.get(name))])
                for variables, names, _ in self.spaces
            ]
        )


NO_VARIABLES = Variables(())


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in ("builtins", "torch", "subclasskit")


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _WATCHED)
