"""Putting modes on this thread's stack, and taking them off."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _compat
from .._core.type_errors import raise_original
from ..errors import SubclassError

# Later modules extend every mode through these lists.
# Each is called as a block opens, and pushes its own clean-up on `block.exits`.
BLOCK_HOOKS: list[Callable[[Block], None]] = []
# Each is called with a mode whose `dispatch` or rule has decided the result of an operator.
RESULT_HOOKS: list[Callable[[Any], None]] = []
# Each is called by `sk.carry`, and adds to `block.carried_from` for the calls of that function.
CARRY_HOOKS: list[Callable[[], Iterable[object]]] = []

# The open blocks are kept beside the mode stack, so that both reach the threads of a backward pass.
_BLOCKS = "subclasskit.blocks"


class StackEntry(_compat.TorchDispatchMode):
    """An entry of torch's mode stack that belongs to this package."""

    def _sk_modes(self) -> Sequence[Any]:
        """The modes that this entry runs. Fused observers share one entry."""
        return (self,)


def modes_in(stack: Iterable[Any]) -> list[Any]:
    """The instances of `sk.Mode` in a mode stack, with fused observers listed one by one."""
    return [mode for entry in stack if isinstance(entry, StackEntry) for mode in entry._sk_modes()]


def open_blocks() -> tuple[Block, ...]:
    return _compat.get_obj_in_tls(_BLOCKS, ())


def entered_modes() -> list[Any]:
    """The modes of the open blocks, even those that torch has popped to run their handlers."""
    return modes_in(entry for block in open_blocks() for entry in block.stack)


@_compat.never_compiled(callees=False)
def start_block() -> contextlib.ExitStack:
    """Pauses dynamo, which would compile the block's calls, and returns what a block ends with."""
    callback = _compat.pause_compiler()
    exits = contextlib.ExitStack()
    exits.callback(_compat.set_eval_frame, callback)
    exits.push(lambda kind, error, traceback: raise_original(error))
    return exits


class Block:
    """The time for which a thread's mode stack is `stack`, because `owner` has added `modes`.

    It ends when `exits`, which `start_block` made, is closed.

    `TorchDispatchMode.__enter__` is not used: it saves and restores process-wide flags, which two
    threads that overlap leave set for good.
    """

    def __init__(
        self,
        owner: object,
        stack: list[Any],
        modes: Sequence[Any],
        exits: contextlib.ExitStack,
        carried_from: Sequence[object] = (),
    ) -> None:
        self.owner, self.stack, self.modes = owner, stack, modes
        self.exits, self.carried_from = exits, carried_from
        for hook in BLOCK_HOOKS:
            hook(self)
        outer = open_blocks()
        exits.callback(_set_state, _compat.user_modes(), outer)
        _set_state(stack, (*outer, self))

    def keep_open(self) -> None:
        """Lets the block outlast the `with` statement that holds `exits`."""
        self.exits = self.exits.pop_all()


def innermost(owner: object) -> Block:
    """The block that `owner` is about to leave, which must be the last one entered."""
    blocks, stack = open_blocks(), _compat.user_modes()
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
