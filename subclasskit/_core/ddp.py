"""Finding the DistributedDataParallel that reduces a model's gradients.

DDP leaves no mark on a module or its parameters. Nothing is put on the model either, since a hook
there would go into its pickles, stop `torch.jit.script` and turn off the transformer fast path.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable, Set

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from .. import _compat
from .._compat import distributed
from .process_state import GlobalHook

_found: weakref.WeakValueDictionary[int, DDP] = weakref.WeakValueDictionary()
#: Each is called with a DDP that is built while some finder lives, and may refuse it.
new_ddp_checks: list[Callable[[DDP], None]] = []


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def ddps_over(param_ids: Set[int]) -> list[DDP]:
    """The DDP modules found so far that reduce any of these parameters."""
    # `valuerefs` is a snapshot, which another thread cannot change.
    alive = [ddp for ref in _found.valuerefs() if (ddp := ref()) is not None]
    return [d for d in alive if not param_ids.isdisjoint(map(id, distributed.ddp_parameters(d)))]


def _record_new_ddp(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, DDP):
        for check in new_ddp_checks:
            check(parent)
        _found[id(parent)] = parent


_NEW_DDP_HOOK = GlobalHook(_compat.global_module_registration_hooks, _record_new_ddp)


@distributed.run_while_tracing
def _record_active_ddp() -> bool:
    if (ddp := distributed.active_ddp()) is not None:
        _found[id(ddp)] = ddp
    return ddp is not None


class DDPFinder:
    """Finds a later DDP as it sets `self.module`, and an earlier one at its next forward."""

    def __init__(self, model: nn.Module, params: Iterable[torch.Tensor]) -> None:
        _NEW_DDP_HOOK.keep_while_alive(self)
        # The ids of the parameters that an earlier DDP, not found yet, may reduce.
        self._suspects: set[int] = set()
        self._scanned = False
        if not in_process_group():
            return
        _found.update({id(m): m for m in model.modules() if isinstance(m, DDP)})
        suspects = self._suspects = set(map(id, filter(distributed.may_be_in_a_reducer, params)))

        def pre_hook(module: nn.Module, args: object) -> None:
            if _record_active_ddp() and not torch.compiler.is_compiling() and _all_found(suspects):
                handle.remove()

        if not _all_found(suspects):
            handle = register_module_forward_pre_hook(pre_hook)
            self._remove_hook = weakref.finalize(self, handle.remove)

    def finish_search(self) -> bool:
        """Called after forward. Returns whether `ddps_over` is now sure to list every DDP.

        A DDP whose forward never ran reduces nothing, which must raise. Only a scan of the heap
        can find it, and after `gc.freeze()` the scan proves nothing.
        """
        if not self._suspects:
            return True
        if not _all_found(self._suspects) and not self._scanned:
            self._scanned = True
            gc.collect()  # A DDP that was dropped must not be found.
            ddps, complete = _compat.scan_heap(DDP)
            _found.update({id(ddp): ddp for ddp in ddps})
            if complete:
                self._suspects.clear()
        if _all_found(self._suspects):
            self._remove_hook()
        return not self._suspects


def _all_found(suspects: set[int]) -> bool:
    """Drops the parameters whose DDP is known, and says whether none is left."""
    for ddp in ddps_over(suspects):
        suspects.difference_update(map(id, distributed.ddp_parameters(ddp)))
    return not suspects
