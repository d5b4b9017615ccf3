"""Wrappers that `sk.expose` has taken apart, so that a plain model can load them too."""

from __future__ import annotations

import ctypes
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from .._core.fields import equal
from .._core.module_tree import Entry, named_modules, named_slots, unique_tensors
from .._core.pytree import children, inner_tensors, tensors_in
from .._core.transaction import Transaction
from .._core.warn import warn_once
from ..errors import ArgumentError
from ..models import replaced
from ..models.expose import expose_entries
from ..models.fields import Fields
from ..parameters.annotations import unannotated_class
from ..parameters.following import is_dtensor
from ..wrappers import is_wrapper, wrapper_state
from ..wrappers.encoded.field_options import follows_casts
from . import files
from .devices import fetcher, offloaded_keys
from .json_codec import DTYPE_NAMES, DTYPES
from .key_matching import check_shape, format_names
from .safetensors_file import CPU, TensorFile
from .tensor_codec import Reader, Replacing, Writer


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


class _Outliner(Writer):
    """Writes only the shape and dtype of the tensors that have these names."""

    def __init__(self, store: Callable[[torch.Tensor, str], Any], names: Collection[str]) -> None:
        super().__init__(store)
        self._names = names

    def payload(self, tensor: torch.Tensor, where: str, depth: int = 0) -> dict[str, Any]:
        if where in self._names:
            return {"outline": [DTYPE_NAMES[tensor.dtype], list(tensor.shape)]}
        return super().payload(tensor, where, depth)


class _OutlineReader(Reader):
    def tensor(self, tag: str, body: Any, where: str, depth: int) -> torch.Tensor:
        if tag == "outline":
            return torch.zeros((), dtype=DTYPES[body[0]]).expand(body[1])
        return super().tensor(tag, body, where, depth)


def record_exposed(
    model: nn.Module,
    tensors: dict[str, torch.Tensor],
    on_cpu: list[str],
    left_out: Collection[str] = (),
) -> dict[str, Any]:
    """The header's "exposed". The fields are in `tensors` already, as parameters and buffers.

    Those whose names are `left_out` are not, so their wrapper has to come from the model.
    """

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
        module, prefix = found[name], _prefix(name)
        slots = named_slots(named_modules(module)) if left_out else {}
        own = {f"{prefix}.{path}" for path, slot in slots.items() if slot.persistent}
        omitted = {each for each in own if each in left_out}
        if omitted and omitted == own:
            continue
        with torch.no_grad():
            wrapper = module()
        if omitted:
            record = _Outliner(store, own).payload(wrapper, prefix) | {"partial": True}
            leaves = _leaves(module, {each.removeprefix(f"{prefix}.") for each in omitted})
            record["omitted"] = [[path, _checksum(leaf)] for path, leaf in leaves.items()]
        else:
            record = Writer(store).payload(wrapper, prefix)
            on_cpu += offloaded_keys(wrapper, prefix)
        if module._sk_was_frozen:
            record["frozen"] = True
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
    slots, exposed, created = named_slots(named_modules(model)), _parametrizations(model), []
    entries = {name: entry for entry in unique_tensors(slots) for name in entry.names}
    wrapped: dict[int, Entry] = {}
    chosen: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for name, record in records.items():
        node, names = {"wrapper": record["wrapper"]}, [name, *record["tied"]]
        group = tuple(record["parameters"])
        if name in exposed:
            ours = exposed[name]
            _check_record(name, node, _on_meta(ours) if ours._sk_placement else ours(), file)
        elif not all(each in slots and slots[each].is_parameter for each in names):
            continue
        elif any(is_dtensor(slots[each].get()) for each in names):
            raise ArgumentError(
                f"{name} is exposed in the file, and is sharded as one tensor in the model.\n"
                "Call sk.wrap and sk.expose as for the model that was saved, before sharding it."
            )
        elif record.get("partial"):
            for entry in (entries[each] for each in names if id(entries[each]) not in wrapped):
                if not is_wrapper(entry.tensor):
                    raise ArgumentError(
                        f"The file has only some fields of {name}, which is no wrapper in the "
                        "model.\nCall sk.wrap as for the model that was saved, and then load."
                    )
                _check_record(name, node, entry.tensor, file)
                chosen[group].append(wrapped.setdefault(id(entry), entry))
        else:
            old = slots[name].get()
            wrapper = Reader(fetcher(file, old, name, device, _prefix(name))).payload(node, name)
            check_shape(name, wrapper, old)
            trains = follows_casts(wrapper) and not record.get("frozen")
            param = nn.Parameter(wrapper, requires_grad=trains)
            for each in names:
                slots[each].put(param, undo)
            chosen[group].append(Entry(param, names, [slots[each] for each in names]))
            created += [] if old.is_meta else [name]
    for fields, alike in chosen.items():
        for entry, own in expose_entries(alike, fields, undo):
            if id(entry) in wrapped:
                replaced.watch([replaced.mark(entry, own.parameters(), "sk.load")])
    _check_bases(model, records)
    return created


def _leaves(module: Fields, only: Collection[str] | None = None) -> dict[str, torch.Tensor]:
    """The plain tensors of these fields by their paths, which are the same whatever is exposed."""

    def under(path: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if not is_wrapper(tensor):
            yield path, tensor
            return
        left_out = [field.name for field in tensor._sk_spec.non_persistent]
        for key, inner in inner_tensors(tensor).items():
            if key.partition(".")[0] not in left_out:
                yield from under(f"{path}.{key}", inner)

    slots = named_slots(named_modules(module))
    chosen = (path for path in slots if only is None or path in only)
    return dict(item for path in chosen for item in under(path, slots[path].get()))


def _checksum(tensor: torch.Tensor) -> int | None:
    """None if this process does not hold all the values in a plain, strided tensor."""
    plain = unannotated_class(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not plain or tensor.is_meta:
        return None
    if not tensor.nbytes:
        return 0
    data = tensor.detach().to(CPU).resolve_conj().resolve_neg().contiguous()
    return zlib.crc32((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))


def _check_bases(model: nn.Module, records: dict[str, Any]) -> None:
    """Only warns, since factors are often put over another encoding of their base on purpose."""
    exposed, differing = _parametrizations(model), []
    for name, record in records.items():
        if name not in exposed or "omitted" not in record:
            continue
        leaves = _leaves(exposed[name])
        if not any(map(is_dtensor, leaves.values())) and any(
            path not in leaves or _checksum(leaves[path]) not in (saved, None)
            for path, saved in record["omitted"]
            if saved is not None
        ):
            differing.append(name)
    if differing:
        warn_once(
            ("another base", *differing),
            f"The file has only some fields of {format_names(differing)}, and the model's other "
            "fields are not those that they were saved with. Unless you mean to change the base, "
            "load and encode the same weights first.",
            stacklevel=6,
        )


def _on_meta(held: Any) -> Any:
    """What a tensor-parallel `held` builds, with no values, which other ranks may have."""
    if isinstance(held, torch.Tensor):
        return torch.empty(held.shape, dtype=held.dtype, device="meta")
    values = {key: _on_meta(getattr(held, key)) for key in held._sk_tensors}
    if isinstance(held, Fields):
        return held._sk_class(**held._sk_statics, **values)
    return held._sk_container(list(values.values()))


def _check_record(name: str, node: Any, ours: torch.Tensor, file: TensorFile) -> None:
    reader = _OutlineReader(Replacing(file.peek, name, ours))
    check_statics(name, reader.payload(node, name), ours)


def check_statics(name: str, stored: Any, ours: Any) -> None:
    """Loading fills in the tensors of a wrapper that is exposed already, and nothing else."""
    if tensors_in(stored) and type(stored) is type(ours) and (items := children(stored)):
        if list(items) == list(children(ours) or ()):
            for key, value in items.items():
                check_statics(f"{name}.{key}", value, ours[key])
            return
    elif not (is_wrapper(stored) and is_wrapper(ours)):
        both_tensors = isinstance(stored, torch.Tensor) and isinstance(ours, torch.Tensor)
        if both_tensors or equal(stored, ours, exact=True):
            return
    elif (theirs := wrapper_state(stored)).cls is (own := wrapper_state(ours)).cls:
        for key in (field.name for field in ours._sk_fields if field.persistent):
            check_statics(f"{name}.{key}", theirs.values[key], own.values[key])
        return
    raise ArgumentError(
        f"{name} is exposed, and is {_shown(stored)} in the file but {_shown(ours)} in the "
        "model.\nWrap the model as it was when it was saved. A file that has all the fields also "
        "loads into a model that is not exposed yet."
    )


def _shown(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, torch.Tensor) else f"{value!r:.40}"
