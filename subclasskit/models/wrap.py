"""Replacing a model's parameters by wrappers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._core import heap
from .._core.module_tree import Entry
from .._core.protocols import ManagedTensor
from .._core.transaction import Transaction
from .._core.warn import warn_once
from ..errors import ArgumentError, SubclassError
from ..parameters import annotations_of, apply_annotations, following, stand_in, strip
from ..parameters.annotations import (
    STRIPPED,
    has_dispatch,
    set_class,
    unannotated_class,
    undeclared_attributes,
    without_annotations,
)
from ..parameters.class_cache import stands_for
from ..parameters.parameter import refuse_slots
from . import replaced
from .integrations import announce
from .select import ModuleT, Where, matching

Convert = Callable[[torch.Tensor, str], torch.Tensor]
_DOING = {"sk.wrap": "wrapping", "sk.unwrap": "decoding"}


def wrap(
    model: ModuleT,
    fn: Callable[..., torch.Tensor],
    where: Where = "*",
    *,
    with_name: bool = False,
    atomic: bool = True,
) -> ModuleT:
    """Replaces each matching parameter by `fn(its detached value)`, and returns the model.

    Annotations, attributes, ties and `requires_grad` are kept. The parameters are new objects, so
    build optimizers and register tensor hooks afterwards. `with_name` calls `fn(value, name)`.
    `atomic=False` frees each old parameter before it goes on to the next, so an error leaves the
    earlier ones wrapped, and says which.
    """
    waiting = matching(model, where, "sk.wrap", parametrized=())
    if not callable(fn):
        raise ArgumentError(
            f"sk.wrap: `fn` is {fn!r}.\nPass a function from tensor to tensor, such as Int8.encode."
        )
    convert = fn if with_name else lambda value, name: fn(value)
    done: list[str] = []
    try:
        while waiting:
            count = len(waiting) if atomic else 1
            with Transaction() as undo:
                marks = replace(waiting[:count], convert, "sk.wrap", undo)
            done += [entry.names[0] for entry in waiting[:count]]
            del waiting[:count]
            replaced.watch(marks)
    except BaseException as error:
        if done and waiting:
            error.add_note(
                f"sk.wrap has already wrapped {len(done)} of {len(done) + len(waiting)}, from "
                f"{done[0]} to {done[-1]}. {waiting[0].names[0]} and those after it are unchanged."
            )
        elif waiting:
            error.add_note("The model is unchanged.")
        raise
    finally:
        announce(model)
    return model


def replace(entries: list[Entry], fn: Convert, caller: str, undo: Transaction) -> replaced.Marks:
    """Puts `fn(value, name)` in every slot of each entry."""
    replacements = [replacement(entry, fn, caller) for entry in entries]
    marks = []
    for entry, new in zip(entries, replacements, strict=True):
        # A preserved module annotates whatever is put in it, during a rollback too.
        undo.save_python_state(entry.tensor)
        for slot in entry.distinct_slots():
            undo.on_rollback(setattr, slot.module, slot.key, entry.tensor)
            # A module may watch its assignments, as an RNN does for its flat weights.
            setattr(slot.module, slot.key, new)
        if isinstance(new, nn.Parameter):
            marks.append(replaced.mark(entry, [new], caller))
    return marks


def _unregistered_class(tensor: torch.Tensor) -> type | None:
    """The subclass of `nn.Parameter` that `detach` would drop, if the tensor has one."""
    cls = unannotated_class(tensor)
    is_own = issubclass(cls, nn.Parameter) and not issubclass(cls, ManagedTensor)
    return cls if is_own and not has_dispatch(cls) else None


def replacement(entry: Entry, fn: Convert, caller: str) -> torch.Tensor:
    name, old = entry.names[0], entry.tensor
    if nn.parameter.is_lazy(old):
        raise ArgumentError(f"{caller}: {name} has no value yet.\nRun the model once first.")
    if cls := _unregistered_class(old):
        refuse_slots(cls)
    bare = strip(old)
    heap.trim(old.numel() * old.element_size() if old.is_cpu else 0)
    try:
        value: Any = fn(bare.detach(), name)
    except Exception as error:
        error.add_note(f"{caller} was {_DOING[caller]} {name}.")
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
    if not (isinstance(old, nn.Parameter) or any(slot.is_parameter for slot in entry.slots)):
        # An assignment would make a parameter of a buffer.
        new = without_annotations(value).requires_grad_(old.requires_grad)
    elif _unregistered_class(value):
        new = strip(value).requires_grad_(old.requires_grad)
        del vars(new)[STRIPPED]
    else:
        new = nn.Parameter(strip(value).detach(), requires_grad=old.requires_grad)
    if cls:
        if type(new) is nn.Parameter:
            set_class(new, cls)
        if not isinstance(new, cls):
            _keep_class(new, cls, undeclared_attributes(bare), name)
    replaced.copy_attributes(old, new)
    apply_annotations(new, annotations_of(old) | annotations_of(value))
    if own := stands_for(type(new)):
        set_class(new, own)
    brought = set().union(*annotations_of(value).values())
    handed = set().union(*annotations_of(old).values()) - brought
    following.follow(new, following.placement_of(old), handed)
    return new


def _keep_class(new: torch.Tensor, cls: Any, attributes: dict[str, Any], name: str) -> None:
    """Makes `new` an instance of an unregistered subclass of `nn.Parameter` as well."""
    kind = type(new).__name__
    try:
        apply_annotations(new, {stand_in(cls): attributes})
    except (SubclassError, TypeError) as error:
        raise ArgumentError(
            f"sk.wrap: {name} is a {cls.__name__}, and cannot also be a {kind}. {error}\n"
            "Or leave it out with `where`, or make it a plain nn.Parameter first."
        ) from error
    if cls.__torch_function__ is not nn.Parameter.__torch_function__:
        warn_once(
            ("hidden __torch_function__", cls),
            f"{name} stays a {cls.__name__}, but {cls.__name__}.__torch_function__ no longer runs, "
            f"since {kind} decides what operators do. Leave it out with `where` if that matters.",
            stacklevel=6,
        )
