"""Work on tensors that neither the user's modes nor autograd's write counts should see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .dispatcher import pop_mode, push_mode, user_modes


def function_modes() -> list[Any]:
    return list(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))


def set_modes(dispatch: Sequence[Any], function: Sequence[Any]) -> None:
    """Replaces this thread's `user_modes` and `function_modes`, without telling any of them."""
    for _ in user_modes():
        pop_mode()
    for _ in function_modes():
        torch._C._pop_torch_function_stack()
    for mode in dispatch:
        push_mode(mode)
    for mode in function:
        torch._C._push_on_torch_function_stack(mode)


def preserve_versions(tensors: Sequence[torch.Tensor]) -> Any:
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))
