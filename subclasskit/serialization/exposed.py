"""Wrappers that `sk.expose` has taken apart, so that a plain model can load them too."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from .._core.fields import equal
from .._core.module_tree import Entry, named_modules, named_slots
from .._core.pytree import children, tensors_in
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..models.expose import expose_entries
from ..models.fields import Fields
from ..wrappers import is_wrapper, wrapper_state
from . import files
from .devices import fetcher, offloaded_keys
from .key_matching import check_shape
from .safetensors_file import TensorFile
from .tensor_codec import Reader, Writer


def _parametrizations(model: nn.Module) -> dict[str, Fields]:
    """The parametrization of each exposed wrapper, by the wrapper's name."""
    found = {}
    for prefix, module in named_modules(model):
        if type(module) is Fields:
            owner, marker, rest = f".{prefix}".rpartition(".parametrizations.")
            key, _, position = rest.partition(".")
            if marker and position == "0.":
                found[f"{owner}.{key}"[1:]] = module
    return found


def _prefix(name: str) -> str:
    """What the names of an exposed wrapper's fields start with."""
    owner, dot, key = name.rpartition(".")
    return f"{owner}{dot}parametrizations.{key}.0"


def record_exposed(
    model: nn.Module, tensors: dict[str, torch.Tensor], on_cpu: list[str]
) -> dict[str, Any]:
    """The header's "exposed". The fields are in `tensors` already, as parameters and buffers."""

    def store(tensor: torch.Tensor, where: str) -> str:
        tensors.setdefault(where, tensor)
        return where

    found = _parametrizations(model)
    names: dict[object, list[str]] = defaultdict(list)
    for name, module in found.items():
        held = map(id, (*module.parameters(), *module.buffers()))
        names[id(module._sk_statics), *held].append(name)
    records = {}
    for name, *tied in names.values():
        module = found[name]
        with torch.no_grad():
            wrapper = module()
        record = Writer(store).payload(wrapper, _prefix(name))
        on_cpu += offloaded_keys(wrapper, _prefix(name))
        fields = [path for path, _ in module.named_parameters()]
        records[name] = record | {"parameters": fields, "tied": tied}
    return records


def restore_exposed(
    model: nn.Module, file: TensorFile, device: torch.device, undo: Transaction
) -> list[str]:
    """Exposes what the file has exposed. Returns the replaced parameters that were not on meta."""
    records = files.expect(file.header["exposed"], dict, '"exposed"')
    if not records:
        return []
    slots, exposed, replaced = named_slots(named_modules(model)), _parametrizations(model), []
    chosen: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for name, record in records.items():
        node, names = {"wrapper": record["wrapper"]}, [name, *record["tied"]]
        if name in exposed:
            _check_statics(name, Reader(file.peek).payload(node, name), exposed[name]())
        elif all(each in slots and slots[each].is_parameter for each in names):
            old = slots[name].get()
            wrapper = Reader(fetcher(file, old, name, device, _prefix(name))).payload(node, name)
            check_shape(name, wrapper, old)
            param = nn.Parameter(wrapper, requires_grad=False)
            for each in names:
                slots[each].put(param, undo)
            chosen[tuple(record["parameters"])].append(
                Entry(param, names, [slots[n] for n in names])
            )
            replaced += [] if old.is_meta else [name]
    for fields, entries in chosen.items():
        expose_entries(entries, fields, undo)
    return replaced


def _check_statics(name: str, stored: Any, ours: Any) -> None:
    """Loading fills in the tensors of a wrapper that is exposed already, and nothing else."""
    if tensors_in(stored) and type(stored) is type(ours) and (items := children(stored)):
        if list(items) == list(children(ours) or ()):
            for key, value in items.items():
                _check_statics(f"{name}.{key}", value, ours[key])
            return
    elif not (is_wrapper(stored) and is_wrapper(ours)):
        both_tensors = isinstance(stored, torch.Tensor) and isinstance(ours, torch.Tensor)
        if both_tensors or equal(stored, ours, exact=True):
            return
    elif (theirs := wrapper_state(stored)).cls is (own := wrapper_state(ours)).cls:
        for key in (field.name for field in ours._sk_fields if field.persistent):
            _check_statics(f"{name}.{key}", theirs.values[key], own.values[key])
        return
    raise ArgumentError(
        f"{name} is exposed, and is {_shown(stored)} in the file but {_shown(ours)} in the "
        "model.\nLoad into a model that is not exposed yet."
    )


def _shown(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, torch.Tensor) else f"{value!r:.40}"
