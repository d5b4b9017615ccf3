"""Collating wrappers in a `DataLoader`'s workers as they are in the main process."""

from __future__ import annotations

from typing import Any

import torch

from ... import _compat
from ..wrapper_base import WrapperBase


def collate(batch: Any, *, collate_fn_map: Any) -> Any:
    for_tensors = collate_fn_map.get(torch.Tensor, _compat.collate_tensor_fn)
    if for_tensors is not _compat.collate_tensor_fn:
        return for_tensors(batch, collate_fn_map=collate_fn_map)
    # In a worker, torch would stack into a plain `out`. The queue shares the fields instead.
    return torch.stack(batch)


_compat.register_collate_fn(WrapperBase, collate)
