"""Writing a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ... import _torch
from ...errors import ArgumentError
from ...parameters import annotations_of
from .. import links
from ..batches import collector_paused
from ..formats import files
from ..formats.contents import Writer, declared_extra_state
from ..selection import require_module
from ..traversal import Entry, Slot, every_module, every_slot, every_tensor, with_extra_state
from . import container, exposed_wrappers


@collector_paused()
def save(model: nn.Module, path: files.Path) -> None:
    """Writes the model's parameters, buffers and extra state to one safetensors file.

    Wrappers are stored as their fields, never as dense values. An old file is replaced whole or
    not at all.
    """
    require_module(model, "sk.save")
    path = files.checked_path(path, "sk.save")
    slots, extra_state = _state(model)
    entries = every_tensor(slots)
    names = {id(entry.tensor): entry.names[0] for entry in entries}
    tensors: dict[str, torch.Tensor] = {}

    def store(tensor: torch.Tensor, where: str) -> str:
        key = container.unused_key(where, tensors)
        tensors[key] = tensor
        return key

    writer, records = Writer(store), {}
    for entry in entries:
        if any(slots[name].persistent for name in entry.names):
            records[entry.names[0]] = _record(entry, names, writer)
            continue
        # Only a meta model needs a non-persistent buffer, and loading says so if it is absent.
        stored = len(tensors)
        try:
            records[entry.names[0]] = _record(entry, names, writer)
        except ArgumentError:
            while len(tensors) > stored:
                tensors.popitem()

    header = files.new_header("checkpoint")
    header["entries"] = records
    header["exposed"] = exposed_wrappers.recorded(model, tensors)
    header["non_persistent"] = [name for name, slot in slots.items() if not slot.persistent]
    header["extra_state"] = {
        name: writer.value(module.get_extra_state(), name, declared_extra_state(module))
        for name, module in extra_state.items()
    }
    container.write(path, tensors, header)


def _record(entry: Entry, names: Mapping[int, str], writer: Writer) -> dict[str, Any]:
    tensor, (name, *tied) = entry.tensor, entry.names
    record: dict[str, Any] = writer.payload(tensor, name)
    if not entry.is_parameter:
        record["buffer"] = True
    if tensor.requires_grad and (entry.is_parameter or tensor.is_leaf):
        record["requires_grad"] = True
    if tied:
        record["tied"] = tied
    if found := annotations_of(tensor):
        record["annotations"] = writer.annotations(links.linked(found, names), name)
    return record


def _state(model: nn.Module) -> tuple[dict[str, Slot], dict[str, nn.Module]]:
    """The model's slots and modules with extra state, if these are all the state that it has."""
    modules = every_module(model)
    if not any(_torch.customizes_state_dict(module) for _, module in modules):
        return every_slot(modules), with_extra_state(modules)

    # This also runs the hooks that bring the parameters up to date.
    state = model.state_dict(keep_vars=True)
    slots, extra_state = every_slot(modules), with_extra_state(modules)
    held = {_memory(slot.get()) for slot in slots.values()}
    for key, value in state.items():
        # A hook that only renames, converts or slices what is in a slot loses nothing.
        if key in slots or key.endswith(_torch.EXTRA_STATE_KEY) or _memory(value) in held:
            continue
        raise ArgumentError(
            f"{key} cannot be stored: a hook adds it to the state_dict, and it is in no parameter "
            "or buffer.\nKeep it in a buffer or in get_extra_state, or use torch.save."
        )
    return slots, extra_state


def _memory(value: object) -> tuple[str, int]:
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        with contextlib.suppress(RuntimeError, NotImplementedError):
            return "storage", _torch.storage_identity(value)
    return "object", id(value)
