"""Dense products with a chosen layout, and with gradients that go straight into buffers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..errors import DispatchError
from .checks import batch_shape, compute_dtype


def product(bias: Any, X: Tensor, W: Tensor, colmajor: bool, out: Tensor | None = None) -> Tensor:
    """`X @ W + bias`. If there is an `out`, it is dense in the layout asked for."""
    if X.dim() == 1:
        bias = bias if bias is None or bias.dim() == 0 else bias.unsqueeze(-2)
        out = None if out is None else out.unsqueeze(-2)
        return product(bias, X.unsqueeze(0), W, False, out).squeeze(-2)
    if colmajor:
        bias = None if bias is None else torch.atleast_2d(bias).mT
        return product(bias, W.mT, X.mT, False, None if out is None else out.mT).mT

    batch = batch_shape(X, W)
    shape = (*batch, X.shape[-2], W.shape[-1])
    plain: Any
    biased: Any
    if W.dim() == 2:
        plain, biased, fold = torch.mm, torch.addmm, _fold_rows
    else:
        plain, biased, fold = torch.bmm, torch.baddbmm, _fold_batch
        W = fold(W.expand(*batch, -1, -1))
        X = X.expand(*batch, -1, -1)
    into = {} if out is None else {"out": fold(out)}
    if bias is None:
        result = plain(fold(X), W, **into)
    else:
        result = biased(bias if bias.dim() < 2 else fold(bias.expand(shape)), fold(X), W, **into)
    return result if result.dim() == len(shape) else result.view(shape)


def _fold_rows(t: Tensor) -> Tensor:
    return t.flatten(0, -2)


def _fold_batch(t: Tensor) -> Tensor:
    return t.flatten(0, -3)


def _accumulate(buffer: Tensor, A: Tensor, B: Tensor) -> None:
    """`buffer += (A @ B).sum_to_size(buffer.shape)`, without forming the product."""
    rank = max(A.dim(), B.dim(), buffer.dim())
    if buffer.dtype != A.dtype:
        # Under autocast: no CPU kernel adds a low-precision product to a wider buffer.
        buffer.add_((A @ B).sum_to_size(buffer.shape))
    elif rank == 2:
        buffer.addmm_(A, B)
    elif B.dim() == 2 and buffer.shape[:-1] == A.shape[:-1] and _dense(buffer, A):
        _fold_rows(buffer).addmm_(_fold_rows(A), B)
    elif buffer.dim() == 2 and A.shape[:-2] == B.shape[:-2] and _dense(A.mT, B):
        buffer.addmm_(_fold_rows(A.mT).mT, _fold_rows(B))
    else:
        batch = batch_shape(A, B)
        A, B = A.expand(*batch, -1, -1), B.expand(*batch, -1, -1)
        buffer = buffer[(None,) * (rank - buffer.dim())]
        summed = buffer.shape[0] != batch[0]
        if rank > 3:
            for i in range(batch[0]):
                _accumulate(buffer[0 if summed else i], A[i], B[i])
        elif summed:
            buffer[0].addbmm_(A, B)
        else:
            buffer.baddbmm_(A, B)


def _dense(*tensors: Tensor) -> bool:
    return all(t.is_contiguous() for t in tensors)


def product_with_buffers(
    bias: Any, X: Tensor, W: Tensor, colmajor: bool, Xgrad: Tensor | None, Wgrad: Tensor | None
) -> Tensor:
    """`product`, but backward adds an operand's gradient to its buffer, if it has one."""
    if _compat.in_transform():
        raise DispatchError(
            "flexible_gemm cannot use Xgrad or Wgrad in forward mode or inside torch.func, which "
            "would not see what goes into them.\nLeave the buffers out."
        )
    if X.dim() == 1:
        bias = bias if bias is None or bias.dim() == 0 else bias.unsqueeze(-2)
        Xgrad = None if Xgrad is None else Xgrad.unsqueeze(0)
        return product_with_buffers(bias, X.unsqueeze(0), W, False, Xgrad, Wgrad).squeeze(-2)
    bias = None if bias is None else bias.to(compute_dtype(bias))
    X, W = _source(X, Xgrad), _source(W, Wgrad)
    return GemmIntoBuffers.apply(bias, X, W, colmajor, Xgrad, Wgrad)


def _source(operand: Tensor, buffer: Tensor | None) -> Tensor:
    # A buffer is a request for the gradient, whether or not its operand requires grad.
    if buffer is not None and not operand.requires_grad:
        operand = operand.detach().requires_grad_()
    return operand.to(compute_dtype(operand))


class GemmIntoBuffers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Any, X: Tensor, W: Tensor, colmajor: bool, *buffers: Any) -> Tensor:
        ctx.save_for_backward(X if W.requires_grad else None, W if X.requires_grad else None)
        ctx.shapes = None if bias is None else bias.shape, X.shape, W.shape
        # Not saved for backward, which would refuse a buffer that another call has added to.
        ctx.buffers = buffers
        # Autograd forbids writing to a view that was made in here.
        return product(bias, X, W, colmajor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise DispatchError(
                "flexible_gemm cannot run backward with create_graph=True: the gradient that it "
                "adds to Xgrad or Wgrad has no graph.\nLeave the buffers out."
            )
        X, W = ctx.saved_tensors
        needs_bias, needs_X, needs_W = ctx.needs_input_grad[:3]
        bias_shape, X_shape, W_shape = ctx.shapes
        dbias = grad.sum_to_size(bias_shape) if needs_bias else None
        dX = _deliver(ctx.buffers[0], grad, W.mH, X_shape) if needs_X else None
        dW = _deliver(ctx.buffers[1], X.mH, grad, W_shape) if needs_W else None
        return dbias, dX, dW, None, None, None


def _deliver(buffer: Tensor | None, A: Tensor, B: Tensor, shape: torch.Size) -> Tensor | None:
    """Adds the gradient `A @ B` to the buffer, or returns it for autograd if there is none."""
    gradient = B.new_zeros(shape) if buffer is None else buffer
    if gradient.numel():
        _accumulate(gradient, A, B)
    return gradient if buffer is None else None
