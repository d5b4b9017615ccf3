"""Keeping annotations when torch or a library puts a new tensor in a module."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .. import _torch_annot as _torch
from ..parameters.combining import class_for, parts_of
from ..parameters.state import (
    HOST_KEYS,
    STRIPPED,
    UNSET,
    Annotations,
    annotations_of,
    apply_annotations,
    set_class,
)
from .selection import require_module

__all__ = ["preserve", "unpreserve"]

_Model = TypeVar("_Model", bound=nn.Module)


def preserve(model: _Model) -> _Model:
    """Makes each parameter of the model hand its annotations to whatever replaces it.

    Calling it again changes nothing, except that it covers submodules added since.
    """
    require_module(model, "sk.preserve")
    for module in model.modules():
        table = _torch.parameter_table(module)
        # A scripted module keeps its parameters in C++.
        if isinstance(table, dict) and not isinstance(table, Slots):
            _torch.set_parameter_table(module, Slots(table))
    return model


def unpreserve(model: _Model) -> _Model:
    """Undoes `preserve`. The parameters keep the annotations that they have."""
    require_module(model, "sk.unpreserve")
    for module in model.modules():
        table = _torch.parameter_table(module)
        if isinstance(table, Slots):
            _torch.set_parameter_table(module, dict(table))
    return model


class Slots(dict[str, Any]):
    """A module's parameters by name. Pickled models name this class, so it may never move."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The annotations of a name that is gone for now, or that holds something unable to take
        # them: None, or a computed tensor.
        self.waiting: dict[str, Annotations] = {}
        # For each `functional_call` under way, what it displaced and how to unmark what it lent.
        self.loans: dict[str, list[tuple[Any, Callable[[], None]]]] = {}
        _register_with_optree()

    def __setitem__(self, name: str, new: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            if _torch.is_lending(_torch.caller_frame()):
                self._lend(name, new)
            else:
                self._replace(name, new)
        super().__setitem__(name, new)

    def __delitem__(self, name: str) -> None:
        self._remember(name)
        super().__delitem__(name)

    def pop(self, name: str, *default: Any) -> Any:
        self._remember(name)
        return super().pop(name, *default)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, new in dict(*args, **kwargs).items():
            self[name] = new

    def copy(self) -> Slots:
        twin = Slots(self)
        twin.waiting.update(self.waiting)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The items follow the call, since a parameter's field may lead back to its module.
        return Slots, (), {"waiting": dict(self.waiting)}, None, iter(self.items())

    def _held(self, name: str) -> Annotations:
        if name in self.waiting:
            return self.waiting[name]
        old = self.get(name)
        return annotations_of(old) if isinstance(old, torch.Tensor) else {}

    def _remember(self, name: str) -> None:
        if held := self._held(name):
            self.waiting[name] = held

    def _replace(self, name: str, new: Any) -> None:
        if not isinstance(new, nn.Parameter):
            # Annotating would make it a parameter, and TorchOpt cuts the history of those.
            self._remember(name)
            return
        if new is not self.get(name) and STRIPPED not in vars(new):
            apply_annotations(new, _missing(new, self._held(name)))
        vars(new).pop(UNSET, None)
        self.waiting.pop(name, None)

    def _lend(self, name: str, new: Any) -> None:
        loans = self.loans.setdefault(name, [])
        if loans and loans[-1][0] is new:
            loans.pop()[1]()
        else:
            loans.append((self.get(name), _mark(new, self._held(name))))


def _missing(new: torch.Tensor, held: Annotations) -> Annotations:
    """`held`, with the values of `new` for the fields that it has been given itself."""
    own = {k: v for values in annotations_of(new).values() for k, v in values.items()}
    for name in vars(new).get(UNSET, ()):
        own.pop(name, None)
    return {cls: {k: own.get(k, v) for k, v in values.items()} for cls, values in held.items()}


def _mark(lent: Any, held: Annotations) -> Callable[[], None]:
    """Annotates a tensor that is only lent, and returns the function that takes that back."""
    if not (held and isinstance(lent, torch.Tensor)):
        return lambda: None
    cls, state = type(lent), dict(vars(lent))
    wanted = _missing(lent, held)
    apply_annotations(lent, wanted)
    added = set(parts_of(type(lent)).annotations) - set(parts_of(cls).annotations)
    touched = {HOST_KEYS, UNSET}.union(*wanted.values())
    changed = {k for k in touched if vars(lent).get(k, lent) is not state.get(k, lent)}

    def unmark() -> None:
        # A tensor lent to two names is given back in the order that it was lent, not the reverse.
        parts = parts_of(type(lent))
        if added:
            left = set(parts.annotations) - added | set(parts_of(cls).annotations)
            set_class(lent, class_for(parts.host, left) if left else cls)
        for key in changed:
            vars(lent).pop(key, None)
            if key in state:
                vars(lent)[key] = state[key]

    return unmark


@functools.cache
def _register_with_optree() -> None:
    """optree takes a dict subclass for a leaf, which would break TorchOpt's optimizers."""
    if importlib.util.find_spec("optree") is None:
        return
    optree = importlib.import_module("optree")

    def flatten(slots: Slots) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
        # Sorted, as optree orders a dict, so that saved optimizer state still lines up.
        names = tuple(sorted(slots))
        return [slots[name] for name in names], names, names

    def unflatten(names: tuple[str, ...], values: Any) -> Slots:
        return Slots(zip(names, values, strict=True))

    everywhere = vars(optree.registry)["__GLOBAL_NAMESPACE"]
    optree.register_pytree_node(Slots, flatten, unflatten, namespace=everywhere)
