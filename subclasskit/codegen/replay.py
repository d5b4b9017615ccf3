"""Noticing that `materialize` would no longer run the operators from which a kernel was made.

It may read anything: a global dict, a closure, the environment. So its Python runs again before
each product, on the fake tensors of the first run, and each torch call is answered from a record.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._core.protocols import Decoder
from .._core.pytree import tensors_in

Tensor = torch.Tensor
# The classes whose authors say that `materialize` depends on no variable that changes.
PURE: set[type] = set()


class _Call(NamedTuple):
    function: Any
    key: Any
    result: Any
    # The key has the tensors' ids, so they must stay alive.
    operands: list[Tensor]


class _Differs(Exception):
    pass


def _key(value: Any) -> Any:
    """Equal only for the same tensors and the same other values, whatever is written to later."""
    if isinstance(value, Tensor):
        return id(value)
    if isinstance(value, (tuple, list)):
        return type(value), *map(_key, value)
    if isinstance(value, dict):
        return _key(tuple(value.items()))
    if isinstance(value, slice):
        return slice, *map(_key, (value.start, value.stop, value.step))
    if isinstance(value, float):
        return value.hex()
    if hasattr(value, "__array__"):
        array = value.__array__()
        return array.dtype, array.shape, array.tobytes()
    return type(value), value


def _is_step(function: Any, result: Any) -> bool:
    """Other calls, such as those that read a shape or a table's values, are always run."""
    return bool(tensors_in(result)) or function is Tensor.__setitem__


class _Recording(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        key = [*map(_key, args), kwargs and _key(kwargs)]
        result = function(*args, **(kwargs or {}))
        if _is_step(function, result):
            self.calls.append(_Call(function, key, result, tensors_in(args, kwargs)))
        return result


class _Replaying(TorchFunctionMode):
    def __init__(self, calls: Sequence[_Call]) -> None:
        self.calls, self.done, self.differs = calls, 0, False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.done < len(self.calls) and (call := self.calls[self.done]).function == function:
            if call.key == [*map(_key, args), kwargs and _key(kwargs)]:
                self.done += 1
                return call.result
        elif not _is_step(function, result := function(*args, **(kwargs or {}))):
            return result
        self.differs = True
        raise _Differs


class Recorded:
    """One run of one wrapper's `materialize`."""

    def __init__(self, materialize: Callable[[], Tensor]) -> None:
        with _Recording() as recording:
            self.result = materialize()
        self.materialize, self.calls = materialize, recording.calls

    def repeats(self) -> bool:
        try:
            with _Replaying(self.calls) as replaying:
                result = self.materialize()
        except Exception:
            # If the error is the user's own, the trace that follows raises it again.
            return False
        return result is self.result and replaying.done == len(self.calls) and not replaying.differs


def record(decoder: Decoder, leaves: Sequence[Tensor]) -> list[Recorded]:
    """A run for the wrapper and for each one in its fields, unless its class is pure."""
    with _compat.fake_tensor_mode(), _compat.real_tensors_as_constants():
        fakes = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in leaves
        ]
        return [Recorded(run) for cls, run in decoder.materializers(*fakes) if cls not in PURE]
