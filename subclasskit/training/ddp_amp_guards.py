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


class ScaledLossCheck:
    """Raises if one of the constants that a loss was multiplied by is a scaler's scale."""

    def __init__(self) -> None:
        self._scan = _compat.GradScalerScan()
        # The numbers of factors and of scales with which a loss has passed the whole check.
        self._passed: set[tuple[int, int]] = set()

    def __call__(self, factors: dict[Node, torch.Tensor], scaler: GradScaler | None) -> None:
        if not factors:
            return
        scalers = self._scan.scalers() if scaler is None else [scaler]
        scales = [s for s in map(_compat.grad_scaler_factor, scalers) if s is not None]
        # Reading a value waits for its device, and a loop that scales its loss does so at once.
        case = len(factors), len(scales)

        def value(t: torch.Tensor) -> float:
            return t.item() if t.is_cpu or case not in self._passed else math.nan

        # Several losses are multiplied by a copy of the scale.
        if any(f is s or value(f) == value(s) != 1 for f in factors.values() for s in scales):
            raise SubclassError(
                "ModuleOptimizer.backward: the loss was scaled by a GradScaler, which must see "
                "every gradient before any step.\nBuild the optimizer with scaler=scaler and pass "
                "the loss unscaled, or use scaler.scale(loss).backward() and then "
                "scaler.step(optimizer)."
            )
        # Only a factor of the loss itself counts, since a model may scale its activations.
        values = (value(f) for node, f in factors.items() if _compat.has_scalar_output(node))
        powers_of_two = (v >= 128 and math.frexp(v)[0] == 0.5 for v in values)
        if scaler is None and self._scan.may_have_missed and any(powers_of_two):
            raise SubclassError(
                "ModuleOptimizer.backward: the loss was multiplied by a large power of two, as by "
                "a GradScaler that gc.freeze() hides.\nBuild the optimizer with scaler=scaler and "
                "pass the loss unscaled. If there is no scaler, multiply by a Python number."
            )
        self._passed.add(case)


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
