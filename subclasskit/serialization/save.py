"""Writing a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core.module_tree import Entry, Modules, named_modules, named_slots, unique_tensors
from ..errors import ArgumentError
from ..models.held import Holder
from ..models.select import require_module
from ..parameters import annotations_of
from ..parameters.class_cache import parts_of
from . import files, links, safetensors_file
from .devices import offloaded_keys
from .exposed import record_exposed
from .tensor_codec import Writer, declared_extra_state, extra_state_modules
from .versions import version_of


@files.gc_paused()
def save(model: nn.Module, path: files.Path) -> None:
    """Writes the model's parameters, buffers and extra state to one safetensors file.

    Wrappers are stored as their fields, never as dense values. An old file is replaced whole or
    not at all.
    """
    require_module(model, "sk.save")
    path = files.checked_path(path, "sk.save")
    modules = named_modules(model)
    if any(_compat.customizes_state_dict(module) for _, module in modules):
        _check_state_dict(model, modules)
    slots = named_slots(modules)
    non_persistent = [name for name, slot in slots.items() if not slot.persistent]
    for name in non_persistent:
        # It is a field with persistent=False, of an exposed wrapper.
        if isinstance(slots[name].module, Holder):
            del slots[name]
    entries = unique_tensors(slots)
    names = {id(entry.tensor): entry.names[0] for entry in entries}
    tensors: dict[str, torch.Tensor] = {}
    on_cpu: list[str] = []
    writer, records = Writer(partial(safetensors_file.add_tensor, tensors)), {}
    for entry in entries:
        stored = len(tensors)
        try:
            record = records[entry.names[0]] = _record(entry, names, writer)
            if "wrapper" in record:
                on_cpu += offloaded_keys(entry.tensor, entry.names[0])
        except ArgumentError:
            if any(slot.persistent for slot in entry.slots):
                raise
            # Only a meta model needs a non-persistent buffer, and loading says so if it is absent.
            while len(tensors) > stored:
                tensors.popitem()

    header = files.new_header("checkpoint", 1)
    header["entries"] = records
    header["exposed"] = record_exposed(model, tensors, on_cpu)
    if on_cpu:
        header["on_cpu"] = on_cpu
    header["non_persistent"] = [name for name in non_persistent if name in slots]
    header["extra_state"] = {
        name: writer.value(module.get_extra_state(), name, declared_extra_state(module))
        for name, module in extra_state_modules(modules).items()
    }
    written = [*records.values(), *header["exposed"].values()]
    header["version"] = version_of(written, header["extra_state"].values())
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
        found = links.to_links(links.persistent(found), names)
        record["annotations"] = writer.annotations(found, name)
    return record


def _check_state_dict(model: nn.Module, modules: Modules) -> None:
    """Raises if a hook adds state that is in no parameter, buffer or extra state."""
    # This also runs the hooks that bring the parameters up to date.
    state = model.state_dict(keep_vars=True)
    slots = named_slots(modules)
    held = {_memory(slot.get()) for slot in slots.values()}
    for tensor in (slot.get() for slot in slots.values()):
        held.update(_memory(vars(tensor).get(name)) for name in parts_of(type(tensor)).following)
    held.discard(_memory(None))
    for key, value in state.items():
        # A hook that only renames, converts or slices what is in a slot loses nothing.
        if key in slots or key.endswith(_compat.EXTRA_STATE_KEY) or _memory(value) in held:
            continue
        raise ArgumentError(
            f"{key} cannot be stored: a hook adds it to the state_dict, and it is in no parameter "
            "or buffer.\nKeep it in a buffer or in get_extra_state, or use torch.save."
        )


def _memory(value: object) -> tuple[str, int]:
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        with contextlib.suppress(RuntimeError, NotImplementedError):
            return "storage", _compat.storage_identity(value)
    return "object", id(value)
