"""Changing or recording thousands of tensors as one step."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import ArgumentError, SubclassError
from ..parameters.state import Annotations, apply_annotations, snapshot


class Undo:
    """Calls what `callback` was given, last first, if the block raises.

    `contextlib.ExitStack` does the same at several times the cost.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[Any, ...]] = []

    def callback(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.append((function, args))

    def __enter__(self) -> Undo:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is not None:
            # This goes on to the earlier calls even if a later one raises.
            with contextlib.ExitStack() as stack:
                for function, args in self._calls:
                    stack.callback(function, *args)
        self._calls.clear()


def annotate_undoably(param: torch.Tensor, found: Annotations, name: str, undo: Undo) -> None:
    undo.callback(snapshot(param))
    try:
        apply_annotations(param, found)
    except SubclassError as error:
        raise ArgumentError(f"{name} cannot take its annotations back. {error}") from error


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Making many small records would have the cycle collector walk the whole model repeatedly."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
