"""Pairing the records of a checkpoint with the slots of a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from .._core.module_tree import Slot
from .._core.warn import warn_once
from ..errors import ArgumentError
from ..models.select import weight_name
from ..parameters.annotations import Annotations, unannotated_class
from ..parameters.following import is_dtensor
from ..wrappers import is_wrapper
from . import files
from .safetensors_file import TensorFile


@dataclasses.dataclass(slots=True)
class LoadItem:
    """One tensor of the file, and how it gets into the model."""

    name: str
    record: dict[str, Any]
    payload: dict[str, Any]
    slots: list[Slot]
    # What the first of the slots holds.
    old: torch.Tensor
    # False if the model ties `old` to an earlier item, which keeps the object.
    keeps_identity: bool
    is_parameter: bool
    requires_grad: bool
    # The model's plain tensors by their keys in the file, if the values can be copied into them.
    targets: dict[str, torch.Tensor] | None = None
    # Otherwise this takes the place of the model's tensor.
    built: torch.Tensor | None = None
    annotations: Annotations | None = None
    may_link: bool = False


def match_keys(
    file: TensorFile, slots: dict[str, Slot], stateful: Collection[str], strict: bool = True
) -> list[LoadItem]:
    """The tensors to load."""
    records = files.expect(file.header["entries"], dict, '"entries"')
    optional = set(files.expect(file.header["non_persistent"], list, '"non_persistent"'))
    groups = [[name, *record.get("tied", ())] for name, record in records.items()]
    files.check_names(groups, at_least=1)
    stored = {name for names in groups for name in names}
    extra = files.expect(file.header["extra_state"], dict, '"extra_state"')
    needed = [name for name, slot in slots.items() if slot.persistent or slot.get().is_meta]
    missing = [n for n in needed if n not in stored] + [n for n in stateful if n not in extra]
    unexpected = sorted(stored - slots.keys() - optional) + [n for n in extra if n not in stateful]
    check_names(missing, unexpected, len(stored - optional) + len(extra), slots, strict)
    # A name that the file lacks stays tied to whatever it is tied to now.
    unnamed: dict[int, list[Slot]] = {}
    for name in missing:
        if name in slots:
            unnamed.setdefault(id(slots[name].get()), []).append(slots[name])

    items, claimed = [], set()
    owners: dict[tuple[int, str], str] = {}
    for (name, record), names in zip(records.items(), groups, strict=True):
        own = [slots[each] for each in names if each in slots]
        if not own:
            continue
        old, tag = own[0].get(), "tensor" if "tensor" in record else "wrapper"
        payload = {tag: record[tag]}
        if not own[0].persistent and _keeps_own_buffer(own, payload, file):
            continue
        for slot in own:
            if (other := owners.setdefault((id(slot.module), slot.key), name)) != name:
                raise ArgumentError(
                    f"{other} and {name} are separate in the file, but the model uses one module "
                    "for both.\nGive each a module of its own."
                )
        _check_kind(name, record, own[0], old)
        if len(own) > 1 or id(old) in claimed:
            _check_ties(name, own, id(old) in claimed)
        is_parameter = own[0].is_parameter or _has_parameter(old, own)
        requires_grad = files.expect(record.get("requires_grad", False), bool, '"requires_grad"')
        fresh = id(old) not in claimed
        own += unnamed.pop(id(old), ())
        items.append(LoadItem(name, record, payload, own, old, fresh, is_parameter, requires_grad))
        claimed.add(id(old))
    return items


def _has_parameter(old: torch.Tensor, slots: list[Slot]) -> bool:
    return isinstance(old, nn.Parameter) or any(slot.is_parameter for slot in slots)


def check_names(
    missing: list[str], unexpected: list[str], count: int, slots: dict[str, Slot], strict: bool
) -> None:
    """Raises if the names differ by more than `strict` allows. The file has `count` of them."""
    if not (missing or unexpected):
        return
    # Skipping a tensor that the model holds under another name would leave that one as it was.
    ours = {weight_name(name) for name in missing} if unexpected else set()
    renamed = [name for name in unexpected if weight_name(name) in ours]
    is_part = len(unexpected) < count and not renamed
    if is_part and not strict:
        if unexpected:
            warn_once(
                ("unexpected names", *unexpected),
                f"sk.load skips {format_names(unexpected)}, which the model lacks.",
                stacklevel=6,
            )
        return
    causes = [f"the file lacks {format_names(missing)}"] * bool(missing and strict)
    causes += [f"the model lacks {format_names(renamed or unexpected)}"] * bool(unexpected)
    way_out = "Build the model as it was when it was saved"
    if any("parametrizations." in name for name in missing + unexpected):
        way_out += ", with the same parametrizations"
        way_out += ", and call sk.expose after loading" * any(name in ours for name in renamed)
    if any(name in slots and not slots[name].persistent for name in missing):
        way_out += ", and with its non-persistent buffers off the meta device"
    way_out += "; or pass strict=False to load only the names that match" * is_part
    raise ArgumentError(
        f"The names differ: {', and '.join(causes or ['the file is empty'])}.\n{way_out}."
    )


def _keeps_own_buffer(own: list[Slot], payload: dict[str, Any], file: TensorFile) -> bool:
    """Whether these are non-persistent buffers whose present values loading leaves alone."""
    if any(slot.persistent or slot.get().is_meta for slot in own):
        return False
    old, key = own[0].get(), payload.get("tensor")
    if key is None or unannotated_class(old) is not torch.Tensor:
        return True
    # A buffer of another dtype would not suit the parameters, and a view must follow its base.
    source = file.peek(key)
    return source.shape != old.shape or (source.dtype == old.dtype and key not in file.aliasing)


def format_names(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def check_shape(name: str, stored: torch.Tensor, old: torch.Tensor) -> None:
    if not nn.parameter.is_lazy(old) and stored.shape != old.shape:
        raise ArgumentError(
            f"{name} has shape {list(stored.shape)} in the file and {list(old.shape)} in the "
            "model.\nBuild the model with the sizes that it was saved with."
        )


def _check_kind(name: str, record: dict[str, Any], slot: Slot, old: torch.Tensor) -> None:
    kinds = ("buffer", "parameter")
    if slot.is_parameter == record.get("buffer", False):
        raise ArgumentError(
            f"{name} is a {kinds[slot.is_parameter]} in the model and a "
            f"{kinds[not slot.is_parameter]} in the file.\nRegister it as it was when it was saved."
        )
    check_class(name, old)


def _check_ties(name: str, own: list[Slot], is_claimed: bool) -> None:
    held = [slot.get() for slot in own]
    if any(map(is_dtensor, held)) and (is_claimed or any(t is not held[0] for t in held)):
        raise ArgumentError(
            f"{name} is sharded, and is not tied as it is in the file.\n"
            "Tie the model's weights as they were when it was saved, before sharding it."
        )


def check_class(name: str, old: torch.Tensor) -> None:
    kind = unannotated_class(old)
    if not (
        kind is torch.Tensor or is_wrapper(old) or is_dtensor(old) or nn.parameter.is_lazy(old)
    ):
        raise ArgumentError(
            f"{name} is a {kind.__name__} in the model, which loading would replace.\n"
            "Load into a plain model and convert it afterwards, or sk.register a parameter class."
        )
