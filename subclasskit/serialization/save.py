"""Writing a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core.module_tree import (
    Entry,
    Slot,
    named_modules,
    named_slots,
    unique_tensors,
    with_extra_state,
)
from ..errors import ArgumentError
from ..models.select import require_module
from ..parameters import annotations_of
from . import exposed, files, links, safetensors_file
from .batching import collector_paused
from .tensor_codec import Writer, declared_extra_state


@collector_paused()
def save(model: nn.Module, path: files.Path) -> None:
    """Writes the model's parameters, buffers and extra state to one safetensors file.

    Wrappers are stored as their fields, never as dense values. An old file is replaced whole or
    not at all.
    """
    require_module(model, "sk.save")
    path = files.checked_path(path, "sk.save")
    slots, extra_state = _state(model)
    entries = unique_tensors(slots)
    names = {id(entry.tensor): entry.names[0] for entry in entries}
    tensors: dict[str, torch.Tensor] = {}

    def store(tensor: torch.Tensor, where: str) -> str:
        key = safetensors_file.unused_key(where, tensors)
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
    header["exposed"] = exposed.recorded(model, tensors)
    header["non_persistent"] = [name for name, slot in slots.items() if not slot.persistent]
    header["extra_state"] = {
        name: writer.value(module.get_extra_state(), name, declared_extra_state(module))
        for name, module in extra_state.items()
    }
    safetensors_file.write(path, tensors, header)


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
    modules = named_modules(model)
    if not any(_compat.customizes_state_dict(module) for _, module in modules):
        return named_slots(modules), with_extra_state(modules)

    # This also runs the hooks that bring the parameters up to date.
    state = model.state_dict(keep_vars=True)
    slots, extra_state = named_slots(modules), with_extra_state(modules)
    held = {_memory(slot.get()) for slot in slots.values()}
    for key, value in state.items():
        # A hook that only renames, converts or slices what is in a slot loses nothing.
        if key in slots or key.endswith(_compat.EXTRA_STATE_KEY) or _memory(value) in held:
            continue
        raise ArgumentError(
            f"{key} cannot be stored: a hook adds it to the state_dict, and it is in no parameter "
            "or buffer.\nKeep it in a buffer or in get_extra_state, or use torch.save."
        )
    return slots, extra_state


def _memory(value: object) -> tuple[str, int]:
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        with contextlib.suppress(RuntimeError, NotImplementedError):
            return "storage", _compat.storage_identity(value)
    return "object", id(value)
