"""Loading into a sharded model. Each rank keeps only its own part, and sends nothing."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .._core.module_tree import Modules
from ..errors import ArgumentError
from ..wrappers import layers, materialize
from ..wrappers.encoded.meta_inference import map_leaves
from ..wrappers.wrapper_base import is_encoded, transparent_layers, unwrap_transparent, wrap_like

Tensor = torch.Tensor


def reshard(modules: Modules) -> None:
    """After a forward, FSDP2 may have left gathered copies in the place of its parameters."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for _, module in modules:
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def local_of(t: Any) -> Tensor:
    return t.detach().to_local()


def own_part(whole: Tensor, like: Any) -> Tensor:
    """A view of the elements of `whole` that this rank holds of the DTensor `like`."""
    (chunk,) = like.__create_chunk_list__()
    ranges = zip(chunk.offsets, chunk.sizes, strict=True)
    return whole[tuple(slice(start, start + size) for start, size in ranges)]


def placed_like(local: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    layout = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(local, like.device_mesh, like.placements, **layout)


def require_wrappers(name: str, whole: Tensor, like: Any) -> None:
    if lacking := [cls for cls in layers(whole) if cls not in layers(local_of(like))]:
        raise ArgumentError(
            f"{name} is a {lacking[0].__name__} in the file, and a shard cannot change its class.\n"
            "Call sk.wrap as for the model that was saved, then shard it, and then load."
        )


def with_zero_fields(w: Any, device: torch.device) -> Tensor:
    """A wrapper like `w`, with memory of its own. `device` is for one that is on meta."""
    return map_leaves(lambda t: torch.zeros_like(t, device=device if t.is_meta else t.device), w)


def encoded_shard(name: str, whole: Tensor, like: Any, device: torch.device) -> Tensor:
    """This rank's part of an encoded tensor, with the values that it has in `whole`."""
    old = local_of(like)
    shard = with_zero_fields(unwrap_transparent(old), device)
    if shard.numel():
        part = own_part(unwrap_transparent(whole).to(shard.dtype), like)
        got, wanted = materialize(shard.copy_(part)), materialize(part).to(shard.device)
        noise = 4 * torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0
        bound = noise * float(wanted.nan_to_num(0, 0, 0).abs().max())
        if not (is_encoded(shard) and torch.allclose(got, wanted, 0, bound, equal_nan=True)):
            raise ArgumentError(
                f"{name} is encoded in another way in the file, so loading would round it again.\n"
                "Call sk.wrap as for the model that was saved, then shard it, and then load."
            )
    return wrap_like(shard, transparent_layers(whole) or transparent_layers(old))
