"""Writing a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core.module_tree import Entry, Modules, Slot, named_modules, named_slots, unique_tensors
from ..errors import ArgumentError
from ..models.held import Holder
from ..models.select import Where, as_selection, matching, require_module, tensors_of, weight_name
from ..parameters import annotations_of
from ..parameters.class_cache import parts_of
from . import files, links, safetensors_file
from .devices import offloaded_keys
from .exposed import record_exposed
from .tensor_codec import Writer, declared_extra_state, extra_state_modules
from .versions import version_of


@files.gc_paused()
def save(model: nn.Module, path: files.Path, *, where: Where = "*") -> None:
    """Writes the model's parameters, buffers and extra state to one safetensors file.

    Wrappers are stored as their fields, never as dense values. An old file is replaced whole or
    not at all. `where` chooses a part of the model, which `sk.load(..., strict=False)` reads. It
    matches buffers too, and the fields of an exposed wrapper by their own names or by its name.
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
    stateful, left_out = extra_state_modules(modules), set()
    if where != "*":
        chosen = _chosen(model, where, stateful)
        left_out = {name for name, slot in slots.items() if id(slot.get()) not in chosen}
        entries = [entry for entry in entries if id(entry.tensor) in chosen]
        stateful = {name: module for name, module in stateful.items() if id(module) in chosen}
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
    header["exposed"] = record_exposed(model, tensors, on_cpu, left_out)
    if on_cpu:
        header["on_cpu"] = on_cpu
    header["non_persistent"] = [name for name in non_persistent if name in slots]
    header["extra_state"] = {
        name: writer.value(module.get_extra_state(), name, declared_extra_state(module))
        for name, module in stateful.items()
    }
    written = [*records.values(), *header["exposed"].values()]
    header["version"] = version_of(written, header["extra_state"].values())
    safetensors_file.write(path, tensors, header, _sought_by_transformers(modules, slots))


def _chosen(model: nn.Module, where: Where, stateful: Mapping[str, nn.Module]) -> set[int]:
    """The ids of the tensors that match, and of the modules whose extra state does, as a buffer."""
    states = [
        Entry(torch.empty(0), [name], [Slot(module, _compat.EXTRA_STATE_KEY, False, True)])
        for name, module in stateful.items()
    ]
    selection, among = (
        as_selection(where, "sk.save", buffers=True),
        tensors_of(model, True) + states,
    )
    found = matching(model, selection, "sk.save", among=among, parametrized=(str, type))
    return {id(e.slots[0].module if e.names[0] in stateful else e.tensor) for e in found}


def _sought_by_transformers(modules: Modules, slots: Mapping[str, Slot]) -> list[str]:
    """The keys under which `from_pretrained` looks for the weights of one of its models.

    It draws a weight that it does not find at random, but raises for one of the wrong shape.
    """
    prefix, model = next(
        (m for m in modules if hasattr(type(m[1]), "base_model_prefix")), ("", None)
    )
    if model is None:
        return []
    names = {
        weight_name(name) if isinstance(slot.module, Holder) else name: slot
        for name, slot in slots.items()
        if slot.persistent and name.startswith(prefix)
    }
    # It finds a weight that it ties by itself under either name.
    tied = getattr(model, "all_tied_weights_keys", {})
    held = {name.removeprefix(prefix): slot.get() for name, slot in names.items()}
    found = {
        name for pair in tied.items() if held.get(pair[0]) is held.get(pair[1]) for name in pair
    }
    firsts = {id(t): name for name, t in reversed(held.items())}
    return [name for name, t in held.items() if name not in found or firsts[id(t)] == name]


def _record(entry: Entry, names: Mapping[int, str], writer: Writer) -> dict[str, Any]:
    tensor, (name, *tied) = entry.tensor, entry.names
    record: dict[str, Any] = writer.payload(tensor, name)
    if not entry.is_parameter:
        record["buffer"] = True
    if tensor.requires_grad and (entry.is_parameter or tensor.is_leaf):
        record["requires_grad"] = True
    if tied:
        record["tied"] = tied
    if parts_of(type(tensor)).annotations and (found := links.persistent(annotations_of(tensor))):
        found = found if links.is_constant(found) else links.to_links(found, names)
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
