"""Putting modes on this thread's stack, and taking them off."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _compat
from .._core.type_errors import raise_original
from ..errors import SubclassError

# Each is called as a block opens, and may return a function for the block to call as it closes.
BLOCK_HOOKS: list[Callable[[Block], Callable[[], None] | None]] = []

# The open blocks are kept beside the mode stack, so that both reach the threads of a backward pass.
_BLOCKS = "subclasskit.blocks"


class StackEntry(_compat.TorchDispatchMode):
    """An entry of torch's mode stack that belongs to this package."""

    def _sk_modes(self) -> Sequence[Any]:
        """The modes that this entry runs. Fused observers share one entry."""
        return (self,)

    def _sk_equals(self, other: Any) -> bool:
        """Whether `other` is known to give the same results as this mode."""
        return other is self


def modes_in(stack: Iterable[Any]) -> list[Any]:
    """The instances of `sk.Mode` in a mode stack, with fused observers listed one by one."""
    return [mode for entry in stack if isinstance(entry, StackEntry) for mode in entry._sk_modes()]


def entered_modes() -> list[Any]:
    """The modes of the open blocks, even those that torch has popped to run their handlers."""
    blocks = _compat.get_obj_in_tls(_BLOCKS, ())
    return modes_in(entry for block in blocks for entry in block.stack)


class Block:
    """The time for which a thread's mode stack is `stack`, because `owner` has added `modes`.

    Dynamo would compile the calls that open a block, so the caller pauses it before anything else
    and passes the `callback` to restore. `carried_from` are the records of the checkpoints in which
    `sk.carry` took the modes.

    `TorchDispatchMode.__enter__` is not used: it saves and restores process-wide flags, which two
    threads that overlap leave set for good.
    """

    # Set by a fused mode that has entered its members one by one, to leave them with the block.
    exits: Any = None

    def __init__(
        self,
        owner: object,
        callback: Any,
        stack: list[Any],
        modes: Sequence[Any],
        carried_from: Sequence[object] = (),
    ) -> None:
        self.owner, self.callback, self.stack, self.modes = owner, callback, stack, modes
        self.carried_from, self.thread = carried_from, threading.get_ident()
        self.outer_stack, self.outer = _compat.user_modes(), _compat.get_obj_in_tls(_BLOCKS, ())
        self.cleanups: list[Callable[[], None]] = []
        try:
            for hook in BLOCK_HOOKS:
                if cleanup := hook(self):
                    self.cleanups.append(cleanup)
            _set_state(stack, (*self.outer, self))
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __enter__(self) -> Block:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _set_state(self.outer_stack, self.outer)
        while self.cleanups:
            self.cleanups.pop()()
        try:
            raise_original(error)
        finally:
            _compat.set_eval_frame(self.callback)


def innermost(owner: object) -> Block:
    """The block that `owner` is about to leave, which must be the last one entered."""
    blocks, stack = _compat.get_obj_in_tls(_BLOCKS, ()), _compat.user_modes()
    if not any(block.owner is owner for block in blocks):
        raise SubclassError(
            f"{owner!r} is being left by a thread that is not inside it.\n"
            "Enter and leave a mode in one thread, with a `with` statement."
        )
    last = blocks[-1]
    if last.owner is not owner or list(map(id, stack)) != list(map(id, last.stack)):
        later = last.owner if last.owner is not owner or not stack else stack[-1]
        raise SubclassError(
            f"{owner!r} is being left out of order: {later!r} was entered after it.\n"
            "Leave modes in the reverse order of entry, and do not yield or await inside a block."
        )
    return last


def _set_state(stack: Sequence[Any], blocks: tuple[Block, ...]) -> None:
    for _ in _compat.user_modes():
        _compat.pop_mode()
    for mode in stack:
        _compat.push_mode(mode)
    _compat.stash_obj_in_tls(_BLOCKS, blocks)
