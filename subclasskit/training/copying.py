"""Copying tensors so that ties, annotations and wrappers survive."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core import pytree
from .._core.protocols import AnnotatedTensor, ManagedTensor
from .._core.warn import warn_once
from ..errors import ArgumentError
from ..parameters import annotations_of, combine

_ALIASES = {"ref": "reference", "clone": "copy", "deepclone": "deepcopy"}


class Copier:
    """Copies each tensor once, so what was one tensor before is one tensor after."""

    def __init__(self, by: str, device: Any, caller: str) -> None:
        if by not in (*_ALIASES, *_ALIASES.values()):
            raise ArgumentError(f'{caller}: by={by!r}.\nPass "reference", "copy" or "deepcopy".')
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ArgumentError(f"{caller}: device={device!r} is no device.\n{error}") from error
        self.by, self.caller = _ALIASES.get(by, by), caller
        # The original is held too, so that its id is not reused.
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, item: Any) -> Any:
        return self._once(item, self.by) if isinstance(item, torch.Tensor) else item

    def detached(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._once(tensor, "deepcopy")

    def _once(self, tensor: torch.Tensor, by: str) -> torch.Tensor:
        if id(tensor) not in self._made:
            new = self._copy(tensor, by)
            # It is recorded first, since a field may lead back to its own parameter.
            self._made[id(tensor)] = tensor, new
            if new is not tensor:
                copy_annotations(tensor, new, self)
        return self._made[id(tensor)][1]

    def _copy(self, tensor: torch.Tensor, by: str) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor) and (by != "reference" or self.device is not None):
            raise ArgumentError(
                f"{self.caller}: a lazy parameter or buffer has no value to copy yet.\n"
                "Run the model once first."
            )
        new = tensor if by == "reference" else tensor.clone()
        if self.device is not None:
            new = new.to(self.device)
        if by == "deepcopy":
            new = new.detach().requires_grad_(tensor.requires_grad)
            if isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new, tensor.requires_grad)
        return new


def copy_annotations(old: torch.Tensor, new: torch.Tensor, convert: Callable[[Any], Any]) -> None:
    """Gives `new` the annotations of `old`, which operators drop. It keeps its history."""
    if isinstance(old, AnnotatedTensor):
        old._sk_copy_annotations_to(new, lambda value: pytree.tree_map(convert, value))
    elif annotations_of(old):
        # A class that `sk.register` admitted has no declared fields, only the attributes below.
        object.__setattr__(new, "__class__", combine(type(new), *annotations_of(old)))
    elif not _copy_parameter_class(old, new):
        return
    for key, value in vars(old).items():
        if key not in vars(new) and not key.startswith(("_sk_", "__")):
            vars(new)[key] = pytree.tree_map(convert, value)


def _copy_parameter_class(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Gives `new` the class of `old`, if that is a parameter class that was never registered."""
    cls = type(old)
    if not issubclass(cls, nn.Parameter) or cls is nn.Parameter or isinstance(old, ManagedTensor):
        return False
    if type(new) is cls:
        return not _compat.overrides_dispatch(new)
    own = (vars(base) for base in cls.__mro__ if base not in nn.Parameter.__mro__)
    manages_data = any(name in body for body in own for name in ("grad", "data"))
    if type(new) in (torch.Tensor, nn.Parameter) and not (
        manages_data
        or _compat.overrides_dispatch(old)
        or cls.__basicsize__ != type(new).__basicsize__
    ):
        new.__class__ = cls
        return True
    if new.is_leaf:
        warn_once(
            ("class not copied", cls),
            f"A copy of a {cls.__name__} is a {type(new).__name__}, since that class manages its "
            'own data.\nTake it with by="reference", or copy the model with copy.deepcopy.',
        )
    return False


def deepcopy_sharing_handles(item: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy`, except that what has no copy, such as a lock or a file, is shared."""
    attempt = dict(memo)
    try:
        copied = copy.deepcopy(item, attempt)
    except TypeError:
        # The failed attempt has left half-built objects in its memo.
        attempt = {id(handle): handle for handle in _handles(item, set(memo))} | memo
        try:
            copied = copy.deepcopy(item, attempt)
        except TypeError as error:
            raise ArgumentError(
                f"module_clone cannot copy an attribute of {type(item).__name__}: {error}.\n"
                "Give its class a __deepcopy__, or remove it while cloning."
            ) from error
    memo.update(attempt)
    return copied


def _handles(item: Any, seen: set[int]) -> list[Any]:
    """The objects under `item` that Python refuses to copy."""
    found, stack, held = [], [item], []
    while stack:
        node = stack.pop()
        if id(node) in seen or isinstance(node, torch.Tensor | type | types.FunctionType):
            continue
        seen.add(id(node))
        held.append(node)  # An id must not be used again.
        if isinstance(node, types.MethodType):
            stack.append(node.__self__)
        elif isinstance(node, functools.partial):
            stack += [node.func, node.args, node.keywords]
        elif (children := pytree.children(node)) is not None:
            stack += children.values()
        elif not isinstance(node, nn.Module) and _refuses_copy(node):
            found.append(node)
        else:
            stack += getattr(node, "__dict__", {}).values()
    return found


def _refuses_copy(item: object) -> bool:
    try:
        copy.copy(item)
    except TypeError:
        return not hasattr(type(item), "__deepcopy__")
    return False
