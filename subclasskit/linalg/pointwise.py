"""`BlockDiagonal`'s rules for the arithmetic of optimizers and gradient clipping.

A pointwise operator runs twice, on the blocks and on the off-block value.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.pytree import map_tensors, tensors_in
from ..errors import DispatchError
from .block_diagonal import BlockDiagonal, BlockDiagonalShard, is_zero_off_block

aten = torch.ops.aten

# Each of these also has a form that works in place.
_ARITHMETIC = """
    add.Tensor add.Scalar sub.Tensor mul.Tensor mul.Scalar div.Tensor div.Scalar
    addcmul.default addcdiv.default lerp.Scalar lerp.Tensor
    neg.default abs.default sign.default sqrt.default rsqrt.default reciprocal.default
    clamp.default clamp_min.default clamp_max.default clamp_min.Tensor clamp_max.Tensor
"""
_OTHERS = """
    rsub.Scalar pow.Tensor_Scalar pow_.Scalar maximum.default maximum.out
    zero_.default fill_.Scalar zeros_like.default full_like.default empty_like.default
"""


def _is_one_value(t: Tensor, w: BlockDiagonal) -> bool:
    """Whether `t` is 0-d, or is one value expanded to the shape of `w`, as a sum's gradient is."""
    if t.dim() == 0:
        return True
    constant = type(t) is Tensor and t.layout == torch.strided and not t.requires_grad
    return constant and t.shape == w.shape and t.numel() > 0 and t.stride() == (0, 0)


def _rule_for(op: Any) -> Callable[..., Any]:
    in_place = op.overloadpacket.__name__.endswith("_")
    scales = op.overloadpacket in (aten.mul, aten.mul_, aten.div, aten.div_)

    def rule(*args: Any, **kwargs: Any) -> Any:
        tensors = [t for t in (*args, *kwargs.values()) if isinstance(t, Tensor)]
        ours = [t for t in tensors if isinstance(t, BlockDiagonal)]
        scalars = [t for t in tensors if not isinstance(t, BlockDiagonal)]
        target = args[0] if in_place else kwargs.get("out")
        if any(t is target or not _is_one_value(t, ours[0]) for t in scalars):
            return NotImplemented
        if any(w.blocks.shape != ours[0].blocks.shape for w in ours):
            return NotImplemented
        # The result's gradient would be cut down to its blocks, and a scalar's is a sum over all.
        trained = torch.is_grad_enabled() and any(t.requires_grad for t in scalars)
        if trained and not (scales and is_zero_off_block(ours[0], may_wait=target is not None)):
            if target is None:
                return NotImplemented
            raise DispatchError(
                f"{op} on a BlockDiagonal would give its 0-d operand only the blocks' share of "
                "the gradient.\nUse the form that is not in place."
            )

        def on(part: Callable[[BlockDiagonal], Tensor]) -> Tensor:
            def pick(value: Any) -> Any:
                if isinstance(value, BlockDiagonal):
                    return part(value)
                return value[0, :1] if isinstance(value, Tensor) and value.dim() else value

            return op(*map(pick, args), **{name: pick(value) for name, value in kwargs.items()})

        # With a dimension, the off-block value is promoted against a 0-d operand as the blocks are.
        blocks, off_block = on(lambda w: w.blocks), on(lambda w: w.off_block.view(1))
        return BlockDiagonal(blocks, off_block.view(())) if target is None else target

    return rule


def _on_cores(op: Any) -> Callable[..., Any]:
    """The rule for shards that lie alike, which is that of the matrices of their blocks."""

    def rule(*args: Any, **kwargs: Any) -> Any:
        shards: list[Any] = [t for t in tensors_in(args, kwargs) if t.dim()]
        if not all(isinstance(w, BlockDiagonalShard) for w in shards):
            return NotImplemented
        if len({(w.margins, w.blocks.shape) for w in shards}) > 1:
            return NotImplemented
        args, kwargs = map_tensors(lambda t: t.core if t.dim() else t, (args, kwargs))  # type: ignore[attr-defined]
        out = op(*args, **kwargs)
        if isinstance(out, BlockDiagonal):
            return BlockDiagonalShard(out, shards[0].margins)
        return None if out is None else NotImplemented

    return rule


def _register(names: str, suffix: str = "") -> None:
    for name in names.split():
        packet, overload = name.split(".")
        op = getattr(getattr(aten, packet + suffix), overload)
        BlockDiagonal.implements(op)(_rule_for(op))
        BlockDiagonalShard.implements(op)(_on_cores(op))


_register(_ARITHMETIC + _OTHERS)
_register(_ARITHMETIC, "_")


def _fused_rule_for(op: Any) -> Callable[..., Any]:
    def rule(*lists: list[Tensor], **options: Any) -> Any:
        # Lists of several parameters come back one parameter at a time.
        if len(lists[0]) != 1 or not isinstance(lists[0][0], BlockDiagonal):
            return NotImplemented
        # Only the step count has no dimension.
        shape, matrices = lists[0][0].blocks.shape, [t for ts in lists for t in ts if t.dim()]
        if not all(isinstance(w, BlockDiagonal) and w.blocks.shape == shape for w in matrices):
            return NotImplemented
        for field in ("blocks", "off_block"):
            # The kernel walks the memory of all its operands in step, whatever their strides.
            parts = {id(w): getattr(w, field).contiguous() for w in matrices}
            op(*[[parts.get(id(t), t) for t in ts] for ts in lists], **options)
            for w in matrices:
                if not getattr(w, field).is_contiguous():
                    getattr(w, field).copy_(parts[id(w)])
        return None

    return rule


for _packet in (aten._fused_sgd_, aten._fused_adam_, aten._fused_adamw_):
    BlockDiagonal.implements(_packet)(_fused_rule_for(_packet))
    BlockDiagonalShard.implements(_packet)(_on_cores(_packet))


@BlockDiagonalShard.implements(aten.sum.default)
@BlockDiagonal.implements(aten.sum.default)
def _sum(w: BlockDiagonal, *, dtype: Any) -> Tensor:
    total, outside = w.blocks.sum(dtype=dtype), w.numel() - w.blocks.numel()
    # In half precision the count alone may overflow, and zero times that is NaN.
    wide = torch.promote_types(total.dtype, torch.float32) if w.is_floating_point() else total.dtype
    return total + (w.off_block.to(wide) * outside).to(total.dtype) if outside else total


@BlockDiagonalShard.implements(aten.linalg_vector_norm.default)
@BlockDiagonal.implements(aten.linalg_vector_norm.default)
def _norm(w: BlockDiagonal, ord: float, dim: Any, keepdim: bool, *, dtype: Any) -> Any:
    if dim is not None or ord == 0:
        return NotImplemented
    # A shard may have no block.
    norm = torch.linalg.vector_norm(
        w.blocks if w.blocks.numel() else w.off_block * 0, ord, dtype=dtype
    )
    outside = w.numel() - w.blocks.numel()
    if outside:
        # The norm of a vector is the norm of the norms of its parts.
        rest = w.off_block.abs().to(norm.dtype) * outside ** (1 / ord)
        norm = torch.linalg.vector_norm(torch.stack([norm, rest]), ord)
    return norm.view(1, 1) if keepdim else norm
