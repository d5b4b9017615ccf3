"""The two registered operators, which are each other's derivatives.

`block_diag_addmm(bias, X, W)` is `X @ block_diag(*W) + bias`. `block_diag_outer(X, Y, k, n)` is
the (k, n) blocks on the diagonal of `X.T @ Y`. Neither takes the number of blocks, so a call on a
shard of the blocks has the same arguments as the call on all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..errors import ArgumentError
from . import checks, kernels

# `torch.library.custom_op` would import dynamo on the first call, and has no forward mode.
library = torch.library.Library("subclasskit", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)
library.define("block_diag_addmm(Tensor? bias, Tensor X, Tensor W) -> Tensor", tags=_TAGS)
library.define("block_diag_outer(Tensor X, Tensor Y, SymInt k, SymInt n) -> Tensor", tags=_TAGS)
addmm = torch.ops.subclasskit.block_diag_addmm.default
outer = torch.ops.subclasskit.block_diag_outer.default

# ------------------------------------------------------------------------------------- values


def _addmm_meta(bias: Tensor | None, X: Tensor, W: Tensor) -> Tensor:
    return X.new_empty(checks.block_product(bias, X, W))


def _addmm_value(bias: Tensor | None, X: Tensor, W: Tensor) -> Tensor:
    return kernels.addmm(bias, X, W, X.new_empty(checks.block_product(bias, X, W)))


def _count_blocks(X: Tensor, Y: Tensor, k: int, n: int) -> int:
    checks.alike("block_diag_outer", X=X, Y=Y)
    if X.dim() > 0 and Y.dim() > 0 and k > 0 and n > 0 and X.shape[:-1] == Y.shape[:-1]:
        blocks = X.shape[-1] // k
        if X.shape[-1] == blocks * k and Y.shape[-1] == blocks * n:
            return blocks
    raise ArgumentError(
        f"block_diag_outer cannot take ({k}, {n}) blocks from X of shape {tuple(X.shape)} and Y of "
        f"shape {tuple(Y.shape)}.\nPass (..., blocks * k) and (..., blocks * n), with k, n > 0."
    )


def _outer_meta(X: Tensor, Y: Tensor, k: int, n: int) -> Tensor:
    return X.new_empty(_count_blocks(X, Y, k, n), k, n)


def _outer_value(X: Tensor, Y: Tensor, k: int, n: int) -> Tensor:
    return kernels.outer(X, Y, _count_blocks(X, Y, k, n), k, n)


# -------------------------------------------------------------------------------- derivatives


def _save_factors(ctx: Any, a: Tensor, b: Tensor, needs_a: bool, needs_b: bool) -> None:
    """Each factor is needed for the other's gradient only: a frozen layer keeps no input."""
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
    ctx.save_for_forward(a, b)
    # A missing tangent then costs no product, and meets no infinity to make a NaN with.
    ctx.set_materialize_grads(False)


class BlockDiagAddmm(_compat.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], bias: Any, X: Tensor, W: Tensor) -> Tensor:
        _save_factors(ctx, X, W, X.requires_grad, W.requires_grad)
        ctx.bias_shape = None if bias is None else bias.shape
        ctx.W_shape = W.shape
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        X, W = ctx.saved_tensors
        _, needs_bias, needs_X, needs_W = ctx.needs_input_grad
        _, k, n = ctx.W_shape
        dbias = grad.sum_to_size(ctx.bias_shape) if needs_bias else None
        dX = addmm(None, grad, W.mH) if needs_X else None
        dW = None
        if needs_W:
            dW = outer(X.conj(), grad, k, n) if k > 0 and n > 0 else grad.new_zeros(ctx.W_shape)
        return None, dbias, dX, dW

    @staticmethod
    def jvp(ctx: Any, _: None, dbias: Any, dX: Any, dW: Any) -> Tensor:
        with _compat.saved_primals(ctx) as (X, W):
            if dX is None and dW is None:
                shape = (*X.shape[:-1], W.shape[0] * W.shape[2])
                return dbias.expand(shape).clone(memory_format=torch.contiguous_format)
            tangent = dbias if dX is None else addmm(dbias, dX, W)
            return tangent if dW is None else addmm(tangent, X, dW)


class BlockDiagOuter(_compat.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], X: Tensor, Y: Tensor, *size: int) -> Tensor:
        _save_factors(ctx, X, Y, X.requires_grad, Y.requires_grad)
        ctx.size = size
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None
        X, Y = ctx.saved_tensors
        dX = addmm(None, Y.conj(), grad.mT) if ctx.needs_input_grad[1] else None
        dY = addmm(None, X.conj(), grad) if ctx.needs_input_grad[2] else None
        return None, dX, dY, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, dX: Any, dY: Any, *_size: None) -> Tensor:
        with _compat.saved_primals(ctx) as (X, Y):
            if dX is None:
                return outer(X, dY, *ctx.size)
            tangent = outer(dX, Y, *ctx.size)
            return tangent if dY is None else tangent + outer(X, dY, *ctx.size)


# --------------------------------------------------------------------------------------- vmap


def _side_by_side(t: Tensor, dim: int | None, size: int) -> Tensor:
    """The `size` matrices in `t` joined along their last dimension, as one with more blocks."""
    if dim is None:
        return t.unsqueeze(-2).expand(*t.shape[:-1], size, t.shape[-1]).flatten(-2)
    return t.movedim(dim, -2).flatten(-2)


def _addmm_vmap(info: Any, dims: Any, bias: Any, X: Tensor, W: Tensor) -> tuple[Tensor, int]:
    bias_dim, X_dim, W_dim = dims
    size = info.batch_size
    if bias_dim is not None:
        bias = bias.movedim(bias_dim, 0)
        for _ in range(X.dim() + (X_dim is None) - bias.dim()):
            bias = bias.unsqueeze(1)
    if W_dim is None and X_dim is not None:
        return addmm(bias, X.movedim(X_dim, 0), W), 0

    if W_dim is None:
        out = addmm(None, X, W)
    else:
        W = W.movedim(W_dim, 0)
        out = addmm(None, _side_by_side(X, X_dim, size), W.flatten(0, 1))
        out = out.unflatten(-1, (size, W.shape[1] * W.shape[3])).movedim(-2, 0)
    # Under autocast the product has been cast, and the bias not yet.
    return (out if bias is None else out + bias.to(out.dtype)).contiguous(), 0


def _outer_vmap(info: Any, dims: Any, X: Tensor, Y: Tensor, k: int, n: int) -> tuple[Tensor, int]:
    size = info.batch_size
    blocks = (X if dims[0] is None else X.movedim(dims[0], 0)).shape[-1] // k
    out = outer(_side_by_side(X, dims[0], size), _side_by_side(Y, dims[1], size), k, n)
    return out.unflatten(0, (size, blocks)), 0


# ----------------------------------------------------------------------------------- autocast


def _autocast(op: Any, device: str | None, *args: Any) -> Tensor:
    cast = [a.to(checks.compute_dtype(a)) if isinstance(a, Tensor) else a for a in args]
    # The backend behind PrivateUse1 is named after this is registered. Each operator's second
    # argument is a tensor.
    with torch.autocast(device or args[1].device.type, enabled=False):
        return op(*cast)


# ------------------------------------------------------------------------------- registration


def _register(op: Any, value: Any, meta: Any, derivative: Any, vmap: Any) -> None:
    library.impl(op, _compat.never_compiled(callees=True)(value), "CompositeExplicitAutograd")
    # Fake tensors use this too. `register_fake` would spend milliseconds on finding its caller.
    library.impl(op, _compat.never_compiled(callees=True)(meta), "Meta")
    autograd = _compat.autograd_kernel(op, value, derivative)
    library.impl(op, autograd, "Autograd", with_keyset=True)
    torch.library.register_vmap(op, vmap, lib=library)
    # `register_autocast` casts to one fixed dtype, not to the one that the block asks for.
    for device in ("cpu", "cuda", "mps", "xpu"):
        library.impl(op, functools.partial(_autocast, op, device), f"Autocast{device.upper()}")
    library.impl(op, functools.partial(_autocast, op, None), "AutocastPrivateUse1")


_register(addmm, _addmm_value, _addmm_meta, BlockDiagAddmm, _addmm_vmap)
_register(outer, _outer_value, _outer_meta, BlockDiagOuter, _outer_vmap)
