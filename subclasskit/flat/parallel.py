"""Refusing the kinds of data parallelism that a flattened model cannot take."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterable

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._compat import distributed
from ..errors import SubclassError
from .member import Member


def _unreduced() -> SubclassError:
    return SubclassError(
        'DistributedDataParallel reduces the gradients of leaves, and with leaf="flat" its '
        'parameters are not leaves, so the ranks would diverge.\nFlatten with leaf="members".'
    )


def refuse_earlier_ddp(params: Iterable[nn.Parameter]) -> None:
    """DDP leaves no mark on a model, so it is looked for among the live objects."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    gc.collect()
    ids = set(map(id, params))
    for item in gc.get_objects():
        # isinstance would read __class__, which wakes lazy proxies.
        is_ddp = issubclass(type(item), DistributedDataParallel)
        if is_ddp and not ids.isdisjoint(map(id, distributed.ddp_parameters(item))):
            raise _unreduced()


@functools.cache
def refuse_later_ddp() -> None:
    """Installs the check, once. DDP announces itself by setting `self.module`."""
    register_module_module_registration_hook(_check_parent)


def _check_parent(parent: nn.Module, name: str, child: nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel):
        reduced = distributed.ddp_parameters(parent)
        if any(isinstance(param, Member) and param.requires_grad for param in reduced):
            raise _unreduced()


def refuse_sharding(wrapper: nn.Module) -> None:
    if distributed.undo_start_of_sharding(wrapper):
        raise SubclassError(
            "fully_shard replaces each parameter by a DTensor, which cannot live in the buffers "
            "of a FlattenParamsWrapper.\nShard the module that unflatten() returns."
        )
