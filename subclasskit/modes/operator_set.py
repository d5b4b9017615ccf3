"""The operators that a mode is limited to. Pickles name this module."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from ..errors import ArgumentError


class OperatorSet(frozenset[int]):
    """The `id` of each overload, which is much quicker to hash, and is pickled as its name."""

    overloads: tuple[Any, ...]

    def __new__(cls, overloads: Iterable[Any]) -> OperatorSet:
        overloads = tuple(overloads)
        self = super().__new__(cls, map(id, overloads))
        self.overloads = overloads
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return from_names, (tuple(map(str, self.overloads)),)


def from_names(names: Iterable[str]) -> OperatorSet:
    return OperatorSet(map(_overload, names))


def _overload(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise ArgumentError(
            f"A pickled mode names the operator {name}, which is not defined.\n"
            "Import the module that defines it before loading."
        ) from None
