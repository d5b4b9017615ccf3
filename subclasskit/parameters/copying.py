"""Copies and pickles of an annotated parameter."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .._core import registry
from ..errors import ArgumentError
from .annotations import (
    add_classes,
    annotations_of,
    apply_annotations,
    extra_attributes,
    set_requires_grad,
    without_annotations,
)
from .class_cache import parts_of

VERSION = 1


def detached(t: torch.Tensor) -> torch.Tensor:
    """A new tensor on the same memory, with the class and attributes of `t` and no gradient."""
    out = without_annotations(t)
    extras = extra_attributes(t, out)
    apply_annotations(out, annotations_of(t))
    vars(out).update(extras)
    return out


def shallow_copy(self: torch.Tensor) -> torch.Tensor:
    out = detached(self)
    set_requires_grad(out, self.requires_grad)
    return out


def deep_copy(self: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    if id(self) in memo:
        return memo[id(self)]
    data, parts = without_annotations(self), parts_of(type(self))
    out = data.clone() if parts.host is None else copy.deepcopy(data, memo)
    set_requires_grad(out, self.requires_grad)
    # Before the fields are copied, since one of them may lead back to this parameter.
    memo[id(self)] = out
    add_classes(out, parts.annotations)
    for values in (*annotations_of(self).values(), extra_attributes(self, data)):
        vars(out).update(copy.deepcopy(values, memo))
    return out


def reduce(self: torch.Tensor, protocol: Any) -> tuple[Any, ...]:
    data = without_annotations(self)
    record = {
        "version": VERSION,
        "data": data,
        "requires_grad": self.requires_grad,
        "annotations": [(registry.reference(c), v) for c, v in annotations_of(self).items()],
        "attributes": extra_attributes(self, data),
    }
    return rebuild, (record,)


def rebuild(record: dict[str, Any]) -> torch.Tensor:
    """Saved files name this function and hold its argument, so neither may ever change.

    A release may add keys that older ones can ignore; any other change takes a new version.
    """
    if record.get("version") != VERSION:
        raise ArgumentError(
            f"This parameter was pickled in format {record.get('version')!r}, and this release "
            f"reads format {VERSION}.\nUpgrade subclasskit."
        )
    out = record["data"]
    set_requires_grad(out, record["requires_grad"])
    apply_annotations(out, {registry.resolve(ref): values for ref, values in record["annotations"]})
    vars(out).update(record["attributes"])
    return out


torch.serialization.add_safe_globals([rebuild])
