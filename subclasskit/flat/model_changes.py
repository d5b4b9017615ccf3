"""Following a bucket's members while the model changes around them."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from .. import _compat
from .._core import module_tree
from ..errors import SubclassError
from .layout import is_same_view
from .unwrapping import is_encoded, why_not_flattenable

START_AGAIN = "Call unflatten(), then flatten the model and build its optimizer again."


def named_parameters(model: nn.Module) -> dict[int, module_tree.Entry]:
    """The parameters by id, each with all its names; a tied one has several."""
    slots = module_tree.named_slots(module_tree.named_modules(model, attribute_paths=True))
    entries = module_tree.unique_tensors(
        {n: slot for n, slot in slots.items() if slot.is_parameter}
    )
    return {id(entry.tensor): entry for entry in entries}


def join_names(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _unaliased(module: nn.Module) -> nn.Module:
    return _unaliased(module._sk_module) if isinstance(module, _compat.ModuleAlias) else module


class ModuleSnapshot:
    """What a model holds under some parameter names, and the modules on the way to them."""

    def __init__(self, model: nn.Module, names: Sequence[Sequence[str]]) -> None:
        held = {}
        for name in (name for tied in names for name in tied):
            owner, path = model, name.split(".")
            for depth, key in enumerate(path, 1):
                state = vars(_unaliased(owner))
                table = _compat.parameters_in if depth == len(path) else _compat.children_in
                owner = table(state)[key]
                held[id(state), key] = table, state, key, owner
        columns = zip(*held.values(), strict=True) if held else [()] * 4
        self._tables, self._states, self._keys, self._held = columns

    def modules(self) -> list[nn.Module]:
        return [held for held in self._held if isinstance(held, nn.Module)]

    def unchanged(self) -> bool:
        # This runs at each step, so it loops in C.
        now = map(operator.getitem, map(operator.call, self._tables, self._states), self._keys)
        try:
            return all(map(operator.is_, now, self._held))
        except KeyError:
            return False


class WeakModel:
    """Follows a model without keeping it alive, and says when the last of its modules has gone.

    The root may go first, as a `ModuleList` does that was made only to flatten its items.
    """

    def __init__(
        self, model: nn.Module, names: Sequence[Sequence[str]], on_last: Callable[[], None]
    ) -> None:
        self.snapshot = ModuleSnapshot(model, names)
        self._on_last = weakref.WeakMethod(on_last)
        # The callbacks hold this object weakly, so that it is in no cycle itself.
        find = weakref.ref(self)

        def gone(ref: object) -> None:
            if (watcher := find()) is not None and not sys.is_finalizing():
                watcher._gone(ref)

        self._refs = [weakref.ref(module, gone) for module in (model, *self.snapshot.modules())]
        self.root, self._alive = self._refs[0], len(self._refs)

    def _gone(self, ref: object) -> None:
        self._alive -= 1
        if not self._alive and (on_last := self._on_last()) is not None:
            on_last()
        if ref is self.root:
            self.snapshot = ModuleSnapshot(nn.Module(), [])  # The old one holds the other modules.


def model_of(members: Sequence[nn.Parameter], names: Sequence[Sequence[str]]) -> nn.Module:
    """Empty modules that hold these parameters under these names."""
    model = nn.Module()
    for member, tied in zip(members, names, strict=True):
        for *path, key in (name.split(".") for name in tied):
            owner = model
            for part in path:
                owner = _compat.children_in(vars(owner)).setdefault(part, nn.Module())
            _compat.parameters_in(vars(owner))[key] = member
    return model


def current_members(
    model: nn.Module, members: Sequence[nn.Parameter], names: Sequence[list[str]], retie: bool
) -> tuple[list[Any], list[list[str]]]:
    """The parameter that the model now holds for each member, and that parameter's names.

    `Module.to` and loading may give each name of a tied member its own new parameter. With
    `retie` the last of them takes all the names, as its values would in a load that copies.
    """
    entries = named_parameters(model)
    by_name = {name: entry.tensor for entry in entries.values() for name in entry.names}
    found, untied = [], []
    for member, known in zip(members, names, strict=True):
        held = [name for name in known if name in by_name]
        # Pruning and parametrizations keep the parameter and move it to another name.
        if not held and id(member) in entries:
            held = entries[id(member)].names
        if not held:
            raise SubclassError(f"{known[0]} was flattened and has left the model.\n{START_AGAIN}")
        param = by_name[held[-1]]
        others = [name for name in held if by_name[name] is not param]
        twins = (by_name[name] for name in others)
        if not retie and any(why_not_flattenable(t) or not is_same_view(t, param) for t in twins):
            raise SubclassError(
                f"{join_names(held)} were tied when they were flattened, and no longer are.\n"
                f"Tie them again, or: {START_AGAIN}"
            )
        found.append(param)
        untied += [(name, param) for name in others]
    if len(set(map(id, found))) < len(found):
        twice = next(param for param in found if sum(param is other for other in found) > 1)
        raise SubclassError(
            f"{join_names(entries[id(twice)].names)} were tied after they were flattened.\n"
            f"{START_AGAIN}"
        )
    for member, param, known in zip(members, found, names, strict=True):
        if (param is not member or is_encoded(param)) and (reason := why_not_flattenable(param)):
            raise SubclassError(
                f"{known[0]} was flattened, then replaced by a parameter that {reason}.\n"
                f"{START_AGAIN}"
            )
    for name, param in untied:
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, param)
    entries = named_parameters(model) if untied else entries
    return found, [entries[id(param)].names for param in found]
