"""A matrix that stores only its diagonal blocks. Its rules are in `products` and `pointwise`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._core.protocols import BlockTensor
from ..errors import ArgumentError
from ..wrappers import Wrapper, tensor
from .kernels import diagonal_blocks


@tensor(name="subclasskit.BlockDiagonal")
class BlockDiagonal(Wrapper, BlockTensor):
    """`torch.block_diag(*blocks)`, for `blocks` of shape (b, m, n).

    Its gradient is block-diagonal too, so training leaves the rest at zero. `off_block` is the
    one value that all other elements have. It is never trained: it is there so that pointwise
    arithmetic, such as an optimizer's `+ eps`, has an exact result of this class.
    """

    blocks: Tensor
    off_block: Tensor = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        blocks, off_block = self.blocks, self.off_block
        if blocks.dim() != 3 or blocks.layout != torch.strided:
            raise ArgumentError(
                f"BlockDiagonal needs dense blocks of shape (b, m, n), but got a {blocks.layout} "
                f"tensor of shape {tuple(blocks.shape)}.\n"
                "Use torch.stack on the blocks, or BlockDiagonal.from_dense on a matrix."
            )
        if off_block is None:
            self.off_block = torch.zeros((), dtype=blocks.dtype, device=blocks.device)
        elif off_block.dim() or (off_block.dtype, off_block.device) != (
            blocks.dtype,
            blocks.device,
        ):
            raise ArgumentError(
                f"BlockDiagonal needs a 0-d off_block that is {blocks.dtype} on {blocks.device}, "
                f"but got shape {tuple(off_block.shape)}, {off_block.dtype} on {off_block.device}."
                "\nMake it with blocks.new_tensor(value)."
            )

    @classmethod
    def from_dense(cls, dense: Tensor, count: int) -> BlockDiagonal:
        """A copy of the `count` diagonal blocks of a matrix. The rest is dropped."""
        return cls(_diagonal_blocks(dense, count))

    def materialize(self) -> Tensor:
        return to_matrix(self.blocks, self.off_block)

    def reencode(self, dense: Tensor) -> BlockDiagonal:
        """Exact if all the elements outside the blocks are equal. Otherwise they become zero."""
        blocks = _diagonal_blocks(dense, len(self.blocks))
        b, m, n = blocks.shape
        if b < 2 or blocks.numel() == 0:
            return type(self)(blocks)
        corner = dense[0, -1]
        same = (dense == corner) | (dense.isnan() & corner.isnan())
        uniform = (same.reshape(b, m, b, n) | _on_diagonal(b, dense.device)).all()
        return type(self)(blocks, torch.where(uniform, corner, torch.zeros_like(corner)))

    def encode_grad(self, grad: Tensor) -> BlockDiagonal:
        return self.from_dense(grad, len(self.blocks))

    def _sk_block_shape(self) -> tuple[int, int]:
        return self.blocks.shape[1], self.blocks.shape[2]

    def _sk_narrow(self, dim: int, start: int, length: int) -> Tensor:
        return _narrow(self, (0, 0, 0, 0), dim, start, length)


@tensor(name="subclasskit.BlockDiagonalShard")
class BlockDiagonalShard(Wrapper, BlockTensor):
    """A rectangle of a `BlockDiagonal` that cuts no block, as one rank holds it."""

    # The blocks that lie in it, of which there may be none.
    core: Tensor
    # The columns to their left and right, and the rows above and below, as `F.pad` takes them.
    margins: tuple[int, int, int, int]

    @property
    def blocks(self) -> Tensor:
        return self.core.blocks  # type: ignore[attr-defined]

    @property
    def off_block(self) -> Tensor:
        return self.core.off_block  # type: ignore[attr-defined]

    def materialize(self) -> Tensor:
        inside = to_matrix(self.blocks, self.off_block.new_zeros(()))
        return torch.where(self._in_blocks(), F.pad(inside, self.margins), self.off_block.detach())

    def reencode(self, dense: Tensor) -> BlockDiagonalShard:
        """As `BlockDiagonal.reencode`."""
        inside = self._in_blocks(dense.device)
        corner = dense.flatten().gather(0, inside.flatten().byte().argmin(0, keepdim=True))[0]
        same = (dense == corner) | (dense.isnan() & corner.isnan())
        uniform = (same | inside).all() & ~inside.all()
        return self._like(dense, torch.where(uniform, corner, torch.zeros_like(corner)))

    def encode_grad(self, grad: Tensor) -> BlockDiagonalShard:
        return self._like(grad, grad.new_zeros(()))

    def _in_blocks(self, device: torch.device | None = None) -> Tensor:
        ones = self.blocks.new_ones(self.blocks.shape, dtype=torch.bool, device=device)
        return F.pad(to_matrix(ones, ones.new_zeros(())), self.margins)

    def _like(self, dense: Tensor, off_block: Tensor) -> BlockDiagonalShard:
        (b, m, n), (left, _, top, _) = self.blocks.shape, self.margins
        blocks = diagonal_blocks(dense[top : top + b * m, left : left + b * n], b, m, n)
        blocks = blocks.clone(memory_format=torch.contiguous_format)
        return BlockDiagonalShard(BlockDiagonal(blocks, off_block), self.margins)

    _sk_block_shape = BlockDiagonal._sk_block_shape

    def _sk_narrow(self, dim: int, start: int, length: int) -> Tensor:
        return _narrow(self, self.margins, dim, start, length)


def _narrow(
    w: BlockDiagonal | BlockDiagonalShard, margins: Sequence[int], dim: int, start: int, length: int
) -> BlockDiagonalShard:
    (count, *steps), sizes = w.blocks.shape, list(w.shape)
    corner, sizes[dim] = [margins[2], margins[0]], length
    corner[dim] -= start
    first = min(max(-corner[dim] // steps[dim], 0), count)
    kept = min(max((length - corner[dim]) // steps[dim], first), count) - first
    top, left = (at + first * step if kept else 0 for at, step in zip(corner, steps, strict=True))
    right, bottom = sizes[1] - left - kept * steps[1], sizes[0] - top - kept * steps[0]
    core = BlockDiagonal(w.blocks.narrow(0, first, kept), w.off_block)
    return BlockDiagonalShard(core, (left, right, top, bottom))


def to_matrix(blocks: Tensor, off_block: Tensor) -> Tensor:
    b, m, n = blocks.shape
    grid = torch.where(_on_diagonal(b, blocks.device), blocks.unsqueeze(2), off_block.detach())
    return grid.contiguous().view(b * m, b * n)


def is_zero_off_block(w: BlockDiagonal | BlockDiagonalShard, *, may_wait: bool = False) -> bool:
    """False also where that cannot be known: while compiling, or without a wait for the device."""
    off_block = w.off_block
    return (may_wait or off_block.is_cpu) and _compat.has_values(off_block) and not off_block.item()


def _on_diagonal(count: int, device: torch.device) -> Tensor:
    """A mask for a matrix that is viewed as (count, m, count, n)."""
    return torch.eye(count, dtype=torch.bool, device=device).view(count, 1, count, 1)


def _diagonal_blocks(dense: Tensor, count: int) -> Tensor:
    shape = tuple(dense.shape) if isinstance(dense, Tensor) else type(dense).__name__
    if isinstance(dense, Tensor) and dense.dim() == 2 and isinstance(count, (int, torch.SymInt)):
        rows, columns = dense.shape
        m, n = rows // max(count, 1), columns // max(count, 1)
        if count >= 0 and rows == count * m and columns == count * n:
            return diagonal_blocks(dense, count, m, n).clone(memory_format=torch.contiguous_format)
    raise ArgumentError(
        f"BlockDiagonal cannot take {count!r} equal blocks from {shape}.\n"
        "Pass a matrix, and a number of blocks that divides both of its sizes."
    )
