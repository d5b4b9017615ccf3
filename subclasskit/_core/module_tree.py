"""Where a model holds its parameters and buffers."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from .. import _compat
from ..errors import ArgumentError
from .transaction import Transaction

Modules = list[tuple[str, nn.Module]]

_MAX_LEVELS = 1000


class Slot(NamedTuple):
    """One key in the `_parameters` or `_buffers` of a module."""

    module: nn.Module
    key: str
    is_parameter: bool
    persistent: bool

    def get(self) -> torch.Tensor:
        return _compat.tensor_table(self.module, self.is_parameter)[self.key]

    def put(self, tensor: torch.Tensor, undo: Transaction) -> None:
        table, old = _compat.tensor_table(self.module, self.is_parameter), self.get()
        # A preserved module annotates whatever is put in it, during a rollback too.
        undo.save_python_state(old)
        undo.save_python_state(tensor)
        undo.on_rollback(table.__setitem__, self.key, old)
        # Not setattr, whose hooks may convert the tensor, as accelerate's do.
        table[self.key] = tensor


class Entry(NamedTuple):
    """One tensor with all its names; there are several if it is tied."""

    tensor: torch.Tensor
    names: list[str]
    # The slot for each name. A module that is used twice gives two names the same slot.
    slots: list[Slot]

    @property
    def is_parameter(self) -> bool:
        return self.slots[0].is_parameter

    def distinct_slots(self) -> list[Slot]:
        return list({(id(slot.module), slot.key): slot for slot in self.slots}.values())


def named_modules(model: nn.Module, *, attribute_paths: bool = False) -> Modules:
    """Each module with the prefix of its names, once for each way that leads to it.

    As in a `state_dict`, the names are the same whether or not a module is compiled or
    checkpointed. With `attribute_paths` they are those of `named_parameters()`.
    """
    if attribute_paths:
        # A module may override `named_modules`, and `named_parameters` then follows it.
        named = model.named_modules(remove_duplicate=False)
        return [(f"{name}." if name else "", module) for name, module in named]
    hidden = _compat.WRAPPED_MODULE_KEYS
    found, waiting = [], [("", model)]
    while waiting:
        prefix, module = item = waiting.pop()
        found.append(item)
        if len(prefix) > _MAX_LEVELS and prefix.count(".") > _MAX_LEVELS:
            raise ArgumentError(
                f"The module {prefix:.60}... is more than {_MAX_LEVELS} levels deep, so it must "
                "hold itself.\nKeep a reference to a parent in a list or a weakref."
            )
        for key, child in reversed(_compat.child_table(module).items()):
            if child is not None:
                waiting.append((prefix if key in hidden else f"{prefix}{key}.", child))
    return found


def without_wrapper_levels(path: str) -> str:
    """An attribute path as a `state_dict` has it, whether or not a module is compiled."""
    return ".".join(key for key in path.split(".") if key not in _compat.WRAPPED_MODULE_KEYS)


def named_slots(modules: Modules) -> dict[str, Slot]:
    """The slots that hold a tensor, by name. A module that is used twice gives each two names."""
    found = {}
    for prefix, module in modules:
        for key, tensor in _compat.tensor_table(module, True).items():
            if tensor is not None:
                found[prefix + key] = Slot(module, key, True, True)
        for key, tensor in _compat.tensor_table(module, False).items():
            if tensor is not None:
                found[prefix + key] = Slot(module, key, False, _compat.is_persistent(module, key))
    return found


def unique_tensors(slots: dict[str, Slot]) -> list[Entry]:
    found: dict[int, Entry] = {}
    for name, slot in slots.items():
        tensor = slot.get()
        if id(tensor) in found:
            found[id(tensor)].names.append(name)
            found[id(tensor)].slots.append(slot)
        else:
            found[id(tensor)] = Entry(tensor, [name], [slot])
    return list(found.values())
