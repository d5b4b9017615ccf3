"""Changing the class under a parameter's annotations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..parameters import annotations_of, combine

Annotations = Mapping[type, Mapping[str, Any]]

# What a generated class leaves to our classes, whose state it could not carry over.
OWN_METHODS = ("detach", "__copy__", "__deepcopy__", "__reduce_ex__")


def dress(tensor: torch.Tensor, host: type, annotations: Annotations) -> Any:
    """Makes `tensor` a `host` with exactly these annotations, in place."""
    # An ordinary assignment would be taken for a swap, which keeps the present annotations.
    object.__setattr__(tensor, "__class__", combine(host, *annotations))
    for values in annotations.values():
        vars(tensor).update(values)
    return tensor


def same_fields(one: Any, other: Any) -> bool:
    """Equality that also takes tensors and arrays, which count as equal only to themselves."""
    if one is other:
        return True
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same_fields(one[k], other[k]) for k in one)
    if isinstance(one, list | tuple) and type(one) is type(other):
        return len(one) == len(other) and all(map(same_fields, one, other))
    return not (hasattr(one, "shape") or hasattr(other, "shape")) and bool(one == other)


def shared_annotations(params: list[nn.Parameter]) -> Annotations:
    """The annotations that all of `params` have, with equal fields."""
    first, *rest = map(annotations_of, params)
    return {
        cls: values
        for cls, values in first.items()
        if all(cls in other and same_fields(values, other[cls]) for other in rest)
    }
