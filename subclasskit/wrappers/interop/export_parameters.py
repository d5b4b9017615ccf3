"""A wrapper parameter with integer fields, under `ExportedProgram.run_decompositions`.

ONNX and AOTInductor start there too. torch makes each inner tensor a parameter that requires grad
if the wrapper does, which an integer tensor refuses. So those become buffers.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ... import _compat
from ..wrapper import extend_wrapper
from ..wrapper_base import is_wrapper

Tensor = torch.Tensor


class _WithBuffers(nn.Module):
    """Holds the inner tensors that have no gradient, for torch's parametrization of a subclass."""

    def __init__(self, unwrap: Any) -> None:
        super().__init__()
        self.unwrap = unwrap

    def right_inverse(self, value: Tensor) -> list[Any]:
        inner = self.unwrap.right_inverse(value)
        trains = is_wrapper(value) and value.requires_grad
        self.positions = [i for i, t in enumerate(inner) if trains and _has_no_gradient(t)]
        for i in self.positions:
            self.register_buffer(f"field{i}", inner[i])
        return [t for i, t in enumerate(inner) if i not in self.positions]

    def forward(self, *originals: Any) -> Tensor:
        inner = list(originals)
        for i in self.positions:
            inner.insert(i, getattr(self, f"field{i}"))
        return self.unwrap(*inner)


def _has_no_gradient(t: object) -> bool:
    return isinstance(t, Tensor) and not (t.is_floating_point() or t.is_complex())


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> Any:
    is_parametrization = isinstance(parent, nn.utils.parametrize.ParametrizationList)
    return _WithBuffers(child) if is_parametrization and _compat.unwraps_subclass(child) else None


@functools.cache
def _watch_parametrizations() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)


extend_wrapper(_sk_prepare_export=staticmethod(_watch_parametrizations))
