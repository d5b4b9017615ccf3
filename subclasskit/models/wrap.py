"""Replacing a model's parameters by wrappers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._core.module_tree import Entry
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..parameters import annotations_of, apply_annotations, strip
from ..wrappers import fields_of, is_wrapper
from .select import ModuleT, Where, select


def wrap(model: ModuleT, fn: Callable[[torch.Tensor], torch.Tensor], where: Where = "*") -> ModuleT:
    """Replaces each matching parameter by `fn(its detached value)`, and returns the model.

    Annotations, attributes, ties and `requires_grad` are kept. The parameters are new objects, so
    build optimizers and register tensor hooks afterwards.
    """
    entries = select(model, where, "sk.wrap")
    if not callable(fn):
        raise ArgumentError(
            f"sk.wrap: `fn` is {fn!r}.\nPass a function from tensor to tensor, such as Int8.encode."
        )
    replacements = [_replacement(entry, fn) for entry in entries]
    with Transaction() as undo:
        for entry, new in zip(entries, replacements, strict=True):
            for slot in entry.distinct_slots():
                # A module may watch its assignments, as an RNN does for its flat weights.
                setattr(slot.module, slot.key, new)
                undo.on_rollback(setattr, slot.module, slot.key, entry.tensor)
    return model


def _replacement(entry: Entry, fn: Callable[[torch.Tensor], torch.Tensor]) -> nn.Parameter:
    name, old = entry.names[0], entry.tensor
    if nn.parameter.is_lazy(old):
        raise ArgumentError(f"sk.wrap: {name} has no value yet.\nRun the model once first.")
    bare = strip(old)
    try:
        value: Any = fn(bare.detach())
    except Exception as error:
        error.add_note(f"sk.wrap was wrapping {name}; the model is unchanged.")
        raise
    if not isinstance(value, torch.Tensor) or value.shape != old.shape:
        got = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
        raise ArgumentError(
            f"sk.wrap: `fn` returned {got} for {name}, which has shape {tuple(old.shape)}.\n"
            "Return a tensor of that shape, or leave the parameter out with `where`."
        )
    if old.requires_grad and not (value.is_floating_point() or value.is_complex()):
        raise ArgumentError(
            f"sk.wrap: `fn` returned {value.dtype} for {name}, which requires grad.\n"
            "Return a wrapper whose materialize gives floats, or freeze the parameter first."
        )
    new = nn.Parameter(strip(value).detach(), requires_grad=old.requires_grad)
    # Another library's tensor keeps its data in `__dict__`, where it looks like any attribute.
    if type(bare) is nn.Parameter or is_wrapper(bare):
        own = set(fields_of(bare) if is_wrapper(bare) else ()).union(*annotations_of(old).values())
        for key, attribute in vars(old).items():
            if key not in own and not key.startswith("_sk_"):
                vars(new).setdefault(key, attribute)
    apply_annotations(new, annotations_of(old) | annotations_of(value))
    return new
