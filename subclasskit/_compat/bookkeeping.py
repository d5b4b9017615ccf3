"""Work on tensors that neither the user's modes nor autograd's write counts should see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .dispatcher import pop_mode, push_mode, user_modes
from .function_modes import set_function_modes


def set_modes(dispatch: Sequence[Any], function: Sequence[Any]) -> None:
    """Replaces this thread's `user_modes` and `function_modes`, without telling any of them."""
    for _ in user_modes():
        pop_mode()
    for mode in dispatch:
        push_mode(mode)
    set_function_modes(function)


def preserve_versions(tensors: Sequence[torch.Tensor]) -> Any:
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))
