"""The kinds of object whose tensors can be taken: modules, their states, optimizers and trees."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MappingView
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _compat
from .._core import pytree
from ..errors import ArgumentError

Container = dict[str, torch.Tensor]


class ModuleState(NamedTuple):
    """A module's tensors, in one dict for each submodule that has parameters or buffers."""

    params: tuple[Container, ...]
    buffers: tuple[Container, ...]
    visual_contents: dict[Any, Any] | None = None
    detach_buffers: bool = False


def is_optimizer(item: object) -> bool:
    methods = (getattr(item, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(item, nn.Module | Mapping | type) and all(map(callable, methods))


def has_state(item: object) -> bool:
    return isinstance(item, nn.Module) or is_optimizer(item)


def is_module_state(item: object) -> bool:
    """True for TorchOpt's class too."""
    return getattr(type(item), "_fields", None) == ModuleState._fields


def checked(target: Any, caller: str) -> Any:
    if isinstance(target, Iterator | MappingView):
        return list(target)  # type: ignore[arg-type]
    if isinstance(target, torch.Tensor) or has_state(target) or pytree.children(target) is not None:
        return target
    raise ArgumentError(
        f"{caller}: `target` is a {type(target).__name__}.\nPass a module, a ModuleState, a tree "
        "of tensors, or an optimizer with state_dict and load_state_dict."
    )


def named_containers(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tables of parameters and of buffers that are not empty, by the name of their module."""
    # As in TorchOpt, a module that is used twice, or that holds its parent, is visited once.
    modules = dict(module.named_modules())

    def tables(of_parameters: bool) -> dict[str, Any]:
        found = {name: _compat.tensor_table(part, of_parameters) for name, part in modules.items()}
        return {name: table for name, table in found.items() if len(table)}

    return tables(True), tables(False)


def without_none(container: Any) -> Container:
    return {key: value for key, value in container.items() if value is not None}
