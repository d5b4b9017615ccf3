"""Taking a module's tensors out, cloning and detaching it, inside or outside the graph.

The names, arguments and autograd graphs are those of TorchOpt 0.7.
"""

from __future__ import annotations

from typing import Any, Literal, TypeVar

import torch
from torch import nn

from .. import _compat
from .._core import pytree
from ..errors import ArgumentError
from .copying import Copier, deepcopy_sharing_handles
from .targets import (
    Container,
    ModuleState,
    checked,
    has_state,
    is_module_state,
    is_optimizer,
    named_containers,
    without_none,
)

T = TypeVar("T")
By = Literal["reference", "copy", "deepcopy", "ref", "clone", "deepclone"]
Device = torch.device | str | int | None


def extract_module_containers(
    module: nn.Module, with_buffers: bool = True
) -> tuple[tuple[Container, ...], tuple[Container, ...]]:
    """The live dicts of the module's parameters and buffers: writing to one changes it."""
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            f"extract_module_containers: `module` is a {type(module).__name__}.\n"
            "Pass a torch.nn.Module."
        )
    params, buffers = named_containers(module)
    return tuple(params.values()), tuple(buffers.values()) if with_buffers else ()


def extract_state_dict(
    target: Any,
    *,
    by: By = "reference",
    device: Device = None,
    with_buffers: bool = True,
    detach_buffers: bool = False,
    enable_visual: bool = False,
    visual_prefix: str = "",
) -> Any:
    """The tensors of `target`, for `recover_state_dict`. Tied tensors stay tied.

    A module gives a `ModuleState`, an optimizer its `state_dict()`, and a tree the same tree.

    Args:
        by: "reference" for the same tensors, "copy" for clones that stay in the graph, or
            "deepcopy" for detached copies.
        device: Where to move the tensors.
        with_buffers: Whether to take a module's buffers too.
        detach_buffers: Whether buffers are detached copies, now and at every recovery.
        enable_visual: Whether to name the parameters for TorchOpt's `make_dot`.
        visual_prefix: What those names start with.
    """
    copier = Copier(by, device, "extract_state_dict")
    target = checked(target, "extract_state_dict")

    def extract(item: Any) -> Any:
        if isinstance(item, nn.Module):
            params, buffers = extract_module_containers(item, with_buffers)
            visual = _visual_contents(item, visual_prefix) if enable_visual else None
            return _copy_state(ModuleState(params, buffers, visual, detach_buffers), copier)
        if is_optimizer(item):
            return pytree.tree_map(copier, item.state_dict())
        return copier(item)

    if is_module_state(target):
        state = ModuleState(*target)
        buffers = state.buffers if with_buffers else ()
        detach = detach_buffers or state.detach_buffers
        return _copy_state(state._replace(buffers=buffers, detach_buffers=detach), copier)
    return pytree.tree_map(extract, target)


def module_clone(
    target: T, *, by: By = "reference", detach_buffers: bool = False, device: Device = None
) -> T:
    """A new object like `target`, whose tensors are taken as `extract_state_dict` takes them."""
    copier = Copier(by, device, "module_clone")
    target = checked(target, "module_clone")
    if is_module_state(target):
        return extract_state_dict(target, by=by, detach_buffers=detach_buffers, device=device)

    # deepcopy uses what its memo holds, so every reference to a tensor, such as an LSTM's list of
    # its weights, gets the same copy.
    memo: dict[int, Any] = {}
    objects = [item for _, item in pytree.tree_leaves_with_path(target) if has_state(item)]
    for item in objects:
        if isinstance(item, nn.Module):
            params, buffers = extract_module_containers(item)
            taken = _copy_state(ModuleState(params, buffers, None, detach_buffers), copier)
            for own, new in zip(params + buffers, taken.params + taken.buffers, strict=True):
                memo.update({id(own[key]): tensor for key, tensor in new.items()})
        else:
            memo.update(
                {id(t): copier(t) for t in pytree.tensors_by_path(item.state_dict()).values()}
            )
    for item in objects:
        for part in item.modules() if isinstance(item, nn.Module) else [item]:
            # deepcopy refuses a tensor that has a history, such as the weight under weight_norm.
            for tensor in pytree.tensors_by_path(getattr(part, "__dict__", {})).values():
                if not tensor.is_leaf and id(tensor) not in memo:
                    memo[id(tensor)] = copier(tensor)

    if copier.by != "deepcopy":
        # A copy of a FlattenParamsWrapper moves its parameters into a new buffer, and these are
        # the original's or are computed from them. So the clone is of the module inside.
        for alias, inner in _module_aliases(objects):
            memo[id(alias)] = deepcopy_sharing_handles(inner, memo)

    def clone(item: Any) -> Any:
        if not has_state(item):
            return copier(item)
        cloned = deepcopy_sharing_handles(item, memo)
        if isinstance(item, nn.Module):
            # A module with its own __deepcopy__, such as a scripted one, may ignore the memo.
            owns, news = (sum(extract_module_containers(m), ()) for m in (item, cloned))
            for own, new in zip(owns, news, strict=True):
                for key, tensor in without_none(own).items():
                    if new[key] is not memo[id(tensor)]:
                        new[key] = memo[id(tensor)]
        return cloned

    return pytree.tree_map(clone, target)


def stop_gradient(target: Any) -> None:
    """Cuts every tensor of `target` from its history, in place, and keeps `requires_grad`."""
    for _, item in pytree.tree_leaves_with_path(checked(target, "stop_gradient")):
        if isinstance(item, nn.Module):
            params, buffers = extract_module_containers(item)
            item = [without_none(container) for container in params + buffers]
        elif is_optimizer(item):
            item = item.state_dict()
        for tensor in pytree.tensors_by_path(item).values():
            if not tensor.is_leaf:
                _compat.detach_in_place(tensor)
                tensor.requires_grad_()


def module_detach_(target: T) -> T:
    """`stop_gradient`, returning the target."""
    stop_gradient(target)
    return target


def _module_aliases(objects: list[Any]) -> list[tuple[nn.Module, nn.Module]]:
    """Each module whose `modules()` starts with another module, paired with that module."""
    roots = [item for item in objects if isinstance(item, nn.Module)]
    below = [child for root in roots for part in root.modules() for child in part.children()]
    pairs = ((module, next(module.modules())) for module in reversed(roots + below))
    return [(module, inner) for module, inner in pairs if inner is not module]


def _copy_state(state: ModuleState, copier: Copier) -> ModuleState:
    params = tuple({key: copier(t) for key, t in without_none(own).items()} for own in state.params)
    take = copier.detached if state.detach_buffers else copier
    buffers = tuple({key: take(t) for key, t in without_none(own).items()} for own in state.buffers)
    return state._replace(params=params, buffers=buffers)


def _visual_contents(module: nn.Module, prefix: str) -> dict[Any, Any]:
    contents: dict[Any, Any] = {}
    for name, param in module.named_parameters():
        if param.grad_fn is None:
            contents[param] = prefix + name
        else:
            contents[param.grad_fn] = (prefix + name, param)
    return contents
