"""How a bucket's own work runs: unseen by the caller's modes, and to its end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .. import _compat
from .._core.transaction import Transaction

F = TypeVar("F", bound=Callable[..., Any])


def without_modes(function: F) -> F:
    """A mode that rounds or wraps results would otherwise change the parameters for good."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        modes = _compat.user_modes(), _compat.function_modes()
        if not any(modes):
            return function(*args, **kwargs)
        with Transaction() as undo:
            undo.on_rollback(_compat.set_modes, *modes)
            _compat.set_modes([], [])
            result = function(*args, **kwargs)
            undo.finish([(_compat.set_modes, *modes)])
        return result

    return cast(F, run)


def in_normal_mode(function: F) -> F:
    """Also turns `no_grad` and `inference_mode` off, since buffers outlive the caller's block."""
    return without_modes(torch.inference_mode(False)(function))


def uninterrupted(function: Callable[..., None]) -> Callable[..., None]:
    """Finishes before a KeyboardInterrupt goes on. `function` must be safe to start again."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> None:
        Transaction().finish([(functools.partial(function, *args, **kwargs),)])

    return run
