"""The methods through which FSDP2 shards a wrapper and gathers it again."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _compat
from ..._compat import callers, distributed
from ..._core import fields
from ..._core.protocols import BlockTensor
from ..._core.warn import warn_once
from ...errors import DispatchError
from ..encoded.views import fully_dense
from ..saved_versions import restoring_fields
from ..wrapper import extend_wrapper
from ..wrapper_base import (
    WrapperBase,
    is_encoded,
    is_lazy_view,
    transparent_layers,
    unwrap_transparent,
    wrap_like,
)
from . import fsdp_blocks
from .fsdp_gather import GatherPlan, plan_of
from .replicas import deep_statics, ranks_agree, round_alike
from .resharding import leaves, with_leaves
from .shard_search import CannotSplit, Request
from .sharding import split

Tensor = torch.Tensor
Sent = tuple[tuple[Tensor, ...], Any]
# Leaves that share one buffer start at multiples of this many bytes.
_ALIGNMENT = 64


def new_zeros(self: WrapperBase, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.new_zeros`, which is also the one call that FSDP2 makes to build a shard."""
    frame = None if torch.compiler.is_compiling() else callers.fsdp_caller()
    if frame is None or not is_encoded(core := unwrap_transparent(self)):
        return Tensor.new_zeros(self, *args, **kwargs)
    request = callers.fsdp_shard_request(frame)
    if request is None:
        return _Unpadded(self, awaits_copy=False)
    try:
        shard = _shard(core, request)
    except CannotSplit as reason:
        raise DispatchError(
            f"fully_shard cannot split {request.name}, a {core._sk_spec.name} of shape "
            f"{tuple(core.shape)}, over {request.world} ranks: {reason}.\nThe model must be built "
            "again, since fully_shard has begun on it. Then shard its fields by calling sk.expose "
            "first, make it dense with sk.unwrap, or list it in `ignored_params`."
        ) from reason.__cause__
    return _Unpadded(wrap_like(shard, transparent_layers(self)), awaits_copy=shard.numel() > 0)


def _shard(w: WrapperBase, asked: callers.ShardRequest) -> WrapperBase:
    owner, trainable = asked.owner, asked.trainable
    if isinstance(w, BlockTensor) and asked.dim:
        raise CannotSplit("FSDP2 gathers columns as dense values. Shard it by rows")
    request = Request(asked.dim, asked.rank, asked.world, asked.device, trainable)
    shard, shapes = split(w, request._replace(may_round=trainable or w.is_meta))
    plan = plan_of(w, shard, shapes, asked.rank) if shapes and asked.dim == 0 else None
    # Ranks that were built from different values may differ in a static field, or in the shapes.
    layout = plan and (deep_statics(w), shapes)
    if asked.world > 1 and not ranks_agree(layout, asked.group, asked.device):
        plan = None
    if isinstance(w, BlockTensor):
        if plan is None:
            raise CannotSplit("its blocks are not plain tensors of one shape on every rank")
        hook = functools.partial(fsdp_blocks.watch, owner)
        distributed.fsdp_module(owner).register_forward_pre_hook(hook)
    if (replicas := distributed.fsdp_replicate_group(owner)) is not None:
        round_alike(shard, replicas, asked.device)
    owner._sk_gather_plan = plan
    return shard


class _Unpadded:
    """Stands in for the zeros that FSDP2 copies a shard into, and yields the finished shard.

    The copy would round the values again. It would also leave a short shard as a lazy view of a
    padded one, which `to_empty` or a cast makes dense on that rank alone. So padding waits for
    the all-gather.
    """

    def __init__(self, shard: Tensor, *, awaits_copy: bool) -> None:
        self.shard, self.awaits_copy = shard, awaits_copy
        self.is_meta, self.is_pinned = shard.is_meta, shard.is_pinned

    def narrow(self, dim: int, start: int, length: int) -> Any:
        return self if self.awaits_copy else self.shard

    def copy_(self, source: Tensor) -> None:
        self.awaits_copy = False

    def view(self, *shape: int) -> Tensor:
        # FSDP2 gathers this flat view only for a tensor that has no all-gather hooks.
        return torch.empty(0)

    def cpu(self) -> _Unpadded:
        return _Unpadded(self.shard.cpu(), awaits_copy=False)

    def pin_memory(self) -> _Unpadded:
        return _Unpadded(self.shard.pin_memory(), awaits_copy=False)


def _has_hooks_of_its_own(core: Tensor) -> bool:
    return not isinstance(core, WrapperBase) and hasattr(core, "fsdp_pre_all_gather")


def pre_all_gather(self: WrapperBase) -> Callable[..., Any]:
    """The function that gives FSDP2 this shard's part of an all-gather.

    It is a property because FSDP2 reads the signature. Only with the short one does it let an
    uneven shard send tensors of other shapes than its own, as fields are.
    """
    core: Any = unwrap_transparent(self)
    if _has_hooks_of_its_own(core):
        return core.fsdp_pre_all_gather
    frame = callers.fsdp_caller()
    owner = frame and callers.fsdp_owner(frame)
    plan: GatherPlan | None = getattr(owner, "_sk_gather_plan", None)
    if plan is None or not is_encoded(core) or core._sk_spec is not plan.spec:
        return functools.partial(_send_values, core)
    if isinstance(core, BlockTensor):
        # For a module that is compiled, or whose weight is used without calling it.
        fsdp_blocks.watch(owner)
    return functools.partial(_send_fields, core, plan, distributed.fsdp_compute_dtype(owner))


def _cast(t: Tensor, dtype: torch.dtype | None) -> Tensor:
    return t.to(dtype) if dtype is not None and t.is_floating_point() else t


def _padded(t: Tensor, rows: int) -> Tensor:
    if len(t) >= rows:
        return t.contiguous()
    out = t.new_zeros((rows, *t.shape[1:]))
    out[: len(t)] = t
    return out


def _send_values(
    shard: Tensor, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
) -> Sent:
    if is_encoded(shard):
        name = shard._sk_spec.name
        warn_once(
            ("dense all-gather", shard._sk_spec.cls),
            f"FSDP2 gathers the dense values of the {name} in a {type(module).__name__}, so it "
            f"saves no traffic, and forward sees a plain tensor and runs no rule of {name}.\nTo "
            "gather its fields, let each of them split by rows, give every rank the same static "
            "fields, and wrap the weight before sharding it by rows. A small weight can stay "
            "whole in `ignored_params`.",
        )
    # Only the first dimension may be split unevenly.
    rows = math.ceil(size[0] / mesh.size()) if shard.shape[1:] == size[1:] else 0
    return (_padded(_cast(fully_dense(shard), policy.param_dtype), rows),), None


def _send_fields(
    shard: WrapperBase, plan: GatherPlan, dtype: torch.dtype | None, mesh: Any
) -> Sent:
    own = leaves(_cast(shard, dtype))
    resized = is_lazy_view(shard) or [leaf.numel() for leaf in own] != plan.sizes
    if shard.numel() and (resized or not fields.equal(deep_statics(shard), plan.statics)):
        raise DispatchError(
            f"The {'sizes of the' if resized else 'static'} fields of a sharded "
            f"{shard._sk_spec.name} have changed since fully_shard, so its shards no longer join."
            "\nLoad its value before sharding, or let them follow from its shape alone."
        )
    sent = [run.padded(leaf) for run, leaf in zip(plan.runs, own, strict=True)]
    if plan.world == 1:
        # With one rank, FSDP2 passes on only the first of the tensors that it is given.
        sent = [torch.cat([_padded(t.view(torch.uint8), _aligned_bytes(t)) for t in sent])]
    return tuple(sent), plan


def _aligned_bytes(t: Tensor) -> int:
    return math.ceil(t.nbytes / _ALIGNMENT) * _ALIGNMENT


def post_all_gather(
    self: WrapperBase,
    outputs: Sequence[Tensor],
    metadata: Any,
    param_dtype: torch.dtype,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Sequence[Tensor]] | None:
    """The unsharded parameter, over the memory of `outputs`, which FSDP2 frees and fills again."""
    core: Any = unwrap_transparent(self)
    layers = transparent_layers(self)
    if _has_hooks_of_its_own(core):
        if out is not None:
            target: Any = unwrap_transparent(out)
            with restoring_fields(target):
                return core.fsdp_post_all_gather(outputs, metadata, param_dtype, out=target)
        gathered, owned = core.fsdp_post_all_gather(outputs, metadata, param_dtype)
        return wrap_like(gathered, layers), owned
    if metadata is None:
        return None if out is not None else (wrap_like(outputs[0], layers), ())
    plan: GatherPlan = metadata
    for run, flat in zip(plan.runs, outputs, strict=False):
        if run.is_copied and plan.world > 1:
            same = flat.view(plan.world, -1).isclose(flat[: run.slot], 0, 0, equal_nan=True)
            _compat.assert_async(same.all(), f"The shards of a {plan.spec.name} no longer join.")
    if out is not None:
        return None
    unsharded: Any = _cast(plan.unsharded, param_dtype)
    whole = leaves(unsharded)
    if plan.world == 1:
        parts = outputs[0].split([_aligned_bytes(leaf) for leaf in whole])
        outputs = [part.view(leaf.dtype) for part, leaf in zip(parts, whole, strict=True)]
    joined = [
        flat[run.start : run.start + leaf.numel()].view(leaf.shape)
        for run, flat, leaf in zip(plan.runs, outputs, whole, strict=True)
    ]
    return wrap_like(with_leaves(unsharded, joined), layers), ()


extend_wrapper(
    new_zeros=new_zeros,
    fsdp_pre_all_gather=property(pre_all_gather),
    fsdp_post_all_gather=post_all_gather,
)
