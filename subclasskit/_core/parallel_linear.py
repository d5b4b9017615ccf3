"""A tensor-parallel `nn.Linear` that calls `F.linear` on each rank's own tensors.

DTensor runs the local product below autograd, where a rule cannot supply the gradient.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

# In the `__dict__` of a wrapper that stands for exposed fields while a layer is parallelized.
EXPOSED = "_sk_exposed"


def suits(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is nn.Linear.forward


def replace_forward(module: nn.Module, forward: Callable[..., torch.Tensor]) -> None:
    module.forward = types.MethodType(forward, module)


def run(
    module: Any, input: Any, weight: torch.Tensor, mesh: Any, placements: Sequence[Any]
) -> torch.Tensor:
    """The layer's output, where `weight` is this rank's part of a weight with these placements."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    features = Shard(input.dim() - 1)
    of_input = [features if p.is_shard(1) else Replicate() for p in placements]
    of_grad = [Partial() if p.is_shard(0) else x for p, x in zip(placements, of_input, strict=True)]
    of_output = [
        features if p.is_shard(0) else Partial() if p.is_shard() else p for p in placements
    ]
    local = input.redistribute(placements=of_input).to_local(grad_placements=of_grad)
    like = torch.empty((*input.shape[:-1], module.out_features), device="meta")
    out = nn.functional.linear(local, weight).contiguous()
    out = DTensor.from_local(out, mesh, of_output, shape=like.shape, stride=like.stride())
    return out if module.bias is None else out + module.bias.to(out.dtype)
