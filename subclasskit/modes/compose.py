"""Several modes as one, and modes that travel with a function."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .. import _compat
from ..errors import ArgumentError
from .function_modes import FunctionMode
from .mode import F, Mode, require_behaviour, require_plain_function, update_wrapper
from .recomputation import open_records
from .stack import Block, function_modes_in, modes_in, run_in_block


class _Observers(Mode):
    """Observers that share one entry of the stack."""

    def __init__(self, observers: Sequence[Mode]) -> None:
        self.observers = tuple(observers)
        self._sk_observers = tuple(map(_filtered, observers))

    def _sk_modes(self) -> Sequence[Mode]:
        return self.observers

    def observe(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        for observe in self._sk_observers:
            observe(op, args, kwargs, out)

    def __repr__(self) -> str:
        return f"fuse({', '.join(map(repr, self.observers))})"


def _filtered(mode: Mode) -> Callable[..., Any]:
    ops, observe = mode._sk_ops, mode.observe
    if ops is None:
        return observe
    return lambda op, args, kwargs, out: id(op) in ops and observe(op, args, kwargs, out)


def _as_entry(modes: Sequence[Mode]) -> Mode:
    return modes[0] if len(modes) == 1 else _Observers(modes)


def merge_observers(stack: Sequence[Any]) -> list[Any]:
    """`stack` with each run of adjacent observers as one entry."""
    merged: list[Any] = []
    for observes, run in itertools.groupby(
        stack, lambda e: isinstance(e, Mode) and not (e._sk_dispatches or e._sk_has_rules)
    ):
        entries = list(run)
        merged += [_as_entry(modes_in(entries))] if observes else entries
    return merged


class _Fused(Mode):
    def __init__(self, modes: Sequence[Mode]) -> None:
        self.modes = tuple(modes)
        self.customised = any(
            type(mode).__enter__ is not Mode.__enter__ or type(mode).__exit__ is not Mode.__exit__
            for mode in modes
        )

    def _sk_open(self, block: Block) -> None:
        below = _compat.user_modes()
        # One block serves for all, unless a mode has its own `__enter__` or `__exit__` to run.
        if not self.customised:
            on_operators = [mode for mode in self.modes if not mode._sk_on_functions]
            block.open(below + merge_observers(on_operators), self.modes)
            return
        block.open(below, ())
        with contextlib.ExitStack() as exits:
            for mode in self.modes:
                exits.enter_context(mode)
            merged = Block(self)
            exits.push(lambda kind, error, traceback: merged.leave(error))
            merged.open(below + merge_observers(_compat.user_modes()[len(below) :]), ())
            merged.base, merged.exits = block, exits.pop_all()

    def __repr__(self) -> str:
        return f"fuse({', '.join(map(repr, self.modes))})"


def fuse(*modes: Mode) -> Mode:
    """One mode that equals entering `modes` in order.

    Adjacent observers share one dispatch, and do not see each other's own operators.
    """
    for mode in modes:
        require_mode(mode, "sk.fuse")
    return _Fused([one for mode in modes for one in unfused(mode)])


def unfused(mode: Mode) -> Sequence[Mode]:
    return mode.modes if isinstance(mode, _Fused) else (mode,)


def require_mode(mode: object, user: str) -> None:
    if isinstance(mode, type) and issubclass(mode, Mode):
        raise ArgumentError(
            f"{user} was given {mode.__name__} itself.\nCall it first: {mode.__name__}(...)."
        )
    if not isinstance(mode, Mode):
        raise ArgumentError(
            f"{user} was given a {type(mode).__name__}, which is not an sk.Mode.\n"
            "Pass modes one by one, and enter torch's own in a `with` statement."
        )
    for one in unfused(mode):
        require_behaviour(one)


def _with_missing(stack: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    """`stack` with each `sk.Mode` of `wanted` that it lacks, inserted in the order of `wanted`."""
    # The operators of a `ModeTensor` always come here with an empty stack.
    if not stack:
        return [entry for entry in wanted if isinstance(entry, Mode)]
    unclaimed = [(one, i) for i, entry in enumerate(stack) for one in modes_in([entry]) or [entry]]
    added: list[list[Mode]] = [[] for _ in range(len(stack) + 1)]
    position = 0
    for entry in wanted:
        missing = []
        for one in modes_in([entry]) or [entry]:
            found = [i for i, (active, _) in enumerate(unclaimed) if active is one]
            if found:
                position = max(position, unclaimed.pop(found[0])[1] + 1)
            elif isinstance(one, Mode):
                missing.append(one)
        if missing:
            added[position].append(_as_entry(missing))
    return added[0] + [e for at, entry in enumerate(stack) for e in (entry, *added[at + 1])]


@_compat.never_compiled(callees=False)
def run_under(
    wanted: Sequence[Any], fn: Callable[..., Any], args: Any, kwargs: Any, carried_from: Any = ()
) -> Any:
    """Calls `fn` after adding each `sk.Mode` of the stack `wanted` that is not active.

    Function modes may follow that stack.
    """

    def open_block(block: Block) -> None:
        on_operators = [mode for mode in wanted if not isinstance(mode, FunctionMode)]
        stack = _with_missing(_compat.user_modes(), on_operators)
        block.open(stack, modes_in(wanted), carried_from)

    return run_in_block(open_block, fn, args, kwargs)


def carry(fn: F) -> F:
    """Binds the modes that are active now to `fn`, for another thread or a checkpoint.

    A mode that is already active where `fn` is called is not entered again.
    """
    require_plain_function(fn, "sk.carry")
    wanted = _compat.user_modes() + function_modes_in(_compat.function_modes())
    if not modes_in(wanted):
        return fn
    carried_from = open_records()

    def carried(*args: Any, **kwargs: Any) -> Any:
        return run_under(wanted, fn, args, kwargs, carried_from)

    return update_wrapper(fn, carried)
