"""The arithmetic of the block-diagonal operators, on plain tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# A CPU BLAS spends more on packing a block narrower than this than on multiplying by it.
_MERGED_WIDTH = 16
# Merging costs a few small operators, which only this many rows times blocks pay back.
_MERGE_FROM = 1 << 14
# Up to this many elements a temporary result stays in cache, so copying it is cheaper than
# calling BLAS once for each block, which is what torch does for a strided result.
_CACHED_ELEMENTS = 1 << 17
# Blocks up to this wide are bound by memory, not by arithmetic.
_NARROW = 32
# With fewer rows than this, packing a block costs BLAS as much as using it.
_FEWEST_ROWS = 64
# This many repay the packing of a wide block in full.
_AMPLE_ROWS = 512


def addmm(bias: Tensor | None, X: Tensor, W: Tensor, out: Tensor) -> Tensor:
    """Writes `X @ block_diag(*W) + bias` to `out`, which is contiguous and overlaps no operand."""
    blocks, k, n = W.shape
    if out.numel() == blocks * n > 0 and (bias is None or bias.shape == (blocks * n,)):
        # With one row, as in decoding, the result of each block is already in its place.
        row = None if bias is None else bias.view(blocks, 1, n)
        _in_place(row, X.reshape(blocks, 1, k), W, out.view(blocks, 1, n))
        return out
    X = _matrix(X)
    rows = X.shape[0]
    result = out if out.dim() == 2 else out.view(rows, blocks * n)
    if bias is not None and out.dim() > 2 and bias.dim() > 1:
        # Flattening a bias that varies over only some of the leading dimensions would copy it.
        addmm(None, X, W, result)
        return out.add_(bias)

    group = _group_size(X, blocks, k, n)
    # 0 * inf is NaN, so the zeros in a merged block would carry a non-finite input to the
    # neighbouring blocks. Any such input makes the sum non-finite.
    if group == 1 or not X.sum().isfinite():
        _multiply(bias, X, W, result)
        return out

    merged = blocks - blocks % group
    parts = [(0, merged, _merge(W[:merged], group)), (merged, blocks, W[merged:])]
    for start, stop, weight in parts:
        if start < stop:
            columns = slice(start * n, stop * n)
            part = None if bias is None else bias.expand_as(result)[:, columns]
            _multiply(part, X[:, start * k : stop * k], weight, result[:, columns])
    return out


def outer(X: Tensor, Y: Tensor, blocks: int, k: int, n: int) -> Tensor:
    """The diagonal blocks of `X.T @ Y`, with the leading dimensions of both taken as rows."""
    X, Y = _matrix(X), _matrix(Y)
    group = _group_size(X, blocks, k, n)
    if group == 1:
        return torch.bmm(_split(X, blocks, k).mT, _split(Y, blocks, n))

    # The products across blocks are dropped, not multiplied by zero, so a NaN cannot spread.
    groups = blocks // group
    merged = groups * group
    wide = torch.bmm(
        _split(X[:, : merged * k], groups, group * k).mT,
        _split(Y[:, : merged * n], groups, group * n),
    )
    out = X.new_empty(blocks, k, n)
    out[:merged].view(groups, group, k, n).copy_(diagonal_blocks(wide, group, k, n))
    if merged < blocks:
        out[merged:] = outer(X[:, merged * k :], Y[:, merged * n :], blocks - merged, k, n)
    return out


def diagonal_blocks(dense: Tensor, blocks: int, k: int, n: int) -> Tensor:
    """A view (..., blocks, k, n) of the diagonal blocks of (..., blocks * k, blocks * n)."""
    grid = dense.view(*dense.shape[:-2], blocks, k, blocks, n)
    return grid.diagonal(dim1=-4, dim2=-2).movedim(-1, -3)


def _group_size(X: Tensor, blocks: int, k: int, n: int) -> int:
    """How many neighbouring blocks to multiply as one."""
    if not X.is_cpu or X.shape[0] * blocks < _MERGE_FROM or k == 0 or n == 0:
        return 1
    return max(1, min(blocks, _MERGED_WIDTH // max(k, n)))


def _merge(W: Tensor, group: int) -> Tensor:
    blocks, k, n = W.shape
    wide = W.new_zeros(blocks // group, group * k, group * n)
    diagonal_blocks(wide, group, k, n).copy_(W.unflatten(0, (-1, group)))
    return wide


def _multiply(bias: Tensor | None, X: Tensor, W: Tensor, out: Tensor) -> None:
    blocks, k, n = W.shape
    X, target = _split(X, blocks, k), _split(out, blocks, n)
    if bias is not None:
        is_row = bias.shape == (blocks * n,)
        bias = bias.view(blocks, 1, n) if is_row else _split(bias.expand_as(out), blocks, n)
    if out.numel() <= _CACHED_ELEMENTS:
        return _through_temporary(bias, X, W, target)
    if not X.is_cpu or blocks == 1:
        return _in_place(bias, X, W, target)
    # Each block would walk all the rows for a part of each, so take them in bands that stay cached.
    rows, columns = out.shape
    if max(k, n) > _NARROW and rows >= _FEWEST_ROWS:
        multiply, most = _in_place, max(_AMPLE_ROWS, 2 * k)
    else:
        multiply, most = _through_temporary, max(_FEWEST_ROWS, _CACHED_ELEMENTS // columns)
    if rows <= most:
        return multiply(bias, X, W, target)
    step = math.ceil(rows / math.ceil(rows / most))
    bias = None if bias is None else bias.expand_as(target)
    for start in range(0, rows, step):
        band = (slice(None), slice(start, start + step))
        multiply(None if bias is None else bias[band], X[band], W, target[band])


def _in_place(bias: Tensor | None, X: Tensor, W: Tensor, out: Tensor) -> None:
    if bias is None:
        torch.bmm(X, W, out=out)
    else:
        torch.baddbmm(bias, X, W, out=out)


def _through_temporary(bias: Tensor | None, X: Tensor, W: Tensor, out: Tensor) -> None:
    if bias is None:
        out.copy_(torch.bmm(X, W))
    else:
        torch.add(torch.bmm(X, W), bias, out=out)


def _matrix(X: Tensor) -> Tensor:
    """`X` as a matrix that BLAS can read in place; otherwise torch copies it block by block."""
    if X.dim() != 2:
        X = X.reshape(math.prod(X.shape[:-1]), X.shape[-1])
    return X if min(X.stride()) == 1 else X.contiguous()


def _split(matrix: Tensor, blocks: int, width: int) -> Tensor:
    """A view (blocks, rows, width) of (rows, blocks * width), in one operator and not two."""
    down, across = matrix.stride()
    return matrix.as_strided((blocks, matrix.shape[0], width), (width * across, down, across))
