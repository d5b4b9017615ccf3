"""Following a bucket's members while the model changes around them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .. import _compat
from ..errors import SubclassError
from .payloads import is_encoded, obstacle

START_AGAIN = "Call unflatten(), then flatten the model and build its optimizer again."


def names_by_id(model: nn.Module) -> dict[int, list[str]]:
    """Every name of every parameter; a tied one has several."""
    names: dict[int, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(param), []).append(name)
    return names


def listing(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class _Entries:
    """What some modules held in one of their tables. The check runs each step, so it loops in C."""

    def __init__(self, table: Callable[[Any], Any], where: list[tuple[nn.Module, str]]):
        self._table = table
        self._owners = [vars(owner) for owner, _ in where]
        self._keys = [key for _, key in where]
        self._held = [table(vars(owner))[key] for owner, key in where]

    def unchanged(self) -> bool:
        now = map(operator.getitem, map(self._table, self._owners), self._keys)
        try:
            return all(map(operator.is_, now, self._held))
        except KeyError:
            return False


def _unaliased(module: nn.Module) -> nn.Module:
    return _unaliased(module._sk_module) if isinstance(module, _compat.ModuleAlias) else module


class Slots:
    """The places in a model that hold some parameters, and the modules on the way to them."""

    def __init__(self, model: nn.Module, names: Sequence[Sequence[str]]) -> None:
        holders = {"": _unaliased(model)}
        children: list[tuple[nn.Module, str]] = []

        def holder(path: str) -> nn.Module:
            if path not in holders:
                above, _, key = path.rpartition(".")
                children.append((holder(above), key))
                holders[path] = _unaliased(_compat.children_in(vars(holders[above]))[key])
            return holders[path]

        paths = [name.rpartition(".") for tied in names for name in tied]
        params = [(holder(path), key) for path, _, key in paths]
        self._params = _Entries(_compat.parameters_in, params)
        self._children = _Entries(_compat.children_in, children)

    def unchanged(self) -> bool:
        return self._params.unchanged() and self._children.unchanged()


def successors(
    model: nn.Module, members: Sequence[nn.Parameter], names: Sequence[list[str]], retie: bool
) -> tuple[list[nn.Parameter], list[list[str]]]:
    """The parameter that stands for each member now, and its names.

    `Module.to` and loading may give each name of a tied member its own new parameter. With
    `retie` the last one takes all the places, as its values would in a load that copies.
    """
    by_name = dict(model.named_parameters(remove_duplicate=False))
    by_id = names_by_id(model)
    found, untied = [], []
    for member, known in zip(members, names, strict=True):
        # Pruning and parametrizations keep the parameter and move it to another name.
        held = [name for name in known if name in by_name] or by_id.get(id(member))
        if not held:
            raise SubclassError(f"{known[0]} was flattened and has left the model.\n{START_AGAIN}")
        param = by_name[held[-1]]
        others = [name for name in held if by_name[name] is not param]
        if others and not retie and not all(_aliases(by_name[name], param) for name in others):
            raise SubclassError(
                f"{listing(held)} were tied when they were flattened, and no longer are.\n"
                f"Tie them again, or: {START_AGAIN}"
            )
        found.append(param)
        untied += [(name, param) for name in others]
    if len(set(map(id, found))) < len(found):
        twice = next(param for param in found if sum(param is other for other in found) > 1)
        raise SubclassError(
            f"{listing(by_id[id(twice)])} were tied after they were flattened.\n{START_AGAIN}"
        )
    for member, param, known in zip(members, found, names, strict=True):
        if (param is not member or is_encoded(param)) and (reason := obstacle(param)):
            raise SubclassError(
                f"{known[0]} was flattened, then replaced by a parameter that {reason}.\n"
                f"{START_AGAIN}"
            )
    for name, param in untied:
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, param)
    by_id = names_by_id(model) if untied else by_id
    return found, [by_id[id(param)] for param in found]


def _aliases(one: torch.Tensor, other: torch.Tensor) -> bool:
    same_view = one.shape == other.shape and one.stride() == other.stride()
    return same_view and not obstacle(one) and one.data_ptr() == other.data_ptr()
