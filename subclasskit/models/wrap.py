"""Replacing a model's parameters by wrappers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._core.module_tree import Entry
from .._core.protocols import ManagedTensor
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..parameters import annotations_of, apply_annotations, following, strip
from ..parameters.annotations import STRIPPED, has_dispatch, set_class, unannotated_class
from . import replaced
from .select import ModuleT, Where, select


def wrap(model: ModuleT, fn: Callable[[torch.Tensor], torch.Tensor], where: Where = "*") -> ModuleT:
    """Replaces each matching parameter by `fn(its detached value)`, and returns the model.

    Annotations, attributes, ties and `requires_grad` are kept. The parameters are new objects, so
    build optimizers and register tensor hooks afterwards.
    """
    replaced.watch(_wrap(select(model, where, "sk.wrap"), fn))
    return model


def _wrap(entries: list[Entry], fn: Callable[[torch.Tensor], torch.Tensor]) -> replaced.Marks:
    if not callable(fn):
        raise ArgumentError(
            f"sk.wrap: `fn` is {fn!r}.\nPass a function from tensor to tensor, such as Int8.encode."
        )
    replacements = [_replacement(entry, fn) for entry in entries]
    with Transaction() as undo:
        for entry, new in zip(entries, replacements, strict=True):
            # A preserved module annotates whatever is put in it, during a rollback too.
            undo.save_python_state(entry.tensor)
            for slot in entry.distinct_slots():
                undo.on_rollback(setattr, slot.module, slot.key, entry.tensor)
                # A module may watch its assignments, as an RNN does for its flat weights.
                setattr(slot.module, slot.key, new)
        return [
            replaced.mark(entry, [new], "sk.wrap")
            for entry, new in zip(entries, replacements, strict=True)
        ]


def _unregistered_class(tensor: torch.Tensor) -> type | None:
    """The subclass of `nn.Parameter` that `detach` would drop, if the tensor has one."""
    cls = unannotated_class(tensor)
    is_own = issubclass(cls, nn.Parameter) and not issubclass(cls, ManagedTensor)
    return cls if is_own and not has_dispatch(cls) else None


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
    new: Any
    if _unregistered_class(value):
        new = strip(value).requires_grad_(old.requires_grad)
        del vars(new)[STRIPPED]
    else:
        new = nn.Parameter(strip(value).detach(), requires_grad=old.requires_grad)
    if cls := _unregistered_class(old):
        if type(new) is nn.Parameter:
            set_class(new, cls)
        if not isinstance(new, cls):
            raise ArgumentError(
                f"sk.wrap: {name} is a {cls.__name__}, which is not registered, so it cannot also "
                f"be a {type(new).__name__}.\nCall sk.register({cls.__name__}) first, or leave it "
                "out with `where`."
            )
    replaced.copy_attributes(old, new)
    apply_annotations(new, annotations_of(old) | annotations_of(value))
    brought = set().union(*annotations_of(value).values())
    handed = set().union(*annotations_of(old).values()) - brought
    following.follow(new, following.placement_of(old), handed)
    return new
