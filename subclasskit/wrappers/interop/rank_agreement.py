"""Checking that ranks which exchange the tensors of a wrapper agree on the rest of it."""

from __future__ import annotations

import enum
import hashlib
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from ..wrapper_base import WrapperBase, static_fields, tensor_fields

_VALUES = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype)


def deep_statics(t: torch.Tensor) -> list[Any]:
    """All that is not a tensor's data: classes, static fields, and which fields are present."""
    if not isinstance(t, WrapperBase):
        return []
    inner = {name: deep_statics(field) for name, field in tensor_fields(t).items()}
    return [t._sk_spec.name, static_fields(t), inner]


def ranks_agree(value: object, group: Any, device: torch.device) -> bool:
    """Whether every rank of the group passed the same value. All of them get the same answer."""
    digest = int.from_bytes(hashlib.sha256(repr(_portable(value)).encode()).digest()[:7])
    bounds = torch.tensor([digest, -digest], device=device)
    torch.distributed.all_reduce(bounds, torch.distributed.ReduceOp.MAX, group=group)
    highest, minus_lowest = bounds.tolist()
    return highest == -minus_lowest


def _portable(value: Any) -> Any:
    """The part of `value` that prints alike in any process, so no address and no device index."""
    if isinstance(value, _VALUES):
        return value
    if isinstance(value, (list, tuple)):
        return [_portable(item) for item in value]
    if isinstance(value, Mapping):
        return sorted(repr(_portable(item)) for item in value.items())
    if isinstance(value, (set, frozenset)):
        return sorted(repr(_portable(item)) for item in value)
    if hasattr(value, "tolist"):
        return value.tolist()
    declared = getattr(type(value), "__dataclass_fields__", ())
    return type(value).__qualname__, [_portable(getattr(value, name, None)) for name in declared]
