"""`DataLoader`'s collation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .binding import bind

collate_tensor_fn = bind(lambda: torch.utils.data._utils.collate.collate_tensor_fn)


def register_collate_fn(cls: type[torch.Tensor], collate: Callable[..., Any]) -> None:
    """Has `default_collate` give `collate` the batches of this class and of its subclasses."""
    table = torch.utils.data._utils.collate.default_collate_fn_map
    table[cls] = collate
    # The first base that matches is taken, so `Tensor` has to come after its subclass.
    table[torch.Tensor] = table.pop(torch.Tensor)
