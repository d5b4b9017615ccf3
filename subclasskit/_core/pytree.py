"""Walking nested containers, and the tensors inside a tensor subclass.

torch's pytree takes an unregistered dict subclass or dataclass for a leaf, which would silently
skip the tensors in it. It also costs more than most operators do.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list

from .. import _compat
from .protocols import WrapperTensor

Tensor = torch.Tensor
KeyPath = tuple[Any, ...]
# What an operator's arguments mostly are, so that these are known for leaves by one lookup.
_SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, slice, torch.Size, torch.dtype, torch.device}
    | {torch.layout, torch.memory_format, torch.SymInt}
)


def children(node: Any) -> dict[Any, Any] | None:
    """The children of a container by key, or None for a leaf."""
    if type(node) in _SCALARS or isinstance(node, Tensor):
        return None
    if isinstance(node, list | tuple | deque):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type | torch.nn.Module):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    flat, spec = _compat.tree_flatten(node)
    return None if spec.is_leaf() else dict(enumerate(flat))


def with_children(node: Any, new: dict[Any, Any]) -> Any:
    """A new container like `node`, with these in place of its `children`."""
    if isinstance(node, immutable_dict | immutable_list):
        return type(node)(new if isinstance(node, dict) else new.values())
    if isinstance(node, MutableMapping | list | deque):
        rebuilt = copy.copy(node)
        for key, child in new.items():
            rebuilt[key] = child
        return rebuilt
    if isinstance(node, Mapping):
        return type(node)(new)  # type: ignore[call-arg]
    if isinstance(node, tuple):
        kind: Any = type(node)
        return kind._make(new.values()) if hasattr(kind, "_make") else kind(list(new.values()))
    if dataclasses.is_dataclass(node):
        record = copy.copy(node)
        for key, child in new.items():
            object.__setattr__(record, key, child)  # It may be frozen.
        return record
    return _compat.tree_unflatten(list(new.values()), _compat.tree_flatten(node)[1])


def tree_leaves_with_path(
    tree: Any, path: KeyPath = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """Each leaf with the keys that lead to it. A container inside itself is not entered again."""
    below = children(tree)
    if below is None:
        yield path, tree
    elif id(tree) not in above:
        for key, child in below.items():
            yield from tree_leaves_with_path(child, (*path, key), (*above, id(tree)))


def tensors_by_path(tree: Any) -> dict[KeyPath, Tensor]:
    return {path: leaf for path, leaf in tree_leaves_with_path(tree) if isinstance(leaf, Tensor)}


def tree_map(fn: Callable[[Any], Any], tree: Any, above: tuple[int, ...] = ()) -> Any:
    """New containers of the same types, with `fn` applied to the leaves."""
    below = children(tree)
    if below is None:
        return fn(tree)
    if id(tree) in above:
        return tree
    above += (id(tree),)
    return with_children(tree, {key: tree_map(fn, child, above) for key, child in below.items()})


def tensors_in(*values: Any) -> list[torch.Tensor]:
    """The tensors in an operator's `args`, `kwargs` or result, in order, through their lists."""
    found = []
    for node in values:
        kind = type(node)
        if kind is Tensor:
            found.append(node)
        elif kind in _SCALARS:
            continue
        elif kind is tuple or kind is list:
            found += tensors_in(*node)
        elif kind is dict:
            found += tensors_in(*node.values()) if node else ()
        elif isinstance(node, Tensor):
            found.append(node)
        else:
            found += tensors_by_path(node).values()
    return found


def map_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree` with `fn` applied to each of `tensors_in(tree)`."""
    kind = type(tree)
    if kind in _SCALARS:
        return tree
    if kind is tuple or kind is list:
        return kind([fn(t) if isinstance(t, Tensor) else map_tensors(fn, t) for t in tree])
    if kind is dict:
        return {key: map_tensors(fn, item) for key, item in tree.items()} if tree else {}
    if isinstance(tree, Tensor):
        return fn(tree)
    # Any other container may be a user's object with state, so it is copied only if it must be.
    old = tensors_by_path(tree).values()
    new = [fn(tensor) for tensor in old]
    if all(map(operator.is_, old, new)):
        return tree
    left = iter(new)
    return tree_map(lambda leaf: next(left) if isinstance(leaf, Tensor) else leaf, tree)


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that a wrapper or another library's traceable subclass holds, by name."""
    if isinstance(tensor, WrapperTensor):
        return tensor._sk_inner_tensors()
    flatten = getattr(tensor, "__tensor_flatten__", None)
    named = {name: getattr(tensor, name) for name in flatten()[0]} if flatten else {}
    return {name: inner for name, inner in named.items() if isinstance(inner, Tensor)}


def leaf_tensors(tensor: Tensor, through: type = Tensor) -> list[Tensor]:
    """The tensors that hold the data, under every level of `inner_tensors`.

    Only instances of `through` are entered.
    """
    inner = type(tensor) is not Tensor and isinstance(tensor, through) and inner_tensors(tensor)
    if not inner:
        return [tensor]
    return [leaf for each in inner.values() for leaf in leaf_tensors(each, through)]
