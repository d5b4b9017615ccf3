"""Nested containers of tensors.

torch's pytree takes an unregistered dict subclass or dataclass for a leaf, which would leave the
tensors in it shared or attached without a word.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from .. import _torch

Path = tuple[Any, ...]


def children(node: Any) -> dict[Any, Any] | None:
    """The children of a container by key, or None for a leaf."""
    if isinstance(node, torch.Tensor | torch.Size):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, list | tuple | deque):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type | torch.nn.Module):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    flat, spec = _torch.flatten_pytree(node)
    return None if spec.is_leaf() else dict(enumerate(flat))


def leaves(tree: Any, path: Path = (), above: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with the keys that lead to it. A container inside itself is not entered again."""
    below = children(tree)
    if below is None:
        yield path, tree
    elif id(tree) not in above:
        for key, child in below.items():
            yield from leaves(child, (*path, key), (*above, id(tree)))


def tensors(tree: Any) -> dict[Path, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)}


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    """New containers of the same types, with `fn` applied to the leaves."""
    below = children(tree)
    if below is None:
        return fn(tree)
    new = {key: map_leaves(fn, child) for key, child in below.items()}
    if isinstance(tree, MutableMapping | list | deque):
        rebuilt = copy.copy(tree)
        for key, child in new.items():
            rebuilt[key] = child
        return rebuilt
    if isinstance(tree, Mapping):
        return type(tree)(new)  # type: ignore[call-arg]
    if isinstance(tree, tuple):
        values = list(new.values())
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if dataclasses.is_dataclass(tree):
        record = copy.copy(tree)
        for key, child in new.items():
            object.__setattr__(record, key, child)  # it may be frozen
        return record
    return _torch.unflatten_pytree(list(new.values()), _torch.flatten_pytree(tree)[1])
