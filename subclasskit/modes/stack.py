"""Putting modes on this thread's stack, and taking them off."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _compat
from .._core.process_state import ProcessSetting
from ..errors import SubclassError
from .interop.checkpoint import Record, members, open_records
from .interop.compile import STANCE
from .module_tracker import TRACKER

if TYPE_CHECKING:
    from .mode import Mode


class _Open(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Block] = []


_OPEN = _Open()


class Block:
    """One stretch of time for which a thread's mode stack is `stack`.

    `TorchDispatchMode.__enter__` is not used: it saves and restores process-wide flags, which two
    threads that overlap leave set for good.

    `callback` is the compiler callback that the caller turned off, to be put back at the end.
    `records` are the checkpoints that will open this block again when they are recomputed.
    """

    # Leaves this block and those of its parts, for a fused mode that had to enter each of them.
    leave: contextlib.ExitStack

    def __init__(
        self,
        owner: object,
        stack: list[Any],
        modes: Sequence[Mode],
        callback: Any = None,
        records: Sequence[Record] | None = None,
    ) -> None:
        self.owner, self.stack, self.modes, self.callback = owner, stack, modes, callback
        self.records = open_records() if records is None else records
        self.held: list[ProcessSetting] = [STANCE]
        if any(mode._sk_modules for mode in members(stack)):
            self.held.append(TRACKER)
        for setting in self.held:
            setting.acquire()
        for record in self.records:
            record.own.extend(modes)
        self.before = _compat.user_modes()
        _replace(self.before, stack)
        # In case the user sets another stance inside the block.
        _compat.guard_against_modes(True)
        _OPEN.blocks.append(self)

    def close(self) -> None:
        _OPEN.blocks.pop()
        _compat.guard_against_modes(bool(_OPEN.blocks))
        _replace(_compat.user_modes(), self.before)
        for record in self.records:
            del record.own[len(record.own) - len(self.modes) :]
        for setting in self.held:
            setting.release()


def innermost(owner: object) -> Block:
    """The block that `owner` is about to leave, which must be the last one entered."""
    blocks, stack = _OPEN.blocks, _compat.user_modes()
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


def _replace(old: Sequence[Any], new: Sequence[Any]) -> None:
    for _ in old:
        _compat.pop_mode()
    for mode in new:
        _compat.push_mode(mode)
