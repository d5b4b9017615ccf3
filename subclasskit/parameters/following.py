"""The tensors of an annotation that go where their parameter goes: `sk.field(follows=True)`.

A move replaces the tensor in the field and never writes to it, so a rollback needs no copy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _compat
from .._compat import callers
from .._core.fields import Field
from .._core.protocols import WrapperTensor
from .._core.pytree import leaf_tensors
from ..errors import ArgumentError, DispatchError
from .class_cache import describe, parts_of

# The fields that `load_state_dict(assign=True)` has just set. They keep the checkpoint's dtype.
ASSIGNED = "_sk_assigned"
# On a meta tensor that stands for an offloaded field: its values, on the CPU.
OFFLOADED = "_sk_offloaded"
_SWAP = "_sk_swap_following"


class Placement(NamedTuple):
    dtype: torch.dtype
    device: torch.device


def placement_of(t: torch.Tensor) -> Placement:
    # In the middle of a swap, the class may not suit the tensor under it.
    with _compat.DisableTorchFunctionSubclass():
        return Placement(t.dtype, t.device)


def check_value(owner: type, name: str, value: Any) -> None:
    if isinstance(value, nn.Parameter):
        raise ArgumentError(
            f"{owner.__name__}.{name} was given a parameter, which a move would replace by a "
            "copy.\nPass `.detach().clone()`, or declare the field without follows=True."
        )
    if value is not None and not isinstance(value, torch.Tensor):
        raise ArgumentError(
            f"{owner.__name__}.{name} follows its parameter, but was given {describe(value)}.\n"
            "Pass a tensor or None."
        )


def place(t: torch.Tensor) -> None:
    """Puts the fields of a newly annotated tensor on its device, where that loses no values."""
    state = vars(t)
    for name in parts_of(type(t)).following:
        check_value(type(t), name, value := state.get(name))
        if value is not None and value.device != t.device and not (value.is_meta or t.is_meta):
            state[name] = value.detach().to(t.device)
    if is_dtensor(t):
        shard_alike(t)


def is_dtensor(t: object) -> bool:
    return _compat.is_dtensor_class(type(t))


def shard_alike(t: Any, names: Collection[str] | None = None) -> None:
    """Gives the fields that have the shape of `t` its placements, or none if it is no DTensor."""
    state, sharded = vars(t), is_dtensor(t)
    for name in parts_of(type(t)).following if names is None else names:
        value = state.get(name)
        if value is None or not (sharded or is_dtensor(value)) or value.shape != t.shape:
            continue
        if is_dtensor(value):
            if sharded and (value.device_mesh, value.placements) == (t.device_mesh, t.placements):
                continue
            value = value.detach().full_tensor()
        state[name] = _distributed(value, t, name) if sharded else value


def _distributed(value: torch.Tensor, t: Any, name: str) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    if isinstance(value, WrapperTensor):
        raise ArgumentError(
            f"`{name}` follows a sharded parameter, and would lose its {type(value).__name__}.\n"
            "Give it a plain tensor. If the model was being sharded, it must be built again."
        )
    # As for the parameter: `parallelize_module` scatters one rank's, and FSDP2 keeps each one's.
    source = 0 if callers.in_distribute_module() else None
    return distribute_tensor(value.detach(), t.device_mesh, t.placements, src_data_rank=source)


def unshare(params: Collection[torch.Tensor]) -> None:
    """Gives each parameter a tensor of its own, where several hold the same one."""
    seen = set()
    for param in params:
        for name in parts_of(type(param)).following:
            if (value := vars(param).get(name)) is not None:
                if id(value) in seen:
                    vars(param)[name] = value.detach().clone()
                seen.add(id(value))


def follow(
    t: torch.Tensor,
    before: Placement | None,
    names: Collection[str] | None = None,
    *,
    assigned: Collection[str] = (),
    offloading: bool = False,
) -> None:
    """Moves and casts the fields of `t`, or those in `names`, as the parameter has been.

    With `offloading`, the parameter's values are kept elsewhere while it is on the meta device.
    """
    fields = parts_of(type(t)).following
    chosen = [field for name, field in fields.items() if names is None or name in names]
    _follow(vars(t), chosen, before, placement_of(t), assigned, offloading)
    shard_alike(t, [field.name for field in chosen])


def _follow(
    state: dict[str, Any],
    fields: Collection[Field],
    before: Placement | None,
    after: Placement,
    assigned: Collection[str] = (),
    offloading: bool = False,
) -> None:
    is_cast = before is not None and before.dtype != after.dtype and _is_inexact(before.dtype)
    # Values that were given to a parameter on the meta device wait there for it to get its own.
    stays = after.device.type == "meta" and (before is None or before.device.type == "meta")
    moved = {}
    for field in fields:
        if (value := state.get(field.name)) is not None:
            casts = is_cast and not field.keep_dtype and field.name not in assigned
            dtype = _cast(value.dtype, after.dtype) if casts else value.dtype
            moved[field.name] = _moved(value, dtype, value.device if stays else after.device)
            if offloading and moved[field.name].is_meta and not value.is_meta:
                vars(moved[field.name])[OFFLOADED] = value.detach().cpu()
    state.update(moved)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _cast(own: torch.dtype, new: torch.dtype) -> torch.dtype:
    """Integers stay as they are, and no imaginary part is dropped."""
    converts = _is_inexact(new) if own.is_floating_point else own.is_complex and new.is_complex
    return new if converts else own


def _moved(value: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if (value.dtype, value.device) == (dtype, device):
        return value
    if not value.is_meta:
        return value.detach().to(device, dtype)
    offloaded = vars(value).get(OFFLOADED)
    if device.type == "meta":
        moved = value.detach().to(dtype)
        vars(moved).update({} if offloaded is None else {OFFLOADED: offloaded})
        return moved
    if offloaded is not None:
        return offloaded.to(device, dtype)
    # No `reset_parameters` knows of the field, so uninitialized memory would stay in it.
    return _zeros_like(value, dtype, device)


def _zeros_like(value: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.zeros_like` would not keep an encoding, nor companions that have no `lift`."""
    blank = torch.empty_like(value, dtype=dtype, device=device)
    for leaf in leaf_tensors(blank):
        leaf.zero_()
    # Fields of zeros need not stand for zeros. A class that cannot be written has no others.
    with contextlib.suppress(DispatchError):
        blank.zero_()
    return blank


def share_memory(t: torch.Tensor) -> None:
    for name in parts_of(type(t)).following:
        if (value := vars(t).get(name)) is not None:
            value.share_memory_()


class _Swap(NamedTuple):
    """What the first tensor of a swap leaves for the second."""

    owner: int
    placement: Placement
    # The fields that the first tensor keeps, and those among them that are `ASSIGNED`.
    kept: Collection[Field]
    assigned: Collection[str]


def follow_swap(t: torch.Tensor, incoming: dict[str, Any], kept: Collection[str]) -> None:
    """Called as `t.__dict__ = incoming`, where `t` is about to put its fields `kept` there.

    `swap_tensors` assigns to each of the two, and exchanges their data afterwards. So the first
    cannot see its new dtype and device, and the second, which still has them, acts for both.
    """
    outgoing, here = vars(t), placement_of(t)
    fields = [field for name, field in parts_of(type(t)).following.items() if name in kept]
    first = outgoing.pop(_SWAP, None)
    if first is None or first.owner == id(t):
        incoming[_SWAP] = _Swap(id(t), here, fields, outgoing.pop(ASSIGNED, ()))
        return
    _follow(outgoing, first.kept, first.placement, here, first.assigned)
    own = {field.name: outgoing[field.name] for field in fields}
    _follow(own, fields, here, first.placement)
    incoming.update(own)
