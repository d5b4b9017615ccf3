"""Copies and pickles of an annotated parameter."""

from __future__ import annotations

import copy
import functools
import types
from typing import Any

import torch
from torch import nn

from .._core import registered_values, registry
from ..errors import ArgumentError
from .annotations import (
    DETACHED,
    UNSET,
    add_classes,
    annotations_of,
    apply_annotations,
    extra_attributes,
    set_requires_grad,
    without_annotations,
)
from .class_cache import parts_of, stands_for

VERSION = 1


def detached(t: torch.Tensor) -> torch.Tensor:
    """A new tensor on the same memory, with the class and attributes of `t` and no gradient."""
    out = without_annotations(t)
    extras = extra_attributes(t, out)
    apply_annotations(out, annotations_of(t), _left_out(t))
    vars(out).update(extras, **_marks(t))
    return out


def state_dict_entry(t: torch.Tensor) -> torch.Tensor:
    """Like `detached`, without what is not persistent, and without the methods of modules."""
    out = without_annotations(t)
    found = {cls: values for cls, values in annotations_of(t).items() if not stands_for(cls)}
    if not found:
        return out
    extras = extra_attributes(t, out)
    unset = parts_of(type(t)).non_persistent.union(_left_out(t))
    for values in (*found.values(), extras):
        for name in [k for k, v in values.items() if k in unset or _is_bound_to_module(v)]:
            unset |= {name}
            del values[name]
    apply_annotations(out, found, unset)
    vars(out).update(extras)
    vars(out)[DETACHED] = True
    if unset:
        vars(out)[UNSET] = unset
    return out


def _is_bound_to_module(value: Any) -> bool:
    if type(value) is functools.partial:
        held = (value.func, *value.args, *value.keywords.values())
        return any(isinstance(item, nn.Module) or _is_bound_to_module(item) for item in held)
    return type(value) is types.MethodType and isinstance(value.__self__, nn.Module)


def _marks(t: torch.Tensor) -> dict[str, Any]:
    """What says that `t` is a `state_dict_entry`, as its copies are too."""
    state = vars(t)
    return {k: state[k] for k in (DETACHED, UNSET) if k in state} if DETACHED in state else {}


def _left_out(t: torch.Tensor) -> frozenset[str]:
    return vars(t).get(UNSET, frozenset()) if DETACHED in vars(t) else frozenset()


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
    vars(out).update(_marks(self))
    return out


def reduce(self: torch.Tensor, protocol: Any) -> tuple[Any, ...]:
    data = without_annotations(self)
    record: dict[str, Any] = {
        "version": VERSION,
        "data": data,
        "requires_grad": self.requires_grad,
        "annotations": [(registry.reference(c), v) for c, v in annotations_of(self).items()],
        "attributes": extra_attributes(self, data),
    }
    if DETACHED in vars(self):
        # Elsewhere a registered value is pickled as itself, so that it stays one shared object.
        record["left_out"] = left_out = sorted(_left_out(self))
        for values in (*(values for _, values in record["annotations"]), record["attributes"]):
            for name in list(values):
                value, where = values.pop(name), f"{type(self).__name__}.{name}"
                if name not in left_out:
                    values[name] = registered_values.for_pickle(value, where)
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
    found = {registry.resolve(ref): values for ref, values in record["annotations"]}
    apply_annotations(out, found, record.get("left_out", ()))
    vars(out).update(record["attributes"])
    if "left_out" in record:
        vars(out).update({DETACHED: True, UNSET: frozenset(record["left_out"])})
    return out


torch.serialization.add_safe_globals([rebuild])
