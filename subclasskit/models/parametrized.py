"""Putting the fields of a wrapper in its place in a module, by `torch.nn.utils.parametrize`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import _compat
from .._core.module_tree import Slot
from .._core.transaction import Transaction
from ..parameters import following
from ..parameters.class_cache import parts_of
from .fields import Fields, building
from .preserve import PreservedParameters, preserve


def register(slot: Slot, fields: Fields, undo: Transaction) -> None:
    module, cls = slot.module, type(slot.module)
    is_first = not parametrize.is_parametrized(module)
    undo.save_python_state(slot.get())
    undo.on_rollback(_restore, slot, cls, dict(_compat.tensor_table(module, True)), is_first)
    if not is_first:
        # torch adds a property to the module's class, which the module's deep copies share.
        metaclass: Any = type(cls)
        module.__class__ = metaclass(cls.__name__, cls.__bases__, dict(vars(cls)))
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
    if isinstance(module, nn.RNNBase):
        _skip_cached_weights_in_copies(own)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        _differentiate_after_renorm(own)


def _restore(slot: Slot, cls: type, parameters: dict[str, Any], is_first: bool) -> None:
    """`remove_parametrizations` would not bring back the parameter, nor its place in the order."""
    module, children = slot.module, _compat.child_table(slot.module)
    module.__class__ = cls
    if is_first:
        children.pop("parametrizations", None)
    else:
        _compat.child_table(module.get_submodule("parametrizations")).pop(slot.key, None)
    table = _compat.tensor_table(module, True)
    table.clear()
    table.update(parameters)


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
