"""Copying tensors so that ties, annotations and wrappers survive."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError

_ALIASES = {"ref": "reference", "clone": "copy", "deepclone": "deepcopy"}


class Copier:
    """Copies each tensor once, so what was one tensor before is one tensor after."""

    def __init__(self, by: str, device: Any, caller: str) -> None:
        if by not in (*_ALIASES, *_ALIASES.values()):
            raise ArgumentError(f'{caller}: by={by!r}.\nPass "reference", "copy" or "deepcopy".')
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ArgumentError(f"{caller}: device={device!r} is no device.\n{error}") from error
        self.by = _ALIASES.get(by, by)
        # The original is held too, so that its id is not reused.
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, item: Any) -> Any:
        return self._once(item, self.by) if isinstance(item, torch.Tensor) else item

    def detached(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._once(tensor, "deepcopy")

    def _once(self, tensor: torch.Tensor, by: str) -> torch.Tensor:
        if id(tensor) not in self._made:
            self._made[id(tensor)] = tensor, self._copy(tensor, by)
        return self._made[id(tensor)][1]

    def _copy(self, tensor: torch.Tensor, by: str) -> torch.Tensor:
        new = tensor if by == "reference" else tensor.clone()
        if self.device is not None:
            new = new.to(self.device)
        if by == "deepcopy":
            new = new.detach().requires_grad_(tensor.requires_grad)
            if isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new, tensor.requires_grad)
        return new
