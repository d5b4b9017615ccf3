"""Finding the DistributedDataParallel that reduces a model's gradients.

DDP leaves no mark on a module or its parameters, but torch tells which one is running its forward.
"""

from __future__ import annotations

import weakref
from collections.abc import Set
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .. import _compat
from .._compat import distributed

_found: weakref.WeakValueDictionary[int, DistributedDataParallel] = weakref.WeakValueDictionary()


def ddps_over(param_ids: Set[int]) -> list[DistributedDataParallel]:
    """Those that have been found, and reduce any of these parameters."""
    # `valuerefs` is a snapshot, which another thread cannot change.
    alive = [ddp for ref in _found.valuerefs() if (ddp := ref()) is not None]
    return [d for d in alive if not param_ids.isdisjoint(map(id, distributed.ddp_parameters(d)))]


@distributed.run_while_tracing
def _record_active_ddp() -> bool:
    if (ddp := distributed.active_ddp()) is not None:
        _found[id(ddp)] = ddp
    return ddp is not None


class DDPFinder:
    """Forward pre-hooks on a model's modules, which need a process group and go with the finder."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._handles: list[RemovableHandle] = []
        self._ran_outside: set[int] = set()
        weakref.finalize(self, _remove, self._handles)
        self.unreduced_parameters()

    def unreduced_parameters(self) -> set[int] | None:
        """The ids of the parameters whose modules ran outside DDP since the last call.

        None if there is no process group, and so no DDP. Compiled code vouches for nothing, as it
        may have been traced for another model.
        """
        if not (dist.is_available() and dist.is_initialized()):
            _remove(self._handles)
            return None
        modules = list(self._model.modules())
        _found.update({id(m): m for m in modules if isinstance(m, DistributedDataParallel)})
        trainable = {id(param) for param in self._model.parameters() if param.requires_grad}
        reduced = (id(p) for ddp in ddps_over(trainable) for p in distributed.ddp_parameters(ddp))
        if not trainable.difference(reduced):
            _remove(self._handles)
        elif not self._handles:
            self._handles += [_PreHook(module, self._ran_outside).handle for module in modules]
        tables = [_compat.tensor_table(m, True) for m in modules if id(m) in self._ran_outside]
        self._ran_outside.clear()
        return {id(param) for table in tables for param in table.values()}


class _PreHook:
    ran_outside: set[int] | None = None

    def __init__(self, module: nn.Module, ran_outside: set[int]) -> None:
        self.ran_outside = ran_outside
        # A ScriptModule refuses the bound method, but runs the hook when Python calls it.
        self.handle = nn.Module.register_forward_pre_hook(module, self)

    def __call__(self, module: nn.Module, args: Any) -> None:
        if _record_active_ddp() or torch.compiler.is_compiling():
            return
        if self.ran_outside is None:
            self.handle.remove()  # This is a copy of the model, which no finder watches.
        elif torch.is_grad_enabled():
            self.ran_outside.add(id(module))

    def __getstate__(self) -> dict[str, Any]:
        return {"handle": self.handle}


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
