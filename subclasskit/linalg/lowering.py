"""`block_diag_addmm` under inductor, which multiplies by narrow blocks faster than BLAS does.

A lowering comes after tracing, so modes, rules, export and other backends still see the operator.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from .._compat.inductor import lowered, multiply_add, register_lowering, stored
from .ops import addmm

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
# The sum over a block's rows is written out, which stops paying beyond this width.
_WIDEST = 16
# In one long sum each step would wait for the one before, so it is made of runs of this length.
_RUN = 4


def _unrolled(bias: Any, X: Any, W: Any) -> Any:
    blocks, k, n = W.get_size()
    dtype, batch = X.get_dtype(), X.get_size()[:-1]
    if X.get_device().type != "cpu" or not dtype.is_floating_point:
        return None
    # A width that is left dynamic is a symbol, and is not a number.
    if not all(getattr(size, "is_number", True) and 0 < size <= _WIDEST for size in (k, n)):
        return None

    wide = torch.promote_types(dtype, torch.float32)
    X = lowered(_CAST, lowered(aten.view.default, stored(X), [*batch, blocks, k, 1]), wide)
    W = lowered(_CAST, stored(W), wide)
    sums = []
    for i in range(int(k)):
        x, w = lowered(aten.select.int, X, -2, i), lowered(aten.select.int, W, 1, i)
        if i % _RUN == 0:
            sums.append(lowered(aten.mul.Tensor, x, w))
        else:
            sums[-1] = multiply_add(x, w, sums[-1])
    if bias is not None:
        bias = lowered(aten.expand.default, bias, [*batch, blocks * n])
        sums.insert(0, lowered(_CAST, lowered(aten.view.default, bias, [*batch, blocks, n]), wide))
    total = functools.reduce(functools.partial(lowered, aten.add.Tensor), sums)
    return lowered(aten.view.default, stored(lowered(_CAST, total, dtype)), [*batch, blocks * n])


def register_with_inductor(_: ModuleType) -> None:
    register_lowering(addmm, _unrolled)
