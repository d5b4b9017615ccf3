"""`BlockDiagonal`'s rules for matrix products and transposes.

The products are differentiable rules: autograd follows them to the blocks, so no dense gradient
is ever formed.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .block_diagonal import BlockDiagonal, BlockDiagonalShard, is_zero_off_block, to_matrix
from .ops import addmm

aten = torch.ops.aten


def _times_blocks(bias: Tensor | None, X: Tensor, blocks: Tensor, w: BlockDiagonal) -> Tensor:
    """`X @ w + bias`, or with `w.T` if `blocks` are the transposes of its own."""
    result = addmm(bias, X, blocks)
    if is_zero_off_block(w):
        return result
    # Each output also gets `off_block` times the sum of the inputs that are outside its block.
    b, k, n = blocks.shape
    off_block = w.off_block.detach()
    sums = torch.where(off_block != 0, X.unflatten(-1, (b, k)).sum(-1, keepdim=True), 0)
    rest = off_block * (sums.sum(-2, keepdim=True) - sums)
    return (result.unflatten(-1, (b, n)) + rest.to(result.dtype)).flatten(-2)


def _both_block_diagonal(left: BlockDiagonal, right: BlockDiagonal) -> Any:
    if len(left.blocks) != len(right.blocks):
        return NotImplemented
    trains = torch.is_grad_enabled() and (left.blocks.requires_grad or right.blocks.requires_grad)
    if trains and not left.is_cpu:
        # Only the values show whether the product is block-diagonal, and a step must not wait.
        return _times_blocks(None, to_matrix(left.blocks, left.off_block), right.blocks, right)
    if is_zero_off_block(left, may_wait=True) and is_zero_off_block(right, may_wait=True):
        return BlockDiagonal(torch.bmm(left.blocks, right.blocks))
    return NotImplemented


def _fits(left: Tensor, right: Tensor) -> bool:
    """Whether the product is one to take. torch has the right error for the others."""
    return left.dim() > 0 and right.dim() > 0 and left.shape[-1] == right.shape[-2:][0]


@BlockDiagonal.implements(torch.matmul, differentiable=True)
def _matmul(left: Tensor, right: Tensor) -> Any:
    if not _fits(left, right):
        return NotImplemented
    if not isinstance(left, BlockDiagonal):
        if not isinstance(right, BlockDiagonal):
            return NotImplemented
        return _times_blocks(None, left, right.blocks, right)
    if isinstance(right, BlockDiagonal):
        return _both_block_diagonal(left, right)
    if right.dim() == 1:
        return _times_blocks(None, right, left.blocks.mT, left)
    return _times_blocks(None, right.mT, left.blocks.mT, left).mT.contiguous()


@BlockDiagonal.implements(torch.mm, differentiable=True)
def _mm(left: Tensor, right: Tensor) -> Any:
    return _matmul(left, right) if left.dim() == right.dim() == 2 else NotImplemented


@BlockDiagonal.implements(torch.mv, differentiable=True)
def _mv(left: Tensor, right: Tensor) -> Any:
    return _matmul(left, right) if (left.dim(), right.dim()) == (2, 1) else NotImplemented


@BlockDiagonal.implements(torch.addmm, differentiable=True)
def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta != 1 or alpha != 1 or not (left.dim() == right.dim() == 2 and _fits(left, right)):
        return NotImplemented
    if isinstance(left, BlockDiagonal) or not isinstance(right, BlockDiagonal):
        return NotImplemented
    return _times_blocks(bias, left, right.blocks, right)


@BlockDiagonal.implements(F.linear, differentiable=True)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if isinstance(input, BlockDiagonal) or not isinstance(weight, BlockDiagonal):
        return NotImplemented
    return _times_blocks(bias, input, weight.blocks.mT, weight)


@BlockDiagonalShard.implements(F.linear, differentiable=True)
def _linear_on_shard(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, BlockDiagonalShard) or input.shape[-1:] != weight.shape[1:]:
        return NotImplemented
    left, _, top, bottom = weight.margins
    inside = input.narrow(-1, left, weight.core.shape[1])
    out = F.linear(inside, weight.core)
    if is_zero_off_block(weight):
        out = F.pad(out, (top, bottom))
    else:
        off_block = weight.off_block.detach()
        own, every = (
            (off_block * torch.where(off_block != 0, x.sum(-1, keepdim=True), 0)).to(out.dtype)
            for x in (inside, input)
        )
        out = F.pad(out - own, (top, bottom)) + every
    return out if bias is None else out + bias.to(out.dtype)


@BlockDiagonal.implements(aten.t.default)
def _t(w: BlockDiagonal) -> BlockDiagonal:
    return BlockDiagonal(w.blocks.mT, w.off_block)


@BlockDiagonal.implements(aten.transpose.int)
def _transpose(w: BlockDiagonal, dim0: int, dim1: int) -> Any:
    return _permute(w, [dim0, dim1] if dim0 in (1, -1) else [dim1, dim0])


@BlockDiagonal.implements(aten.permute.default)
def _permute(w: BlockDiagonal, dims: list[int]) -> Any:
    swaps = len(dims) == 2 and dims[0] in (1, -1) and dims[1] in (0, -2)
    return _t(w) if swaps else NotImplemented
