"""A user's `TypeError`, which torch turns into `NotImplemented` under a symbol such as `+`.

Python would then try the reflected symbol, blame the operands or, for `==`, compare identities.
So a handler records each `TypeError` that it hands to torch, and if torch does not pass it on, the
wrapper's symbol, the next operator or the end of the mode's block raises it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from .._compat import callers
from ..errors import DispatchError

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_FORWARD_OF = {f"__r{name}__": f"__{name}__" for name in _ARITHMETIC}
SYMBOLS = (
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(f"__{kind}{name}__" for name in _ARITHMETIC for kind in ("", "r", "i")),
)


class HiddenTypeError(DispatchError):
    """Takes a `TypeError` past torch. The end of a mode's block raises the original again."""

    def __init__(self, source: str, original: TypeError) -> None:
        super().__init__(f"{source} raised {type(original).__name__}: {original}")
        self.original = original


class _Pending(threading.local):
    # The traceback keeps tensors alive, so the thread's next operator takes the entry away.
    entry: tuple[str, TypeError, TracebackType | None] | None = None


pending = _Pending()


def record(source: object, error: TypeError) -> None:
    """Called by a handler that is about to let `error` out to torch."""
    pending.entry = str(source), error, error.__traceback__


def _take(*, surely_swallowed: bool = False) -> HiddenTypeError | None:
    entry, pending.entry = pending.entry, None
    if entry is None:
        return None
    source, error, recorded = entry
    swallowed = surely_swallowed or callers.was_caught_by_torch(error, recorded)
    return HiddenTypeError(source, error) if swallowed else None


def raise_swallowed(*, surely: bool = False) -> None:
    """Forgets the recorded error, and raises for it unless it reached the caller of torch."""
    if hidden := _take(surely_swallowed=surely):
        raise hidden from hidden.original


def raise_original(error: BaseException | None) -> None:
    """Ends a mode's block, which `error` is leaving, with the `TypeError` that was lost in it."""
    lost = _take() if pending.entry else None
    # Python's "unsupported operand" gives way to its cause, and any other error stands.
    hidden = lost if error is None or isinstance(error, TypeError) else error
    if isinstance(hidden, HiddenTypeError):
        raise hidden.original from hidden.original.__cause__


def checked_symbol(cls: Any, name: str) -> Callable[..., Any]:
    """The method `name` for the tensor class `cls`: the inherited one, but it swallows nothing."""
    forward = _FORWARD_OF.get(name)

    def symbol(self: Any, other: Any, **kwargs: Any) -> Any:
        if pending.entry:
            raise_swallowed()
        # Python asks a subclass on the right first only because of this override, so undo that.
        if (
            forward
            and isinstance(self, left := type(other))
            and (getattr(left, name, None) is getattr(super(cls, type(self)), name))
        ):
            out = getattr(other, forward)(self, **kwargs)
        else:
            method = getattr(super(cls, self), name)
            out = method(other, **kwargs) if kwargs else method(other)
        if out is NotImplemented and pending.entry:
            raise_swallowed(surely=True)
        return out

    symbol.__name__, symbol.__qualname__ = name, f"{cls.__name__}.{name}"
    return symbol
