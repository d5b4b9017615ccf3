"""Wrappers in the replicas of `nn.DataParallel`.

Its broadcast packs the parameters with `flatten_dense_tensors`, copies the raw memory of that
buffer to each device, and cuts it up with `unflatten_dense_tensors`. So the buffer has to be plain,
and each piece has to get its own wrappers back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._core.warn import warn_once
from ...errors import DispatchError
from ..autograd import materialized, with_layer
from ..companions import require_no_companions
from ..wrapper_base import (
    is_encoded,
    is_traced,
    is_wrapper,
    static_fields,
    transparent_layers,
    unwrap_transparent,
)

Tensor = torch.Tensor


def _flatten(run: Callable[[], Tensor], tensors: list[Tensor]) -> Tensor:
    if not any(map(is_wrapper, tensors)):
        return run()
    for t in tensors:
        require_no_companions(t, "Packing tensors into one buffer, as DDP and DataParallel do,")
    values = [materialized(t).contiguous().view(-1) for t in tensors]
    return values[0] if len(values) == 1 else torch.cat(values)


def _unflatten(run: Callable[[], list[Tensor]], flat: Tensor, tensors: list[Tensor]) -> Any:
    modes = _compat.user_modes()
    if modes and any(_is_replica(flat, t) for t in tensors[:1]):
        warn_once(
            "modes under DataParallel",
            f"nn.DataParallel runs its replicas in threads of their own, where {modes[-1]!r} is "
            "not active.\nEnter the mode inside the model's forward, or use "
            "DistributedDataParallel.",
        )
    return [_like(t, piece) for t, piece in zip(tensors, run(), strict=True)]


def _is_replica(copy: Tensor, original: Tensor) -> bool:
    return copy.device != original.device and copy.device.type == original.device.type


def _like(original: Tensor, piece: Tensor) -> Tensor:
    core = unwrap_transparent(original)
    moved = _is_replica(piece, original)
    # Beside its original and outside the graph, a piece stays a view that writes to the buffer.
    recorded = piece.grad_fn is not None and isinstance(original, torch.nn.Parameter)
    if is_encoded(core) and (moved or recorded):
        # The buffer may have been written to, and then the fields no longer stand for the piece.
        if _holds(piece, core):
            piece = _EncodedCopy.apply(piece, [core])
        elif moved:
            raise DispatchError(
                f"A {core._sk_spec.name} cannot be replicated to {piece.device}: it does not give "
                "the values that were sent there.\nMake its materialize deterministic, or use "
                "DistributedDataParallel."
            )
    for layer in reversed(transparent_layers(original)):
        piece = with_layer(piece, layer._sk_spec, static_fields(layer))
    return piece


def _holds(piece: Tensor, w: Tensor) -> bool:
    if is_traced(w) or not (_compat.has_values(piece) and piece.dtype == w.dtype):
        return False
    with torch.no_grad():
        return torch.allclose(piece, materialized(w).to(piece.device), 0, 0, equal_nan=True)


class _EncodedCopy(torch.autograd.Function):
    """The encoding of a value, on its device. It comes in a list so that autograd passes it by."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, encoded: list[Tensor]) -> Tensor:
        return encoded[0].to(value.device, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


_LIBRARY = torch.library.Library("aten", "IMPL")
_compat.around_composite(_LIBRARY, torch.ops.aten.flatten_dense_tensors.default, _flatten)
_compat.around_composite(_LIBRARY, torch.ops.aten.unflatten_dense_tensors.default, _unflatten)
