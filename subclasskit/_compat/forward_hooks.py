"""The process-wide tables of hooks around a module's forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as _module


def set_global_forward_hooks(
    key: int, before: Callable[..., Any], after: Callable[..., Any]
) -> None:
    """Registers a pair of hooks, `after` with `always_call=True`, under a key that is known first.

    The public functions return their key last, so an interrupt would leave a hook for good.
    """
    _module._global_forward_hooks_always_called[key] = True
    _module._global_forward_hooks[key] = after
    _module._global_forward_pre_hooks[key] = before


def remove_global_forward_hooks(key: int) -> None:
    _module._global_forward_pre_hooks.pop(key, None)
    _module._global_forward_hooks.pop(key, None)
    _module._global_forward_hooks_always_called.pop(key, None)


def has_one_pair_of_hooks(module: nn.Module) -> bool:
    """Whether a call runs one global pre-hook, one global forward hook, and no other hook."""
    return len(_module._global_forward_pre_hooks) == len(
        _module._global_forward_hooks
    ) == 1 and not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _module._global_backward_pre_hooks
        or _module._global_backward_hooks
    )
