"""Which tensor a Python object stands for in C++."""

from __future__ import annotations

import torch


def impl_identity(t: torch.Tensor) -> int:
    """A number that `swap_tensor_impl` exchanges along with the data."""
    return t._cdata
