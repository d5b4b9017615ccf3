"""Work on tensors that neither the user's modes nor autograd's write counts should see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .dispatcher import pop_mode, push_mode, user_modes


class without_user_modes:
    """Takes this thread's dispatch and function modes off. A tracer's dispatch modes stay on."""

    __slots__ = ("_dispatch", "_function")

    def __enter__(self) -> None:
        self._dispatch = [pop_mode() for _ in user_modes()]
        depth = torch._C._len_torch_function_stack()
        self._function = [torch._C._pop_torch_function_stack() for _ in range(depth)]

    def __exit__(self, *_: object) -> None:
        while self._function:
            torch._C._push_on_torch_function_stack(self._function.pop())
        while self._dispatch:
            push_mode(self._dispatch.pop())


def preserve_versions(tensors: Sequence[torch.Tensor]) -> Any:
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))
