"""The block-diagonal operators under DTensor, `FlopCounterMode` and inductor; the matrix under DDP.

The first three are too slow to import for everybody, so the operators register with them on the
first call that involves a tensor subclass or a mode.
"""

from __future__ import annotations

import importlib
import math
import sys
from types import ModuleType
from typing import Any

import torch

from .. import _compat
from .._compat import distributed, inductor
from .._core.process_state import ForkSafeLock
from .._core.protocols import WrapperTensor
from .block_diagonal import BlockDiagonal
from .kernels import diagonal_blocks
from .lowering import register_with_inductor
from .ops import addmm, library, outer


def block_diagonal_hook(process_group: Any, bucket: Any) -> Any:
    """A communication hook for DDP that sends only the blocks of a `BlockDiagonal`'s gradient.

    Register it with `ddp.register_comm_hook(None, sk.block_diagonal_hook)`, or with the process
    group in place of None. It averages all other gradients as DDP does.
    """
    parts = []
    for param, grad in zip(bucket.parameters(), bucket.gradients(), strict=True):
        core = param._sk_unwrap_transparent() if isinstance(param, WrapperTensor) else param
        if isinstance(core, BlockDiagonal):
            # The bucket holds a gradient with the strides of its parameter.
            grad = diagonal_blocks(grad.as_strided(core.shape, core.stride()), *core.blocks.shape)
        parts.append(grad)
    world = torch.distributed.get_world_size(process_group)
    sent = torch.cat([part.reshape(-1) for part in parts]).div_(world)
    work = torch.distributed.all_reduce(sent, group=process_group, async_op=True)
    buffer = bucket.buffer()

    def unpack(done: Any) -> torch.Tensor:
        sizes = [part.numel() for part in parts]
        for part, mean in zip(parts, done.value()[0].split(sizes), strict=True):
            part.copy_(mean.view(part.shape))
        return buffer

    return work.get_future().then(unpack)


# DDP compares any annotations with its own classes, and these are strings.
block_diagonal_hook.__annotations__ = {}


def _keeps_blocks_whole(blocks: int, X: Any) -> bool:
    # DTensor cuts the features and the blocks into chunks separately. The two cuts agree only if
    # every rank gets the same number of blocks.
    ways = (X.mesh.size(i) for i, p in enumerate(X.placements) if p.is_shard(X.ndim - 1))
    return blocks % math.prod(ways) == 0


def _register_sharding(dtensor: ModuleType) -> None:
    """The operands may be split by blocks, by rows, or not at all."""
    Shard, whole, summed = dtensor.Shard, dtensor.Replicate(), dtensor.Partial()

    def addmm_choices(bias: Any, X: Any, W: Any) -> list[list[Any]]:
        def of_bias(dim: int) -> list[Any]:
            if bias is None:
                return []
            own = dim - X.ndim + bias.ndim
            return [Shard(own) if own >= 0 and bias.shape[own] != 1 else whole]

        last = X.ndim - 1
        return [
            [whole] * (3 if bias is None else 4),
            [Shard(last), *of_bias(last), Shard(last), Shard(0)],
            *([Shard(dim), *of_bias(dim), Shard(dim), whole] for dim in range(last)),
        ]

    def outer_choices(X: Any, Y: Any, k: int, n: int) -> list[list[Any]]:
        last = X.ndim - 1
        return [
            [whole, whole, whole],
            [Shard(0), Shard(last), Shard(last)],
            *([summed, Shard(dim), Shard(dim)] for dim in range(last)),
        ]

    distributed.register_dtensor_rule(
        addmm, addmm_choices, lambda bias, X, W: _keeps_blocks_whole(W.shape[0], X)
    )
    distributed.register_dtensor_rule(
        outer, outer_choices, lambda X, Y, k, n: _keeps_blocks_whole(X.shape[-1] // k, X)
    )


def _register_flops(flop_counter: ModuleType) -> None:
    # A multiplication and an addition for each row and stored weight. As for `addmm`, the bias
    # is not counted.
    @flop_counter.register_flop_formula(addmm.overloadpacket)
    def _(bias: Any, X: torch.Size, W: torch.Size, **_: Any) -> int:
        return 2 * math.prod(X) * W[2]

    @flop_counter.register_flop_formula(outer.overloadpacket)
    def _(X: torch.Size, Y: torch.Size, k: int, n: int, **_: Any) -> int:
        return 2 * math.prod(X) * n


_PENDING = {
    "torch.distributed.tensor": _register_sharding,
    "torch.utils.flop_counter": _register_flops,
    inductor.LOWERING_MODULE: register_with_inductor,
}
_LOCK = ForkSafeLock()


def _register_pending() -> None:
    for name in [name for name in _PENDING if name in sys.modules]:
        _PENDING.pop(name)(importlib.import_module(name))


def _register_with_imported_modules() -> None:
    _LOCK.run(_register_pending)
    _compat.update_flop_counters(addmm.overloadpacket, outer.overloadpacket)


for _op in (addmm, outer):
    _compat.before_python_dispatch(library, _op, _register_with_imported_modules)
