"""Reducing the gradient of a weight that is made of blocks, under FSDP2.

FSDP2 sizes its buffers by the shape of a gradient, and makes a dense shard of it. So the blocks are
reduced here, with its groups and settings, and it then finds no gradient. Wherever this declines,
FSDP2 reduces the dense gradient, to the same effect.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ... import _compat
from ..._compat import distributed
from ..wrapper_base import is_encoded, is_lazy_view, unwrap_transparent
from .fsdp_gather import GatherPlan
from .resharding import leaves, with_leaves

Tensor = torch.Tensor


def watch(owner: Any, *hook_arguments: Any) -> None:
    """Hooks the unsharded parameter, which FSDP2 makes at the end of the first all-gather."""
    if torch.compiler.is_compiling():
        return
    param = distributed.fsdp_unsharded(owner)
    if param is not None and param.requires_grad and not hasattr(owner, "_sk_reduces_blocks"):
        owner._sk_reduces_blocks = param.register_post_accumulate_grad_hook(
            functools.partial(_reduce, owner)
        )


def _local(t: Any) -> Any:
    return unwrap_transparent(t.to_local() if hasattr(t, "device_mesh") else t)


@torch.no_grad()
def _reduce(owner: Any, unsharded: nn.Parameter) -> None:
    plan: GatherPlan = owner._sk_gather_plan
    reduction, sharded = distributed.fsdp_reduction(owner), owner.sharded_param
    grad, shard = _local(unsharded.grad), _local(sharded)
    if reduction is None or not is_encoded(grad) or is_lazy_view(grad):
        return
    if [t.shape for t in leaves(grad)] != [t.shape for t in leaves(plan.unsharded)]:
        return
    unsharded.grad = None

    slots = [run.slot for run in plan.runs]
    dtype = reduction.dtype or grad.dtype
    # A sum may overflow float16 where the mean does not.
    dtype = torch.float32 if dtype == torch.float16 else dtype
    sent = torch.zeros(plan.world, sum(slots), dtype=dtype, device=grad.device)
    for run, leaf, columns in zip(plan.runs, leaves(grad), sent.split(slots, 1), strict=True):
        if run.is_copied:
            columns.copy_(leaf.reshape(-1))
        else:
            after = columns.numel() - run.start - leaf.numel()
            columns.copy_(nn.functional.pad(leaf.reshape(-1), (run.start, after)).view_as(columns))
    total = sent[0]
    if plan.world > 1:
        total = torch.empty_like(total)
        distributed.reduce_scatter(total, sent.view(-1), reduction.shard_group)
    if reduction.replicate_group is not None:
        dist.all_reduce(total, group=reduction.replicate_group)

    parts = zip(plan.runs, (total / reduction.divisor).split(slots), leaves(shard), strict=True)
    reduced = [t[run.lead : run.lead + run.own].view(old.shape).to(old) for run, t, old in parts]
    new = owner.to_sharded_dtensor(with_leaves(shard, reduced))
    sharded.grad = new if sharded.grad is None else sharded.grad.add_(new)
    for hook in list((_compat.hooks_of(sharded)[1] or {}).values()):
        hook(sharded)
