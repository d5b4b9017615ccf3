"""Wrappers that `sk.expose` has taken apart, so that a plain model can load them too."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import _compat
from .._core.fields import equal
from .._core.module_tree import Slot, named_modules, named_slots
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..models.expose import Fields, expose
from ..wrappers import is_wrapper, wrapper_state
from . import files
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


def record_exposed(model: nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """The header's "exposed". The fields are in `tensors` already, as parameters and buffers."""

    def store(tensor: torch.Tensor, where: str) -> str:
        tensors.setdefault(where, tensor)
        return where

    names: dict[Fields, list[str]] = defaultdict(list)
    for name, module in _parametrizations(model).items():
        names[module].append(name)
    records = {}
    for module, (name, *tied) in names.items():
        owner, dot, key = name.rpartition(".")
        with torch.no_grad():
            record = Writer(store).payload(module(), f"{owner}{dot}parametrizations.{key}.0")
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
    chosen: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for name, record in records.items():
        node, names = {"wrapper": record["wrapper"]}, [name, *record["tied"]]
        if name in exposed:
            _check_statics(name, Reader(file.peek).payload(node, name), exposed[name]())
        elif all(each in slots and slots[each].is_parameter for each in names):
            old = slots[name].get()
            take = partial(file.take, device=device if old.is_meta else old.device)
            wrapper = Reader(take).payload(node, name)
            check_shape(name, wrapper, old)
            param = nn.Parameter(wrapper, requires_grad=False)
            for each in names:
                _undo_exposing(slots[each], undo)
                slots[each].put(param, undo)
            chosen[tuple(record["parameters"])].add(id(param))
            replaced += [] if old.is_meta else [name]
    for fields, ids in chosen.items():
        expose(model, partial(lambda ids, _, param: id(param) in ids, ids), fields=fields)
    return replaced


def _undo_exposing(slot: Slot, undo: Transaction) -> None:
    """`remove_parametrizations` would not bring back the parameter, nor its place in the order."""
    module, key, cls = slot.module, slot.key, type(slot.module)
    table = _compat.tensor_table(module, True)
    order = list(table)

    def restore() -> None:
        if parametrize.is_parametrized(module, key):
            delattr(type(module), key)
            lists: Any = module.parametrizations
            del lists[key]
            if not lists:
                del module.parametrizations
                module.__class__ = cls
        for name in order:
            if name in table:
                table[name] = table.pop(name)

    undo.on_rollback(restore)


def _check_statics(name: str, stored: Any, ours: Any) -> None:
    """Loading fills in the tensors of a wrapper that is exposed already, and nothing else."""
    if not (is_wrapper(stored) and is_wrapper(ours)):
        both_tensors = isinstance(stored, torch.Tensor) and isinstance(ours, torch.Tensor)
        if both_tensors or equal(stored, ours, exact=True):
            return
    elif (theirs := wrapper_state(stored)).cls is (own := wrapper_state(ours)).cls:
        for key, value in theirs.values.items():
            _check_statics(f"{name}.{key}", value, own.values[key])
        return
    raise ArgumentError(
        f"{name} is exposed, and is {_shown(stored)} in the file but {_shown(ours)} in the "
        "model.\nLoad into a model that is not exposed yet."
    )


def _shown(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, torch.Tensor) else f"{value!r:.40}"
