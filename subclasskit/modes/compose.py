"""Several modes as one, and modes that travel with a function."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

from .. import _compat
from .._core.type_errors import raise_original
from ..errors import ArgumentError
from .interop.checkpoint import Record, members, open_records
from .mode import F, Mode, require_behaviour, require_plain_function, standing_for
from .stack import Block, innermost


class _Observers(Mode):
    """Observers that share one entry of the stack."""

    def __init__(self, observers: Sequence[Mode]) -> None:
        self.observers = tuple(observers)
        self._sk_observers = tuple(map(_filtered, observers))

    @property
    def _sk_members(self) -> Sequence[Mode]:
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


def _only_looks(entry: Any) -> bool:
    return isinstance(entry, Mode) and not (entry._sk_dispatches or entry._sk_has_rules)


def _as_entry(modes: Sequence[Mode]) -> Mode:
    return modes[0] if len(modes) == 1 else _Observers(modes)


def grouped(stack: Sequence[Any]) -> list[Any]:
    """`stack` with each run of observers as one entry."""
    runs = itertools.groupby(stack, _only_looks)
    return [e for looks, run in runs for e in ([_as_entry(members([*run]))] if looks else run)]


class _Fused(Mode):
    def __init__(self, modes: Sequence[Mode]) -> None:
        self.modes = tuple(modes)
        self.customised = any(
            type(mode).__enter__ is not Mode.__enter__ or type(mode).__exit__ is not Mode.__exit__
            for mode in modes
        )

    @_compat.never_compiled(callees=False)
    def __enter__(self) -> Self:
        callback = _compat.pause_compiler()
        below = _compat.user_modes()
        if not self.customised:
            Block(self, below + grouped(self.modes), self.modes, callback)
            return self
        with contextlib.ExitStack() as entered:
            entered.callback(_compat.set_eval_frame, callback)
            for mode in self.modes:
                entered.enter_context(mode)
            block = Block(self, below + grouped(_compat.user_modes()[len(below) :]), ())
            entered.callback(block.close)
            block.leave = entered.pop_all()
        return self

    def __exit__(self, *exception: Any) -> Any:
        if not self.customised:
            return super().__exit__(*exception)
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
    for part in parts(mode):
        require_behaviour(part)


def _completed(stack: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    """`stack` with each missing mode of ours put right above the modes that it was above."""
    unclaimed = [(one, at) for at, entry in enumerate(stack) for one in members([entry]) or [entry]]
    added: list[list[Mode]] = [[] for _ in range(len(stack) + 1)]
    position = 0
    for entry in wanted:
        missing = []
        for one in members([entry]) or [entry]:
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
    wanted: Sequence[Any], made_in: Sequence[Record], fn: Callable[..., Any], args: Any, kw: Any
) -> Any:
    """Calls `fn` with those of our modes in the stack `wanted` that are not active added.

    `made_in` are the checkpoints whose recomputation would not know of `wanted`.
    """
    callback = _compat.pause_compiler()
    try:
        stack = _completed(_compat.user_modes(), wanted)
        records = [record for record in open_records() if record not in made_in]
        block = Block(fn, stack, members(wanted), records=records)
        try:
            out = fn(*args, **kw)
        except BaseException as error:
            raise_original(error)
            raise
        finally:
            block.close()
        raise_original(None)
        return out
    finally:
        _compat.set_eval_frame(callback)


def carry(fn: F) -> F:
    """Binds the modes that are active now to `fn`, for another thread or a checkpoint.

    A mode that is already active where `fn` is called is not entered again.
    """
    require_plain_function(fn, "sk.carry")
    wanted = _compat.user_modes()
    if not members(wanted):
        return fn
    made_in = open_records()

    def carried(*args: Any, **kwargs: Any) -> Any:
        return run_under(wanted, made_in, fn, args, kwargs)

    return standing_for(fn, carried)
