"""A whole model in one safetensors file: wrappers, annotations and ties too."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..errors import ArgumentError
from ..parameters import annotations_of
from . import exposures, files, snapshots, tensorfiles
from .batches import collector_paused
from .contents import Writer, declared_extra_state
from .restoring import restore
from .selection import require_module
from .slots import Entry, Slot, every_module, every_slot, every_tensor, with_extra_state

__all__ = ["load", "save"]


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
        key = tensorfiles.unused_key(where, tensors)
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
    header["exposed"] = exposures.recorded(model, tensors)
    header["non_persistent"] = [name for name, slot in slots.items() if not slot.persistent]
    header["extra_state"] = {
        name: writer.value(module.get_extra_state(), name, declared_extra_state(module))
        for name, module in extra_state.items()
    }
    tensorfiles.write(path, tensors, header)


@collector_paused()
def load(model: nn.Module, path: files.Path, *, device: torch.device | str = "cpu") -> nn.Module:
    """Makes the model's parameters, buffers and extra state what `sk.save` stored; returns it.

    Wrappers, dtypes, ties and `requires_grad` come from the file, so the model may be plain or on
    the meta device. Tensors stay on their device, and those on meta go to `device`. Parameters keep
    their identity, so an optimizer stays valid. After an error the model is as it was.
    """
    require_module(model, "sk.load")
    path = files.checked_path(path, "sk.load")
    device = _real_device(device)
    with contextlib.ExitStack() as stack:
        # Tensors made in inference mode could never be trained.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        file = tensorfiles.TensorFile(path, stack.enter_context(files.opened(path)))
        restore(model, file, path, device)
    return model


def _real_device(device: torch.device | str) -> torch.device:
    try:
        found = torch.empty(0, device=torch.device(device)).device
    # torch asserts when it was built without the backend.
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ArgumentError(
            f"sk.load: device={device!r} cannot be used ({str(error).splitlines()[0]:.100}).\n"
            'Pass a device that this machine has, such as "cpu".'
        ) from error
    if found.type == "meta":
        raise ArgumentError('sk.load: the meta device holds no values.\nPass device="cpu".')
    return found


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
        record["annotations"] = writer.annotations(snapshots.linked(found, names), name)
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
