"""Copying tensors so that ties, annotations and wrappers survive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._core import pytree
from .._core.protocols import AnnotatedTensor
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
    elif type(new) in (torch.Tensor, nn.Parameter) and _is_bare_subclass(type(old)):
        new.__class__ = type(old)
    else:
        return
    for key, value in vars(old).items():
        if key not in vars(new) and not key.startswith(("_sk_", "__")):
            vars(new)[key] = pytree.tree_map(convert, value)


def _is_bare_subclass(cls: type) -> bool:
    """A parameter class that was never registered, and adds only attributes and methods."""
    behaviour = ("__torch_function__", "__torch_dispatch__", "grad", "data")
    own = (vars(base) for base in cls.__mro__ if base not in nn.Parameter.__mro__)
    is_subclass = issubclass(cls, nn.Parameter) and cls is not nn.Parameter
    return is_subclass and not any(name in body for body in own for name in behaviour)
