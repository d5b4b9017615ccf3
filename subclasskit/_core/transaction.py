"""Changes that are rolled back if a later one raises."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch


class Transaction:
    """A block that calls what `on_rollback` was given, last first, if it raises.

    `contextlib.ExitStack` does the same at several times the cost, which shows when thousands of
    tensors are loaded.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def on_rollback(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.append((function, args))

    def save_python_state(self, tensor: torch.Tensor) -> None:
        """Has a rollback give `tensor` the class and the attributes that it has now."""
        self._calls.append((_restore, (tensor, type(tensor), dict(vars(tensor)))))

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is not None:
            # This goes on to the earlier calls even if a later one raises.
            with contextlib.ExitStack() as stack:
                for function, args in self._calls:
                    stack.callback(function, *args)
        self._calls.clear()


def _restore(tensor: torch.Tensor, cls: type, attributes: dict[str, Any]) -> None:
    # An ordinary assignment would be taken for `swap_tensors`, which keeps the annotations.
    object.__setattr__(tensor, "__class__", cls)
    vars(tensor).clear()
    vars(tensor).update(attributes)
