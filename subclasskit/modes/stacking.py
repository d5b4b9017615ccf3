"""Several modes as one, and modes that travel with a function."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

from .. import _torch_modes as _torch
from ..errors import ArgumentError
from .base import F, Mode, require_plain_function
from .blocks import Block, innermost
from .recomputing import Record, members, open_records


class _Observers(Mode):
    """Observers that share one entry of the stack."""

    def __init__(self, observers: Sequence[Mode]) -> None:
        self.observers = tuple(observers)
        self.watching = [(mode._sk_ops, mode.observe) for mode in observers if mode._sk_observes]

    @property
    def _sk_members(self) -> Sequence[Mode]:
        return self.observers

    def observe(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        for ops, observe in self.watching:
            if ops is None or id(op) in ops:
                observe(op, args, kwargs, out)

    def __repr__(self) -> str:
        return f"fuse({', '.join(map(repr, self.observers))})"


def _only_looks(entry: Any) -> bool:
    return isinstance(entry, Mode) and not (entry._sk_dispatches or entry._sk_has_rules)


def _as_entry(modes: Sequence[Mode]) -> Mode:
    return modes[0] if len(modes) == 1 else _Observers(modes)


def _grouped(stack: Sequence[Any]) -> list[Any]:
    runs = itertools.groupby(stack, _only_looks)
    return [e for looks, run in runs for e in ([_as_entry(members([*run]))] if looks else run)]


class _Fused(Mode):
    def __init__(self, modes: Sequence[Mode]) -> None:
        self.modes = tuple(modes)

    @_torch.never_compiled(callees=False)
    def __enter__(self) -> Self:
        callback = _torch.set_compiler_callback(None)
        depth = len(_torch.user_modes())
        # Each is really entered, since it may have an `__enter__` of its own.
        with contextlib.ExitStack() as entered:
            entered.callback(_torch.set_compiler_callback, callback)
            for mode in self.modes:
                entered.enter_context(mode)
            stack = _torch.user_modes()
            block = Block(self, stack[:depth] + _grouped(stack[depth:]), ())
            entered.callback(block.close)
            block.leave = entered.pop_all()
        return self

    def __exit__(self, *exception: Any) -> Any:
        return innermost(self).leave.__exit__(*exception or (None, None, None))

    def __repr__(self) -> str:
        return f"fuse({', '.join(map(repr, self.modes))})"


def fuse(*modes: Mode) -> Mode:
    """One mode that equals entering `modes` in order.

    Adjacent observers share one dispatch, and do not see each other's own operators.
    """
    for mode in modes:
        require_mode(mode, "sk.fuse")
    return _Fused([one for mode in modes for one in parts(mode)])


def parts(mode: Mode) -> Sequence[Mode]:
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


@_torch.never_compiled(callees=False)
def run_under(
    entries: Sequence[Mode], made_in: Sequence[Record], fn: Callable[..., Any], args: Any, kw: Any
) -> Any:
    """Calls `fn` with those of `entries` that are not active added to the stack, in their order.

    `made_in` are the checkpoints whose recomputation would not know of `entries`.
    """
    callback = _torch.set_compiler_callback(None)
    try:
        stack = _torch.user_modes()
        unclaimed = [(mode, at) for at, entry in enumerate(stack) for mode in members([entry])]
        position = len(stack)
        for entry in reversed(entries):
            missing: list[Mode] = []
            for mode in reversed(entry._sk_members):
                found = [i for i, (active, _) in enumerate(unclaimed) if active is mode]
                if found:
                    position = min(position, unclaimed.pop(found[-1])[1])
                else:
                    missing.insert(0, mode)
            if missing:
                stack.insert(position, _as_entry(missing))
        records = [record for record in open_records() if record not in made_in]
        block = Block(fn, stack, members(entries), records=records)
        try:
            return fn(*args, **kw)
        finally:
            block.close()
    finally:
        _torch.set_compiler_callback(callback)


def carry(fn: F) -> F:
    """Binds the modes that are active now to `fn`, for another thread or a checkpoint.

    A mode that is already active where `fn` is called is not entered again.
    """
    require_plain_function(fn, "sk.carry")
    entries = [entry for entry in _torch.user_modes() if isinstance(entry, Mode)]
    if not entries:
        return fn
    made_in = open_records()

    # A module's attributes are not copied, as they would be a function's.
    @functools.wraps(fn, updated=())
    def carried(*args: Any, **kwargs: Any) -> Any:
        return run_under(entries, made_in, fn, args, kwargs)

    return cast(F, carried)
