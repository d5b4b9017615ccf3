"""Objects around a model that need its gradients before the step: DDP and GradScaler.

Neither leaves a mark on the model, its parameters or its loss, so each is looked for among the
live objects.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Collection, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import _compat
from .._compat import distributed
from ..errors import SubclassError

T = TypeVar("T")


class Surroundings:
    def __init__(self) -> None:
        self._scalers: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()
        self._census: tuple[int, int] | None = None
        self._ddps: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        if dist.is_available() and dist.is_initialized():
            self._ddps.update(_alive(DistributedDataParallel))
        ddps = self._ddps

        def notice(parent: nn.Module, name: str, child: nn.Module) -> None:
            if isinstance(parent, DistributedDataParallel):
                ddps.add(parent)

        # DDP may be put around the model later, and announces itself by setting `self.module`.
        weakref.finalize(self, register_module_module_registration_hook(notice).remove)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Surroundings, ()

    def ddps_over(self, params: Collection[int]) -> list[DistributedDataParallel]:
        return [
            ddp
            for ddp in self._ddps
            if any(id(param) in params for param in distributed.ddp_parameters(ddp))
        ]

    def refuse_scaled_loss(self, factors: list[torch.Tensor]) -> None:
        if not factors:
            return
        # The search is slow, so it is repeated only when a scaler may have been made.
        if self._census != (_references(torch.amp.GradScaler), len(self._scalers)):
            self._scalers = weakref.WeakSet(_alive(torch.amp.GradScaler))
            self._census = _references(torch.amp.GradScaler), len(self._scalers)
        scales = [s for s in map(_compat.grad_scaler_factor, self._scalers) if s is not None]
        # Several losses are multiplied by a copy of the scale.
        if any(f is s or f.item() == s.item() != 1 for f in factors for s in scales):
            raise SubclassError(
                "ModuleOptimizer.backward: the loss was scaled by a GradScaler, which must see "
                "every gradient before any step.\n"
                "Use scaler.scale(loss).backward() and then scaler.step(optimizer)."
            )


@contextlib.contextmanager
def reduced_by(ddp: DistributedDataParallel) -> Iterator[None]:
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


def _references(cls: type) -> int:
    """A number that grows with each new instance, since an instance refers to its class."""
    return sys.getrefcount(cls) + sum(map(_references, cls.__subclasses__()))


def _alive(cls: type[T]) -> list[T]:
    # isinstance would read __class__, which wakes lazy proxies.
    return [item for item in gc.get_objects() if issubclass(type(item), cls)]
