"""`BlockDiagonal`'s rules for the arithmetic of optimizers and gradient clipping.

A pointwise operator runs twice, on the blocks and on the off-block value.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import DispatchError
from .block_diagonal import BlockDiagonal, is_zero_off_block

aten = torch.ops.aten

# Each of these also has a form that works in place.
_ARITHMETIC = """
    add.Tensor add.Scalar sub.Tensor mul.Tensor mul.Scalar div.Tensor div.Scalar
    addcmul.default addcdiv.default lerp.Scalar lerp.Tensor
    neg.default abs.default sign.default sqrt.default rsqrt.default reciprocal.default
    clamp.default clamp_min.default clamp_max.default clamp_min.Tensor clamp_max.Tensor
"""
_OTHERS = """
    pow.Tensor_Scalar pow_.Scalar maximum.default maximum.out
    zero_.default fill_.Scalar zeros_like.default full_like.default
"""


def _rule_for(op: Any) -> Callable[..., Any]:
    in_place = op.overloadpacket.__name__.endswith("_")
    scales = op.overloadpacket in (aten.mul, aten.mul_, aten.div, aten.div_)

    def rule(*args: Any, **kwargs: Any) -> Any:
        tensors = [t for t in (*args, *kwargs.values()) if isinstance(t, Tensor)]
        ours = [t for t in tensors if isinstance(t, BlockDiagonal)]
        scalars = [t for t in tensors if not isinstance(t, BlockDiagonal)]
        target = args[0] if in_place else kwargs.get("out")
        if any(t.dim() for t in scalars) or any(t is target for t in scalars):
            return NotImplemented
        if any(w.blocks.shape != ours[0].blocks.shape for w in ours):
            return NotImplemented
        # The result's gradient would be cut down to its blocks, and a scalar's is a sum over all.
        trained = torch.is_grad_enabled() and any(t.requires_grad for t in scalars)
        if trained and not (scales and is_zero_off_block(ours[0])):
            if target is None:
                return NotImplemented
            raise DispatchError(
                f"{op} on a BlockDiagonal would give its 0-d operand only the blocks' share of "
                "the gradient.\nUse the form that is not in place."
            )

        def on(part: Callable[[BlockDiagonal], Tensor]) -> Tensor:
            def pick(value: Any) -> Any:
                return part(value) if isinstance(value, BlockDiagonal) else value

            return op(*map(pick, args), **{name: pick(value) for name, value in kwargs.items()})

        # With a dimension, the off-block value is promoted against a 0-d operand as the blocks are.
        blocks, off_block = on(lambda w: w.blocks), on(lambda w: w.off_block.view(1))
        return BlockDiagonal(blocks, off_block.view(())) if target is None else target

    return rule


def _register(names: str, suffix: str = "") -> None:
    for name in names.split():
        packet, overload = name.split(".")
        op = getattr(getattr(aten, packet + suffix), overload)
        BlockDiagonal.implements(op)(_rule_for(op))


_register(_ARITHMETIC + _OTHERS)
_register(_ARITHMETIC, "_")


@BlockDiagonal.implements(aten.linalg_vector_norm.default)
def _norm(w: BlockDiagonal, ord: float, dim: Any, keepdim: bool, *, dtype: Any) -> Any:
    if dim is not None or ord == 0:
        return NotImplemented
    norm = torch.linalg.vector_norm(w.blocks, ord, dtype=dtype)
    outside = w.numel() - w.blocks.numel()
    if outside:
        # The norm of a vector is the norm of the norms of its parts.
        rest = w.off_block.abs().to(norm.dtype) * outside ** (1 / ord)
        norm = torch.linalg.vector_norm(torch.stack([norm, rest]), ord)
    return norm.view(1, 1) if keepdim else norm
