"""Giving a parameter other data, of any class, while it stays the same object."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import _compat
from .._compat import distributed
from .._core.transaction import Transaction
from ..errors import ArgumentError, SubclassError
from ..parameters import annotations_of, apply_annotations
from ..parameters.annotations import set_class, unannotated_class, undeclared_attributes
from ..parameters.following import is_dtensor
from ..wrappers import is_wrapper
from ..wrappers.autograd import ENCODING_HOOK
from ..wrappers.wrapper_base import field_values
from .dtensor import local_of


def as_parameter(new: torch.Tensor) -> torch.Tensor:
    """A tensor that has just been read, as a parameter."""
    if not is_wrapper(new):
        return nn.Parameter(new, new.requires_grad)
    # Nothing else holds it, which spares the dispatch of the `detach` in `nn.Parameter`.
    _compat.flag_as_parameter(new)
    return new


def swap_data(old: torch.Tensor, new: torch.Tensor, name: str, undo: Transaction) -> torch.Tensor:
    """Gives `old` the data and tensor class of `new`. Its annotations, attributes and hooks stay.

    Returns `old`, or `new` where `old` is on the meta device and something else holds it.
    """
    # A graph that has been run backward still holds each of its leaves once, which does no harm.
    is_free = _compat.use_count(old) <= 1 + old.requires_grad
    if is_dtensor(old):
        # Only the device of a DTensor is its own. Its values are in the tensor that it holds.
        undo.on_rollback(distributed.set_local, old, distributed.set_local(old, local_of(new)))
        if old.is_meta:
            _swap_impl(old, new, undo)
            _compat.set_hooks(old, *_compat.hooks_of(old))
        else:
            undo.on_rollback(setattr, old, "requires_grad", old.requires_grad)
            old.requires_grad = new.requires_grad
            torch.autograd.graph.increment_version(old)
        return old
    if is_free and type(new) is torch.Tensor and unannotated_class(old) is torch.Tensor:
        _swap_impl(old, new, undo)
        _compat.set_hooks(old, *_compat.hooks_of(old))
        return old

    new = as_parameter(new)
    held, attributes = annotations_of(old), undeclared_attributes(old)
    fields = field_values(old) if is_wrapper(old) else {}
    if is_free:
        _swap(old, new, undo)
        new = old
    elif not old.is_meta:
        raise ArgumentError(
            f"{name} has to change its class, dtype or memory, but a view, an autograd graph or "
            "DistributedDataParallel holds it.\nLoad before those are made, or delete them first."
        )
    try:
        apply_annotations(new, held)
    except SubclassError as error:
        raise ArgumentError(f"{name} cannot keep its annotations. {error}") from error
    for key in attributes.keys() - fields.keys():
        vars(new).setdefault(key, attributes[key])
    return new


def _swap_impl(old: torch.Tensor, new: torch.Tensor, undo: Transaction) -> None:
    undo.on_rollback(_swap_back, old, new, _compat.impl_identity(old))
    _compat.swap_tensor_impl(old, new)


def _swap_back(old: torch.Tensor, new: torch.Tensor, identity: int) -> None:
    if _compat.impl_identity(old) != identity:
        _compat.swap_tensor_impl(old, new)


def _swap(old: torch.Tensor, new: torch.Tensor, undo: Transaction) -> None:
    """`torch.utils.swap_tensors` would drop the hooks, and refuses the weights of an LSTM."""
    on_gradient, after_accumulation = _compat.hooks_of(old)
    undo.on_rollback(_compat.set_hooks, old, on_gradient, after_accumulation)
    undo.save_python_state(old)
    _swap_impl(old, new, undo)
    set_class(old, type(new))
    vars(old).clear()
    vars(old).update(vars(new))

    # The user's hooks stay in the dict that their handles refer to. The wrapper's is replaced.
    fresh = _compat.hooks_of(new)[0]
    if on_gradient is None:
        on_gradient = fresh
        undo.on_rollback((fresh or {}).clear)
    else:
        undo.on_rollback(_refill, on_gradient, dict(on_gradient))
        users = {key: hook for key, hook in on_gradient.items() if key != ENCODING_HOOK}
        _refill(on_gradient, {**(fresh or {}), **users})
    _compat.set_hooks(old, on_gradient, after_accumulation)


def _refill(hooks: dict[int, Any], contents: dict[int, Any]) -> None:
    hooks.clear()
    hooks.update(contents)
