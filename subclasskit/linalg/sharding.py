"""How DTensor may split the block-diagonal operators: by blocks, by rows, or not at all."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from .._compat import distributed
from .imports import after_import
from .ops import addmm, outer


def _keeps_blocks_whole(blocks: int, X: Any) -> bool:
    # DTensor cuts the features and the blocks into chunks separately. The two cuts agree only if
    # every rank gets the same number of blocks.
    ways = (X.mesh.size(i) for i, p in enumerate(X.placements) if p.is_shard(X.ndim - 1))
    return blocks % math.prod(ways) == 0


def _register(dtensor: ModuleType) -> None:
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


after_import("torch.distributed.tensor", _register)
