"""Wrappers under `parallelize_module`, whose styles call `distribute_tensor` on each parameter."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ... import _compat
from ..._compat import callers
from ..._core import parallel_linear
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.protocols import BlockTensor
from ..._core.pytree import map_tensors, tensors_in
from ..._core.warn import warn_once
from ...errors import DispatchError
from ..autograd import ENCODING_HOOK
from ..companions import require_no_companions
from ..dispatch.resolution import EARLY, Step, register_steps
from ..encoded.meta_inference import map_leaves, meta_tensor
from ..encoded.views import fully_dense
from ..spec import WrapperSpec
from ..wrapper_base import (
    WrapperBase,
    is_encoded,
    meta_of,
    transparent_layers,
    unwrap_transparent,
    wrap_like,
)
from .replicas import broadcast_fields, round_alike
from .resharding import leaves
from .shard_search import CannotSplit, Request
from .sharding import split

Tensor = torch.Tensor


class _Scattered(Tensor):
    """Stands in for the pieces that `distribute_tensor` pads and scatters, and yields the shard.

    It is on the meta device, so none of that work is done.
    """

    shard: Tensor

    @classmethod
    def of(cls, shard: Tensor, on_meta: Tensor) -> Tensor:
        piece = on_meta.as_subclass(cls)
        piece.shard = shard
        return piece

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shard = next(t.shard for t in tensors_in(args) if isinstance(t, cls))
        if func is Tensor.requires_grad_:
            return shard.requires_grad_(*args[1:])
        with _compat.DisableTorchFunctionSubclass():
            return map_tensors(functools.partial(cls.of, shard), func(*args, **kwargs or {}))


def _split(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w, core = args[0], unwrap_transparent(args[0])
    call = callers.distribute_tensor_call() if isinstance(core, WrapperBase) else None
    if call is None:
        return NotImplemented
    require_no_companions(w, "distribute_tensor")
    if (module := callers.module_being_distributed()) is None:
        if is_encoded(core):
            warn_once(
                ("dense shards", core._sk_spec.cls),
                f"distribute_tensor gives dense shards of a {core._sk_spec.name}. To keep it "
                "encoded, use parallelize_module or fully_shard, and fill the shards with sk.load "
                "or dcp.load. If dense shards are meant, call sk.materialize first.",
            )
        # It scatters the pieces from a list of lists, where the dispatcher does not look.
        return schema.call(fully_dense(w), *args[1:], **kwargs) if w is core else NotImplemented
    try:
        shard = wrap_like(_local_shard(core, call, module), transparent_layers(w))  # type: ignore[arg-type]
    except CannotSplit as reason:
        name = next((k for k, p in module.named_parameters() if p is call.tensor), "a tensor")
        raise DispatchError(
            f"parallelize_module cannot split {type(module).__name__}.{name}, a "
            f"{core._sk_spec.name} of shape {tuple(w.shape)}, as {list(call.placements)} over "  # type: ignore[attr-defined]
            f"{call.mesh.size()} ranks: {reason}.\nThe model must be built again, since the "
            "layers before this one are parallel already. Then leave the layer out of the plan, "
            "or make it dense with sk.unwrap."
        ) from reason.__cause__
    pieces = schema.call(meta_tensor(meta_of(w)), *args[1:], **kwargs)
    return [_Scattered.of(shard, piece) for piece in pieces]


def _local_shard(w: WrapperBase, call: callers.DistributeCall, module: nn.Module) -> WrapperBase:
    from torch.distributed.tensor import Shard

    mesh, trainable = call.mesh, call.tensor.requires_grad
    device = torch.device("cpu") if w.is_meta else w.device
    exposed = parallel_linear.EXPOSED in vars(call.tensor)
    if isinstance(w, BlockTensor) and not exposed and not parallel_linear.suits(module):
        raise CannotSplit("only the forward of nn.Linear is known to keep its gradient in blocks")
    for axis, placement in list(enumerate(call.placements))[call.mesh_dim :]:
        if call.source is not None and not w.is_meta:
            # Each rank then checks the same values, and keeps its own part of them.
            w = map_leaves(torch.clone, w)
            broadcast_fields(w, mesh.get_group(axis), call.source, "parallelize_module")
        if type(placement) is Shard:
            place = placement.dim % w.dim(), mesh.get_local_rank(axis), mesh.size(axis)
            whole, request = w, Request(*place, device, trainable, exposed=exposed)
            w, shapes = split(whole, request)
            if exposed:
                _require_chunks(whole, shapes or [], request)
        elif not placement.is_replicate():
            raise CannotSplit("only Shard and Replicate can keep it encoded")
    for axis, placement in enumerate(call.placements):
        if placement.is_replicate():
            round_alike(w, mesh.get_group(axis), device)
    if isinstance(w, BlockTensor):
        parallel_linear.replace_forward(module, _forward_on_blocks)
    return w


def _require_chunks(w: WrapperBase, shapes: list[list[torch.Size]], request: Request) -> None:
    """Each exposed field becomes a DTensor, which is cut as `torch.chunk` does or not at all."""
    for leaf, parts in zip(leaves(w), zip(*shapes, strict=True), strict=True):
        spans = (request._replace(dim=dim).spans(leaf) for dim in range(leaf.dim()))
        chunks = [tuple(span.shape(leaf) for span in of_dim) for of_dim in spans]
        if set(parts) != {leaf.shape} and parts not in chunks:
            raise CannotSplit(
                f"its field of shape {tuple(leaf.shape)} is not cut evenly. Use a number of ranks "
                f"that divides {w.shape[request.dim]}"
            )


def _forward_on_blocks(self: nn.Linear, input: Tensor) -> Tensor:
    """DTensor would multiply below autograd, which then forms the dense gradient."""
    weight: Any = self.weight
    if weight.requires_grad and weight.is_leaf and not torch.compiler.is_compiling():
        like = map_leaves(
            lambda leaf: leaf.to("meta"), unwrap_transparent(weight.detach().to_local())
        )
        hook = functools.partial(_encode_gradient, like, weight.placements)
        _compat.set_first_hook(weight, ENCODING_HOOK, torch.utils.hooks.unserializable_hook(hook))
    return parallel_linear.run(
        self, input, weight.to_local(), weight.device_mesh, weight.placements
    )


def _encode_gradient(like: Any, placements: Any, grad: Any) -> Any:
    """For what any other use of the weight has added."""
    if grad is None or is_encoded(unwrap_transparent(grad.to_local())):
        return None
    local = like.encode_grad(fully_dense(grad.redistribute(placements=placements).to_local()))
    layout = {"shape": grad.shape, "stride": meta_tensor(meta_of(grad)).contiguous().stride()}
    return grad.from_local(local, grad.device_mesh, placements, **layout)


def _broadcast(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w = unwrap_transparent(args[0][0])
    call = callers.distribute_tensor_call() if is_encoded(w) else None
    if call is None or call.source is None or not is_encoded(w):
        return NotImplemented
    group = call.mesh.get_group(call.mesh_dim)
    broadcast_fields(w, group, call.source, "distribute_tensor")
    round_alike(w, group, w.device)
    # The caller waits for the work of a collective.
    _, work = schema.call([torch.zeros(1, device=w.device)], *args[1:], **kwargs)
    return args[0], work


register_steps(
    Step("DTensor's scatter", EARLY, lambda c, op: op.qualified_name == "aten::split", _split),
    Step(
        "DTensor's copy", EARLY, lambda c, op: op.qualified_name == "c10d::broadcast_", _broadcast
    ),
    before="collective",
)
