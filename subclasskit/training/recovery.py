"""Putting an extracted state back: everything is checked before anything is replaced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from .._core import pytree
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..parameters import annotations_of
from .copying import Copier, copy_annotations
from .targets import (
    Container,
    checked,
    is_module_state,
    is_optimizer,
    named_containers,
    without_none,
)

Write = tuple[Any, Any, Any]  # container, key, value; or optimizer, None, state


def recover_state_dict(target: Any, state: Any) -> None:
    """Puts the tensors of `state` into `target`, in place of its own. No tensor is written to.

    A computed tensor, such as `weight - lr * grad`, takes the annotations of the one it replaces.
    A state whose names, shapes or dtypes differ from the target's, or that would untie its
    parameters, raises and changes nothing.
    """
    writes = list(_writes(checked(target, "recover_state_dict"), state, "target"))
    with Transaction() as undo:
        # Only an optimizer can still refuse its state, so the optimizers go first.
        for optimizer, _, value in (write for write in writes if is_optimizer(write[0])):
            undo.on_rollback(optimizer.load_state_dict, optimizer.state_dict())
            try:
                optimizer.load_state_dict(value)
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise _mismatch(type(optimizer).__name__, f"refused it ({error})") from error
        for container, key, value in (write for write in writes if not is_optimizer(write[0])):
            old = container[key]
            if old is not None and not value.is_leaf and not annotations_of(value):
                undo.save_python_state(value)
                copy_annotations(old, value, lambda field: field)
            undo.on_rollback(container.__setitem__, key, old)
            container[key] = value


def _writes(target: Any, state: Any, name: str) -> Iterator[Write]:
    """What recovering would do, once it is checked."""
    if isinstance(target, nn.Module) or is_module_state(target):
        yield from _module_writes(target, state)
    elif is_optimizer(target):
        _check_optimizer_state(target, state)
        yield target, None, state
    elif isinstance(target, torch.Tensor):
        if target is not state:
            raise ArgumentError(
                f"recover_state_dict: {name} cannot be replaced, as no list or dict holds it.\n"
                "Keep it in one, or use the tensors of the state directly."
            )
    elif (own := pytree.children(target)) is not None:
        new = pytree.children(state) or {}
        _check_keys(own, new, lambda key: f"{name}[{key!r}]")
        for key, item in own.items():
            if isinstance(item, torch.Tensor) and isinstance(target, MutableMapping | list):
                _check_tensor(item, new[key], f"{name}[{key!r}]")
                yield target, key, new[key]
            else:
                yield from _writes(item, new[key], f"{name}[{key!r}]")


def _module_writes(target: Any, state: Any) -> Iterator[Write]:
    if not is_module_state(state):
        raise ArgumentError(
            f"recover_state_dict: the state for {type(target).__name__} is a "
            f"{type(state).__name__}.\nPass a ModuleState from extract_state_dict, or give a "
            "state_dict() to load_state_dict."
        )
    if isinstance(target, nn.Module):
        params, buffers = named_containers(target)
    else:
        params = {f"params[{i}]": own for i, own in enumerate(target.params)}
        buffers = {f"buffers[{i}]": own for i, own in enumerate(target.buffers)}
    yield from _container_writes(params, state.params, "parameters")
    _check_ties(params, state.params)
    if state.buffers:  # There are none after with_buffers=False.
        copier = Copier("reference", None, "recover_state_dict")
        for container, key, tensor in _container_writes(buffers, state.buffers, "buffers"):
            yield container, key, copier.detached(tensor) if state.detach_buffers else tensor


def _container_writes(
    named: dict[str, Any], given: tuple[Container, ...], kind: str
) -> Iterator[Write]:
    for position, (prefix, own) in enumerate(named.items()):
        dotted = f"{prefix}." if prefix else ""
        new = without_none(given[position]) if position < len(given) else {}
        # A buffer that holds None may be filled, as a cache is. A missing bias may not.
        fillable = new if kind == "buffers" else ()
        expected = {key: t for key, t in own.items() if t is not None or key in fillable}
        _check_keys(expected, new, dotted.__add__)
        for key, tensor in new.items():
            _check_tensor(tensor if expected[key] is None else expected[key], tensor, dotted + key)
            yield own, key, tensor
    for position, extra in enumerate(given[len(named) :], len(named)):
        _check_keys({}, extra, f"{{}} (in dict {position} of the {kind})".format)


def _check_ties(named: dict[str, Any], given: tuple[Container, ...]) -> None:
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for (prefix, own), new in zip(named.items(), given, strict=False):
        for key, tensor in without_none(own).items():
            name = f"{prefix}.{key}" if prefix else key
            other, replacement = first.setdefault(id(tensor), (name, new[key]))
            if replacement is not new[key]:
                raise ArgumentError(
                    f"recover_state_dict: {other} and {name} are tied in the target but not in "
                    "the state.\nNothing was changed. Put one tensor in both places of the state."
                )


def _check_optimizer_state(optimizer: Any, state: Any) -> None:
    name, current = type(optimizer).__name__, optimizer.state_dict()
    if is_module_state(state) or pytree.children(state) is None:
        raise _mismatch(name, f"was given a {type(state).__name__}")
    own, new = pytree.children(current) or {}, pytree.children(state) or {}
    _check_keys(own, new, lambda key: f"entry {key!r} of {name}'s state")
    for key in own:
        ours, theirs = pytree.tensors_by_path(own[key]), pytree.tensors_by_path(new[key])
        label = f"{{}} in entry {key!r} of {name}'s state".format
        # State appears at the first step: for a whole group in TorchOpt, by parameter in torch.
        if ours and theirs and not isinstance(optimizer, torch.optim.Optimizer):
            _check_keys(ours, theirs, label)
        for path in filter(theirs.__contains__, ours):
            _check_tensor(ours[path], theirs[path], label(path))


def _check_keys(own: Mapping[Any, Any], new: Mapping[Any, Any], label: Any) -> None:
    for key in own:
        if key not in new:
            raise _mismatch(label(key), "is missing from the state")
    for key in new:
        if key not in own:
            raise _mismatch(label(key), "is in the state but not in the target")


def _check_tensor(own: torch.Tensor, new: object, name: str) -> None:
    if not isinstance(new, torch.Tensor):
        raise _mismatch(name, f"is a {type(new).__name__} in the state, not a tensor")
    if (own.shape, own.dtype) != (new.shape, new.dtype):
        ours, theirs = (f"{t.dtype} of shape {tuple(t.shape)}" for t in (own, new))
        raise _mismatch(name, f"is {ours} in the target and {theirs} in the state")


def _mismatch(name: str, problem: str) -> ArgumentError:
    return ArgumentError(
        f"recover_state_dict: {name} {problem}.\n"
        "Nothing was changed. Pass a state that was extracted from a target of the same structure."
    )
