"""Optimizers and `GradScaler`."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .binding import bind

_optimizer = sys.modules["torch.optim.optimizer"]
global_step_pre_hooks = bind(lambda: _optimizer._global_optimizer_pre_hooks)
global_step_post_hooks = bind(lambda: _optimizer._global_optimizer_post_hooks)


def allow_foreach(cls: type, like: type) -> None:
    """Lets optimizers choose their foreach kernels for `cls` if they do for `like`."""
    for_optimizers = _optimizer._foreach_supported_types
    for_utilities = sys.modules["torch.utils._foreach_utils"]._foreach_supported_types
    if like in for_optimizers:
        for_optimizers.append(cls)
        for_utilities.append(cls)


def grad_scaler_factor(scaler: Any) -> torch.Tensor | None:
    return getattr(scaler, "_scale", None)


def has_scalar_output(node: Any) -> bool:
    """Whether the operator behind this autograd node gave a 0-d tensor."""
    return not (metadata := node._input_metadata[0]).is_nested_tensor and not metadata.shape


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """The hooks of one kind, such as "step_pre" or "load_state_dict_post"."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks", {}).values())


def is_last_before_step(hook: Callable[..., Any], optimizer: torch.optim.Optimizer) -> bool:
    """Whether no other hook runs between this global one and the optimizer's step."""
    last = next(reversed(global_step_pre_hooks.values()))
    return not optimizer._optimizer_step_pre_hooks and last is hook


def scan_heap(cls: type) -> tuple[list[Any], bool]:
    """The live instances of `cls`, and whether that is all of them: `gc.freeze()` hides objects."""
    objects = gc.get_objects()
    # isinstance would read __class__, which wakes lazy proxies.
    return [o for o in objects if issubclass(type(o), cls)], any(o is cls for o in objects)


class GradScalerScan:
    """A best effort to find the live `GradScaler`s, which leave no mark on a loss."""

    def __init__(self) -> None:
        self.may_have_missed = False
        self._found: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()
        self._counts: tuple[int, int] | None = None

    def scalers(self) -> list[torch.amp.GradScaler]:
        cls = torch.amp.GradScaler
        # The search is slow, so it is repeated only when a scaler may have been made.
        if self._counts != (_references(cls), len(self._found)):
            found, complete = scan_heap(cls)
            self._found, self.may_have_missed = weakref.WeakSet(found), not complete
            self._counts = _references(cls), len(self._found)
        return list(self._found)


def _references(cls: type) -> int:
    """A number that grows with each new instance, since an instance refers to its class."""
    return sys.getrefcount(cls) + sum(map(_references, cls.__subclasses__()))
