"""Wrappers under `parallelize_module`, whose styles call `distribute_tensor` on each parameter.

That call is given a placeholder to cut. The shard is made as the style registers the result, when
the module, the mesh and the placements are all known.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import nn

from ... import _compat
from ..._compat import callers, distributed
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
from ..wrapper import extend_wrapper
from ..wrapper_base import (
    WrapperBase,
    is_encoded,
    meta_of,
    transparent_layers,
    unwrap_transparent,
    wrap_like,
)
from .replicas import broadcast_fields, on_module_registration, round_alike, round_alike_early
from .resharding import leaves
from .shard_search import CannotSplit, Request
from .sharding import split

Tensor = torch.Tensor


@dataclasses.dataclass
class _Origin:
    """The tensor that is being distributed, and the rank whose values count, if any does."""

    whole: Tensor
    source: int | None = None


class _Placeholder(Tensor):
    """Stands for the pieces that `distribute_tensor` pads and scatters. It has only a shape."""

    origin: _Origin

    @classmethod
    def of(cls, origin: _Origin, like: Tensor) -> Tensor:
        piece: Any = _compat.make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=origin.whole.device
        )
        piece.origin = origin
        return piece

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        origin = next(t.origin for t in tensors_in(args, kwargs) if isinstance(t, cls))
        if op is not torch.ops.aten.detach.default and not callers.in_distribute_tensor():
            raise DispatchError(
                f"The shard of a {type(origin.whole).__name__} has no values until it is a "
                "parameter of a module.\nIn the partition function, pass the result of "
                "distribute_tensor to nn.Parameter, and that to module.register_parameter."
            )
        if op.namespace == "c10d":
            _, origin.source = distributed.group_and_root(op, args)
            return _without_values(op, args, kwargs, origin.whole.device)
        args, kwargs = map_tensors(lambda t: meta_tensor(meta_of(t)), (args, kwargs))
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        return map_tensors(functools.partial(cls.of, origin), op(*args, **kwargs))


def _without_values(op: Any, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    """Runs a collective on one number in place of each tensor, as the caller waits for its work."""
    _, work = op(*map_tensors(lambda _: torch.zeros(1, device=device), args), **kwargs)
    return args[0], work


def _split(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w, core = args[0], unwrap_transparent(args[0])
    if not (isinstance(core, WrapperBase) and callers.in_distribute_tensor()):
        return NotImplemented
    require_no_companions(w, "distribute_tensor")
    if callers.in_distribute_module():
        _watch_registrations()
        return schema.call(_Placeholder.of(_Origin(w), w), *args[1:], **kwargs)
    if is_encoded(core):
        warn_once(
            ("dense shards", core._sk_spec.cls),
            f"distribute_tensor gives dense shards of a {core._sk_spec.name}. To keep it "
            "encoded, use parallelize_module or fully_shard, and fill the shards with sk.load "
            "or dcp.load. If dense shards are meant, call sk.materialize first.",
        )
    # It scatters the pieces from a list of lists, where the dispatcher does not look.
    return schema.call(fully_dense(w), *args[1:], **kwargs) if w is core else NotImplemented


@functools.cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter_registration)
    nn.modules.module.register_module_module_registration_hook(on_module_registration)


def _on_parameter_registration(module: nn.Module, name: str, param: Any) -> None:
    if not _compat.is_dtensor_class(type(param)):
        return
    local, mesh = distributed.local_of(param), param.device_mesh
    if isinstance(local, _Placeholder):
        distributed.set_local(param, _shard(local.origin, param, module, name))
        return
    # Nothing is broadcast on the meta device, nor with `src_data_rank=None`.
    for axis, placement in enumerate(param.placements if isinstance(local, WrapperBase) else ()):
        if placement.is_replicate():
            round_alike_early(local, mesh.get_group(axis), torch.device(mesh.device_type))


def _shard(origin: _Origin, param: Any, module: nn.Module, name: str) -> Tensor:
    w: Any = unwrap_transparent(origin.whole)
    exposed = hasattr(_compat.tensor_table(module, True).get(name), parallel_linear.EXPOSED)
    try:
        shard = _local_shard(w, param, origin.source, module, exposed)
    except CannotSplit as reason:
        raise DispatchError(
            f"parallelize_module cannot split {type(module).__name__}.{name}, a "
            f"{w._sk_spec.name} of shape {tuple(w.shape)}, as {list(param.placements)} over "
            f"{param.device_mesh.size()} ranks: {reason}.\nThe model must be built again, since "
            "the layers before this one are parallel already. Then leave the layer out of the "
            "plan, or make it dense with sk.unwrap."
        ) from reason.__cause__
    return wrap_like(shard, transparent_layers(origin.whole))


def _local_shard(
    w: WrapperBase, param: Any, source: int | None, module: nn.Module, exposed: bool
) -> WrapperBase:
    from torch.distributed.tensor import Shard

    mesh, trainable = param.device_mesh, param.requires_grad
    device = torch.device("cpu") if w.is_meta else w.device
    if isinstance(w, BlockTensor) and not exposed and not parallel_linear.suits(module):
        raise CannotSplit("only the forward of nn.Linear is known to keep its gradient in blocks")
    for axis, placement in enumerate(param.placements):
        if source is not None:
            # Each rank then checks the same values, and keeps its own part of them.
            w = map_leaves(torch.clone, w)
            broadcast_fields(w, mesh.get_group(axis), source, "parallelize_module")
        if type(placement) is Shard:
            place = placement.dim % w.dim(), mesh.get_local_rank(axis), mesh.size(axis)
            whole, request = w, Request(*place, device, trainable, exposed=exposed)
            w, shapes = split(whole, request)
            if exposed:
                _require_chunks(whole, shapes or [], request)
        elif not placement.is_replicate():
            raise CannotSplit("only Shard and Replicate can keep it encoded")
    for axis, placement in enumerate(param.placements):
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
    if not (is_encoded(w) and callers.in_distribute_tensor()):
        return NotImplemented
    group, source = distributed.group_and_root(schema.op, args)
    broadcast_fields(w, group, source, "distribute_tensor")
    round_alike(w, group, w.device)
    return _without_values(schema.op, args, kwargs, w.device)


extend_wrapper(_sk_prepare_parallel=staticmethod(_watch_registrations))
register_steps(
    Step("DTensor's scatter", EARLY, lambda c, op: op.qualified_name == "aten::split", _split),
    Step(
        "DTensor's copy", EARLY, lambda c, op: op.qualified_name == "c10d::broadcast_", _broadcast
    ),
    before="collective",
)
