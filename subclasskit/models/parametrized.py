"""Putting the fields of a wrapper in its place in a module, by `torch.nn.utils.parametrize`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import _compat
from .._core.module_tree import Entry, Modules, Slot
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..parameters import following
from ..parameters.class_cache import parts_of
from . import parallel
from .fields import Fields, building
from .preserve import PreservedParameters, preserve


def register(slot: Slot, fields: Fields, undo: Transaction) -> None:
    module, cls = slot.module, type(slot.module)
    is_first = not parametrize.is_parametrized(module)
    undo.save_python_state(slot.get())
    undo.on_rollback(_restore, slot, cls, dict(_compat.tensor_table(module, True)), is_first)
    earlier = [key for other in _exposed_in(module).values() for key in other._sk_order]
    fields._sk_order = list(dict.fromkeys([*earlier, *_compat.tensor_table(module, True)]))
    if not is_first:
        module.__class__ = _copy_of(cls)
    parametrize.register_parametrization(module, slot.key, fields, unsafe=True)
    fields._sk_registered = True
    params = list(fields.parameters())
    if any(parts_of(type(param)).following for param in params):
        following.unshare(params)
        # Otherwise the tensors that follow would leave the state dict.
        if isinstance(_compat.tensor_table(module, True), PreservedParameters):
            preserve(fields)

    # The class is one that torch has generated for this module alone.
    own: Any = type(module)
    own.named_modules = parallel.named_modules
    if isinstance(module, nn.RNNBase):
        _skip_cached_weights_in_copies(own)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        _differentiate_after_renorm(own)


def unregister(name: str, slot: Slot, param: nn.Parameter, undo: Transaction) -> None:
    """Puts `param` in the place of an exposed wrapper."""
    module, key, cls = slot.module, slot.key, type(slot.module)
    lists = _compat.child_table(module.get_submodule("parametrizations"))
    if len(module.get_submodule(f"parametrizations.{key}")) > 1:  # type: ignore[arg-type]
        raise ArgumentError(
            f"{name} has another parametrization on top of its exposed fields, which would be "
            "lost.\nLeave it out with `where`, or delete that parametrization first."
        )
    if key not in vars(cls):
        raise ArgumentError(
            f"The module of {name} has become a {cls.__name__} since sk.expose, and that class "
            "may rely on its fields.\nLoad its state into a model that is only exposed."
        )
    table, order = _compat.tensor_table(module, True), _exposed_in(module)[key]._sk_order
    undo.on_rollback(setattr, module, "__class__", cls)
    for each in (table, lists, _compat.child_table(module)):
        undo.on_rollback(_refill, each, dict(each))
    del lists[key]
    if lists:
        module.__class__ = _copy_of(cls, without=key)
    else:
        del module.parametrizations
        module.__class__ = cls.__bases__[0]
    # A module may watch its assignments, as an RNN does for its flat weights.
    setattr(module, key, param)
    # The state of an optimizer is saved by position.
    _refill(table, {each: table[each] for each in (*order, *table) if each in table})


def _copy_of(cls: type, without: str = "") -> Any:
    """torch keeps a property on the module's class, which the module's deep copies share."""
    metaclass: Any = type(cls)
    body = {name: value for name, value in vars(cls).items() if name != without}
    return metaclass(cls.__name__, cls.__bases__, body)


def _exposed_in(module: nn.Module) -> dict[str, Fields]:
    lists: Any = _compat.child_table(module).get("parametrizations")
    if not isinstance(lists, nn.ModuleDict):
        return {}
    first = {key: next(each.children(), None) for key, each in lists.items()}
    return {key: fields for key, fields in first.items() if type(fields) is Fields}


def exposed_wrappers(modules: Modules) -> list[tuple[Fields, Entry]]:
    """Each exposed wrapper as it is now, with the names and slots that it had as a parameter."""
    found: dict[object, tuple[Fields, Entry]] = {}
    for prefix, module in modules:
        for key, fields in _exposed_in(module).items():
            tie = id(fields._sk_statics), *map(id, (*fields.parameters(), *fields.buffers()))
            if tie not in found:
                with torch.no_grad():
                    found[tie] = fields, Entry(fields(), [], [])
            found[tie][1].names.append(prefix + key)
            found[tie][1].slots.append(Slot(module, key, True, True))
    return list(found.values())


def _refill(table: dict[str, Any], items: dict[str, Any]) -> None:
    table.clear()
    table.update(items)


def _restore(slot: Slot, cls: type, parameters: dict[str, Any], is_first: bool) -> None:
    """`remove_parametrizations` would not bring back the parameter, nor its place in the order."""
    module, children = slot.module, _compat.child_table(slot.module)
    module.__class__ = cls
    if is_first:
        children.pop("parametrizations", None)
    else:
        _compat.child_table(module.get_submodule("parametrizations")).pop(slot.key, None)
    _refill(_compat.tensor_table(module, True), parameters)


def _skip_cached_weights_in_copies(cls: Any) -> None:
    """An RNN keeps the weights of its last forward, and one with a history cannot be copied."""
    inner = cls.__deepcopy__

    def deep_copy(self: nn.RNNBase, memo: dict[int, Any]) -> Any:
        cached = _compat.cached_rnn_weights(self)
        memo.setdefault(id(cached), [None] * len(cached))
        return inner(self, memo)

    cls.__deepcopy__ = deep_copy


def _differentiate_after_renorm(cls: Any) -> None:
    """`max_norm` writes to the weight after it is built, and backward needs what the lookup saw.

    So the fields are saved without their version, and copied once `forward` is over.
    """
    inner = cls.forward

    @functools.wraps(inner)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (inner if self.max_norm is None else renorming)(self, *args, **kwargs)

    # Compiled code would write to a copy of the fields.
    @_compat.never_compiled(callees=True)
    def renorming(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return inner(self, *args, **kwargs)
        saved: list[list[torch.Tensor]] = []

        def pack(tensor: torch.Tensor) -> list[torch.Tensor]:
            saved.append([tensor.detach()])
            return saved[-1]

        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box[0])
        token = building.set(lambda: hooks)
        try:
            return inner(self, *args, **kwargs)
        finally:
            building.reset(token)
            for box in saved:
                box[0] = box[0].clone()

    cls.forward = forward
