"""Putting modes on this thread's stack, and taking them off."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from .. import _compat
from .._core.type_errors import raise_original
from ..errors import SubclassError

# Each is called as a block opens. Before it changes anything, it adds to `block.cleanups` a
# function that undoes as much as was done, and that can be called twice.
BLOCK_HOOKS: list[Callable[[Block], None]] = []

# The open blocks are kept beside the mode stack, so that both reach the threads of a backward pass.
_BLOCKS = "subclasskit.blocks"


class _Tracing(threading.local):
    # The `TracedGraph` that `sk.compile_backend` is tracing in this thread.
    graph: Any = None


tracing = _Tracing()


class StackEntry(_compat.TorchDispatchMode):
    """An entry of torch's mode stack that belongs to this package."""

    # True for a function mode, which is on neither stack, but has a `FunctionEntry` stand for it.
    _sk_on_functions = False

    def _sk_modes(self) -> Sequence[Any]:
        """The modes that this entry runs. Fused observers share one entry."""
        return (self,)

    def _sk_equals(self, other: Any) -> bool:
        """Whether `other` is known to give the same results as this mode."""
        return other is self


class FunctionEntry(TorchFunctionMode):
    """An entry of torch's stack of function modes that belongs to this package."""

    mode: Any


def function_modes_in(stack: Iterable[Any]) -> list[Any]:
    return [entry.mode for entry in stack if isinstance(entry, FunctionEntry)]


def without_function_entries(stack: Iterable[Any]) -> list[Any]:
    return [entry for entry in stack if not isinstance(entry, FunctionEntry)]


def modes_in(stack: Iterable[Any]) -> list[Any]:
    """The instances of `sk.Mode` in a mode stack, with fused observers listed one by one."""
    return [mode for entry in stack if isinstance(entry, StackEntry) for mode in entry._sk_modes()]


def open_blocks() -> tuple[Block, ...]:
    """This thread's blocks, outermost first, with those that a backward pass has inherited."""
    return _compat.get_obj_in_tls(_BLOCKS, ())


def entered_modes() -> list[Any]:
    """The modes of the open blocks, even those that torch has popped to run their handlers."""
    return [mode for block in open_blocks() for mode in block.active]


class Block:
    """The time for which a thread's mode stack is `stack`, because `owner` has added `modes`.

    Making a block changes nothing, and `close` undoes any part of `open`, however often it is
    interrupted and called again. So a caller makes the block, and does the rest in a `try` that
    closes it. That begins by turning the compiler off, as dynamo would compile these calls.

    `TorchDispatchMode.__enter__` is not used: it saves and restores process-wide flags, which two
    threads that overlap leave set for good.
    """

    # Set by a fused mode that has entered its members one by one, to leave them with the block.
    exits: Any = None
    # For such a block, the one that was opened before its members.
    base: Block | None = None
    # The stack to go back to, from when `open` begins until `close` has finished.
    outer_stack: list[Any] | None = None

    @_compat.never_compiled(callees=False)
    def __init__(self, owner: object) -> None:
        self.callback = _compat.eval_frame_callback()
        self.owner, self.thread = owner, threading.get_ident()
        self.cleanups: list[Callable[[], None]] = []

    def open(
        self, stack: list[Any], modes: Sequence[Any], carried_from: Sequence[object] | None = None
    ) -> None:
        """`carried_from` are the records of the checkpoints in which `sk.carry` took the modes."""
        self.stack, self.modes, self.carried_from = stack, modes, carried_from or ()
        self.is_carried = carried_from is not None
        self.functions = [mode for mode in modes if mode._sk_on_functions]
        # Every `sk.Mode` that is on the stack or that this block adds.
        self.active = modes_in(stack) + self.functions
        self.outer, self.outer_stack = open_blocks(), _compat.user_modes()
        for hook in BLOCK_HOOKS:
            hook(self)
        _compat.set_user_modes(stack)
        _compat.stash_obj_in_tls(_BLOCKS, (*self.outer, self))
        if self.functions:
            self._add_function_entries()

    def _add_function_entries(self) -> None:
        stack, added = _compat.function_modes(), []

        def remove() -> None:
            # `set_default_device` may have changed the stack in the meantime, for good.
            _compat.set_function_modes([e for e in _compat.function_modes() if e not in added])

        self.cleanups.append(remove)
        position = len(stack)
        for mode in reversed(self.functions):
            active = [i for i in range(position) if function_modes_in(stack[i : i + 1]) == [mode]]
            if self.is_carried and active:
                position = active[-1]
            else:
                added.append(mode._sk_entry())
                stack.insert(position, added[-1])
        _compat.set_function_modes(stack)

    @_compat.never_compiled(callees=False)
    def close(self) -> None:
        if self.outer_stack is not None:
            # An interrupt may have kept a later block from being left.
            for later in reversed(open_blocks()[len(self.outer) + 1 :]):
                later.close()
            while self.cleanups:
                self.cleanups[-1]()
                self.cleanups.pop()
            # Last, so that an enclosing block finds this one for as long as it has work left.
            _compat.set_user_modes(self.outer_stack)
            _compat.stash_obj_in_tls(_BLOCKS, self.outer)
            self.outer_stack = None
        _compat.set_eval_frame(self.callback)

    @_compat.never_compiled(callees=False)
    def leave(self, error: BaseException | None) -> None:
        """Closes the block, which `error` is leaving, and raises a `TypeError` lost in it."""
        try:
            if self.outer_stack is not None:
                raise_original(error)
        finally:
            self.close()


@_compat.never_compiled(callees=False)
def run_in_block(
    open_block: Callable[[Block], None], fn: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    block = Block(fn)
    try:
        try:
            _compat.set_eval_frame(None)
            open_block(block)
            out = fn(*args, **kwargs)
            block.leave(None)
            return out
        except BaseException as error:
            block.leave(error)
            raise
    except BaseException:
        block.close()
        raise


def innermost(owner: object, error: BaseException | None) -> Block:
    """The block that `owner` is about to leave: the last one, unless `error` is an interrupt."""
    blocks, stack = open_blocks(), _compat.user_modes()
    if (
        blocks
        and (last := blocks[-1]).owner is owner
        and len(stack) == len(last.stack)
        and all(map(operator.is_, stack, last.stack))
    ):
        return last
    owned = [block for block in blocks if block.owner is owner]
    if not owned:
        raise SubclassError(
            f"{owner!r} is being left by a thread that is not inside it.\n"
            "Enter and leave a mode in one thread, with a `with` statement."
        )
    if error is not None and not isinstance(error, (Exception, GeneratorExit)):
        return owned[-1]
    last = blocks[-1]
    later = last.owner if last.owner is not owner or not stack else stack[-1]
    raise SubclassError(
        f"{owner!r} is being left out of order: {later!r} was entered after it.\n"
        "Leave modes in the reverse order of entry, and do not yield or await inside a block."
    )
