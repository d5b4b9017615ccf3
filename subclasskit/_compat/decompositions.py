"""torch's decompositions of operators. Loading them is slow, so it waits until one is needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .dispatcher import DispatchKey, OpOverload, OpOverloadPacket

# Core ATen keeps these whole so that backends can fuse them. Their parts are core operators too.
_FUSED = (
    "addmm",
    "native_dropout",
    "_softmax",
    "_log_softmax",
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
)


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    from torch import _decomp

    # The public `core_aten_decompositions` adds the composite operators, and imports `export`.
    fused = _decomp.get_decompositions([getattr(torch.ops.aten, name) for name in _FUSED])
    return fused | _decomp._core_aten_decompositions_post_autograd()


def core_aten_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """What computes `op` from operators that are in, or nearer to, the core ATen set."""
    if op.namespace == "prims":
        # Some decompositions call a primitive, whose kernel is a call of ATen operators.
        return functools.partial(op._op_dk, DispatchKey.CompositeExplicitAutograd)
    return _table().get(op)


def resolve_overload(packet: OpOverloadPacket, args: Any, kwargs: Any) -> OpOverload:
    """The overload that calling the packet with these arguments would run."""
    name = torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)
    return getattr(packet, name)
