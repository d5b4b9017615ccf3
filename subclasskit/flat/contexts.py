"""How a bucket's own work runs: unseen by the caller's modes, and to its end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .. import _compat

F = TypeVar("F", bound=Callable[..., Any])


def without_modes(function: F) -> F:
    """A mode that rounds or wraps results would otherwise change the parameters for good."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _compat.without_user_modes():
            return function(*args, **kwargs)

    return cast(F, run)


def in_normal_mode(function: F) -> F:
    """Also turns `no_grad` and `inference_mode` off, since buffers outlive the caller's block."""
    return without_modes(torch.inference_mode(False)(function))


def uninterrupted(function: F) -> F:
    """Finishes before a KeyboardInterrupt goes on. `function` must be safe to start again."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except KeyboardInterrupt:
            function(*args, **kwargs)
            raise

    return cast(F, run)
