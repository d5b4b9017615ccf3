"""Optimizers and `GradScaler`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch


def allow_foreach(cls: type, like: type) -> None:
    """Lets optimizers choose their foreach kernels for `cls` if they do for `like`."""
    for_optimizers = sys.modules["torch.optim.optimizer"]._foreach_supported_types
    for_utilities = sys.modules["torch.utils._foreach_utils"]._foreach_supported_types
    if like in for_optimizers:
        for_optimizers.append(cls)
        for_utilities.append(cls)


def grad_scaler_factor(scaler: Any) -> torch.Tensor | None:
    return getattr(scaler, "_scale", None)


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """The hooks of one kind, such as "step_pre" or "load_state_dict_post"."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks", {}).values())


def is_last_before_step(hook: Callable[..., Any], optimizer: torch.optim.Optimizer) -> bool:
    """Whether no other hook runs between this global one and the optimizer's step."""
    everywhere = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    return not optimizer._optimizer_step_pre_hooks and next(reversed(everywhere.values())) is hook
