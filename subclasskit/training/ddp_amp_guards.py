"""Checks for DDP and GradScaler, which both need all the gradients before the step."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterator

import torch
from torch.amp import GradScaler
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from .. import _compat
from .._compat import distributed
from ..errors import SubclassError


def refuse_scaled_loss(
    factors: dict[Node, torch.Tensor], scaler: GradScaler | None, scan: _compat.GradScalerScan
) -> None:
    """Raises if one of the constants that the loss was multiplied by is a scaler's scale."""
    if not factors:
        return
    scalers = scan.scalers() if scaler is None else [scaler]
    scales = [s for s in map(_compat.grad_scaler_factor, scalers) if s is not None]
    # Several losses are multiplied by a copy of the scale.
    if any(f is s or f.item() == s.item() != 1 for f in factors.values() for s in scales):
        raise SubclassError(
            "ModuleOptimizer.backward: the loss was scaled by a GradScaler, which must see every "
            "gradient before any step.\nBuild the optimizer with scaler=scaler and pass the loss "
            "unscaled, or use scaler.scale(loss).backward() and then scaler.step(optimizer)."
        )
    # Only a factor of the loss itself counts, since a model may scale its activations.
    values = (f.item() for node, f in factors.items() if _compat.has_scalar_output(node))
    powers_of_two = (value >= 128 and math.frexp(value)[0] == 0.5 for value in values)
    if scaler is None and scan.may_have_missed and any(powers_of_two):
        raise SubclassError(
            "ModuleOptimizer.backward: the loss was multiplied by a large power of two, as by a "
            "GradScaler that gc.freeze() hides.\nBuild the optimizer with scaler=scaler and pass "
            "the loss unscaled. If there is no scaler, multiply by a Python number."
        )


@contextlib.contextmanager
def require_reduction(ddp: DistributedDataParallel) -> Iterator[None]:
    """Raises unless the backward inside has its gradients averaged over the ranks.

    DDP's flags describe its last forward, which need not be the one behind this loss. What shows
    a reduction is that DDP writes to the local gradients, or replaces them.
    """
    local: dict[int, tuple[torch.Tensor, weakref.ref[torch.Tensor], int]] = {}

    def note(param: torch.Tensor) -> None:
        if (grad := param.grad) is not None:
            local[id(param)] = param, weakref.ref(grad), _compat.version_of(grad)

    with contextlib.ExitStack() as hooks:
        for param in distributed.ddp_parameters(ddp):
            if param.requires_grad:
                hooks.enter_context(param.register_post_accumulate_grad_hook(note))
        yield
    if distributed.ddp_is_reducing(ddp):
        raise SubclassError(
            "ModuleOptimizer.backward: DistributedDataParallel still waits for the gradients of "
            "unused parameters, so the ranks would diverge.\n"
            "Build it with find_unused_parameters=True."
        )
    untouched = (
        param.grad is not None and param.grad is grad() and _compat.version_of(param.grad) == count
        for param, grad, count in local.values()
    )
    if local and all(untouched):
        raise SubclassError(
            "ModuleOptimizer.backward: DistributedDataParallel did not reduce these gradients, so "
            "the ranks would diverge.\nCall the DDP module, not the module inside it, and use "
            "loss.backward() for the batches under no_sync()."
        )
