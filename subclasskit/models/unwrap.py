"""Undoing `sk.expose` and `sk.wrap`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .._core.fields import equal
from .._core.module_tree import Entry, named_modules
from .._core.pytree import inner_tensors
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..parameters import annotations_of, apply_annotations, following
from ..parameters.annotations import Annotations, unannotated_class, without_annotations
from ..wrappers import is_wrapper, materialize
from ..wrappers.wrapper_base import with_meta
from . import replaced
from .fields import Fields
from .held import Holder, Items
from .integrations import announce
from .parametrized import exposed_wrappers, unregister
from .select import ModuleT, Where, matching, require_module, tensors_of
from .wrap import replace


def unexpose(model: ModuleT, where: Where = "*") -> ModuleT:
    """Undoes `sk.expose`: each matching weight is one wrapper parameter again. Returns the model.

    `where` sees the names that the wrappers had before they were exposed. Nothing is encoded or
    copied, and annotations and ties are kept.
    """
    require_module(model, "sk.unexpose")
    exposed = exposed_wrappers(named_modules(model, attribute_paths=True))
    if not exposed:
        raise ArgumentError(
            f"sk.unexpose: {type(model).__name__} has no exposed wrapper.\n"
            "It undoes sk.expose; sk.unwrap undoes sk.wrap."
        )
    chosen = matching(model, where, "sk.unexpose", among=[entry for _, entry in exposed])
    with Transaction() as undo:
        _, marks = _unexpose(exposed, chosen, "sk.unexpose", undo)
    del exposed, chosen
    replaced.watch(marks)
    announce(model)
    return model


def unwrap(model: ModuleT, where: Where = "*") -> ModuleT:
    """Replaces each matching wrapper, exposed or not, by a plain parameter with its value.

    Annotations and ties are kept, as by `sk.wrap`. Returns the model.
    """
    replaced.watch(_unwrap(model, where))
    announce(model)
    return model


def _unwrap(model: nn.Module, where: Where) -> replaced.Marks:
    require_module(model, "sk.unwrap")
    exposed = exposed_wrappers(named_modules(model, attribute_paths=True))
    ordinary = [e for e in tensors_of(model, True) if not isinstance(e.slots[0].module, Holder)]
    chosen = matching(model, where, "sk.unwrap", among=ordinary + [entry for _, entry in exposed])
    for entry in chosen:
        if not is_wrapper(entry.tensor) and _holds_wrapper(entry.tensor):
            raise ArgumentError(
                f"sk.unwrap: {entry.names[0]} is a {unannotated_class(entry.tensor).__name__} "
                "around a wrapper.\nUnwrap the model before it is sharded or converted."
            )
    if not (chosen := [entry for entry in chosen if is_wrapper(entry.tensor)]):
        raise ArgumentError(
            f"sk.unwrap: no parameter that where={where!r} matches is a wrapper.\n"
            "Leave the call out, or pass sk.select(buffers=True) for wrapped buffers."
        )
    with Transaction() as undo:
        entries, marks = _unexpose(exposed, chosen, "sk.unwrap", undo)
        return marks + replace(entries, _dense, "sk.unwrap", undo)


def _holds_wrapper(tensor: torch.Tensor) -> bool:
    return any(is_wrapper(t) or _holds_wrapper(t) for t in inner_tensors(tensor).values())


def _dense(value: torch.Tensor, name: str) -> torch.Tensor:
    dense = materialize(value)
    # An optimizer could not write to an expanded tensor.
    return dense.contiguous() if dense.layout is torch.strided and 0 in dense.stride() else dense


def _unexpose(
    exposed: list[tuple[Fields, Entry]], chosen: list[Entry], caller: str, undo: Transaction
) -> tuple[list[Entry], replaced.Marks]:
    """Returns `chosen` with a parameter in the place of each exposed wrapper."""
    fields_of = {id(entry): fields for fields, entry in exposed}
    memo: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    entries, marks = [], []
    for entry in chosen:
        if (fields := fields_of.get(id(entry))) is not None:
            name = entry.names[0]
            if any(map(following.is_dtensor, (*fields.parameters(), *fields.buffers()))):
                raise ArgumentError(
                    f"{caller}: the fields of {name} are sharded.\n"
                    "Load its checkpoint into a model that is not sharded, and call it on that."
                )
            param = _parameter(fields, f"{caller}: {name}", memo)
            for slot in entry.distinct_slots():
                unregister(name, slot, param, undo)
            for path, old in fields.named_parameters():
                undo.save_python_state(old)
                marks.append(replaced.mark(Entry(old, [f"{name}.{path}"], []), [param], caller))
            entry = entry._replace(tensor=param)
        entries.append(entry)
    return entries, marks


def _parameter(fields: Fields, owner: str, memo: dict[int, Any]) -> nn.Parameter:
    held = dict(fields.named_parameters())
    trains = not fields._sk_was_frozen and any(param.requires_grad for param in held.values())
    new = nn.Parameter(_detached(fields, memo), requires_grad=trains)
    for param in held.values():
        replaced.copy_attributes(param, new)
    apply_annotations(new, _merged_annotations(held, new.dtype, owner))
    following.place(new)
    return new


def _detached(held: Any, memo: dict[int, Any]) -> Any:
    """What `held()` builds, on the same memory but with no link to the modules."""
    if not isinstance(held, Holder):
        # A field that several wrappers share stays one object, so that it can be tied again.
        return memo.setdefault(id(held), (held, without_annotations(held)))[1]
    values = {key: _detached(getattr(held, key), memo) for key in held._sk_tensors}
    if isinstance(held, Items):
        return held._sk_container(list(values.values()))
    fields: Any = held
    w = fields._sk_class(**fields._sk_statics, **values)
    return w if fields._sk_dtype is None else with_meta(w, dtype=fields._sk_dtype)


def _merged_annotations(
    held: dict[str, nn.Parameter], dtype: torch.dtype, owner: str
) -> Annotations:
    merged: Annotations = {}
    # A tensor that follows a field with `keep_dtype` has missed the casts of the wrapper.
    for path, param in sorted(held.items(), key=lambda item: item[1].dtype != dtype):
        for cls, values in annotations_of(param).items():
            for key, value in values.items():
                first: Any = merged.setdefault(cls, {}).setdefault(key, value)
                both = torch.is_tensor(first) and torch.is_tensor(value)
                if not equal(first, value.to(first.dtype) if both else value):
                    raise ArgumentError(
                        f"{owner} can have one value of {cls.__name__}.{key}, but `{path}` "
                        "differs in it from the other fields.\nGive them all the same value."
                    )
            merged.setdefault(cls, {})
    return merged
