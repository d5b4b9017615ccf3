"""Telling autograd of a write to a buffer or a member, which share memory but no version counter.

With one counter, a write to any member would fail every backward pass that has saved another.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from .. import _compat
from .._core import pytree

_AUGMENTED = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_LEAVE_VALUES = {"requires_grad_", "detach_", "share_memory_", "rename_"}
_IN_PLACE = [
    "__setitem__",
    *(f"__i{name}__" for name in _AUGMENTED),
    *(n for n in dir(torch.Tensor) if n[-1] == "_" and n[0] != "_" and n not in _LEAVE_VALUES),
]


class ReportsWrites:
    """Its in-place methods call `_sk_written`. A `__torch_function__` would slow every read."""

    __slots__ = ()

    def _sk_written(self) -> None:
        raise NotImplementedError


def _reporting(name: str) -> Callable[..., Any]:
    def method(self: ReportsWrites, *args: Any, **kwargs: Any) -> Any:
        result = getattr(super(ReportsWrites, self), name)(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._sk_written()
        return result

    method.__name__ = name
    return method


for _name in _IN_PLACE:
    setattr(ReportsWrites, _name, _reporting(_name))


class Versions:
    """Passes writes on between one buffer and its members."""

    # How much of the buffer's version stands for writes that the members have counted.
    _from_members = 0
    _passed_on = 0

    def follow(self, flat: torch.Tensor, members: Sequence[torch.Tensor]) -> None:
        self._flat, self._members = flat, members

    def buffer_writes(self) -> int:
        return _compat.version_of(self._flat) - self._from_members

    def buffer_written(self) -> None:
        increment_version(self._members)
        self._passed_on = self.buffer_writes()

    def member_written(self) -> None:
        increment_version(self._flat)
        self._from_members += 1

    def catch_up(self, since: int) -> None:
        if self.buffer_writes() not in (since, self._passed_on):
            self.buffer_written()


def check_before_backward(outputs: Any, all_versions: Sequence[Versions]) -> None:
    """Catches the writes that no method sees: through a view, `out=` or a foreach function."""
    tensors = (outputs,) if isinstance(outputs, torch.Tensor) else pytree.tensors_in(outputs)
    # A model may keep its output, and the collector cannot see a cycle through a node.
    seen = [(weakref.ref(versions), versions.buffer_writes()) for versions in all_versions]
    for node in set(map(_compat.raw_grad_fn.__get__, tensors)) - {None}:
        # A member that is returned as it is has a node that serves every pass.
        if not hasattr(node, "hooked_members"):
            node.register_prehook(functools.partial(_catch_up, seen))


def _catch_up(seen: list[tuple[weakref.ref[Versions], int]], grads: object) -> None:
    for find, count in seen:
        if (versions := find()) is not None:
            versions.catch_up(count)
