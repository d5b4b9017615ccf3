"""The public matrix products: identities, activation and `out=` around a bare product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from ..errors import ArgumentError
from . import checks, gemm, kernels, ops

Activation = str | Callable[[Tensor], Tensor] | None

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "pow2": torch.exp2,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
}


def block_diag_addmm(
    bias: Tensor | complex | None,
    X: Tensor,
    W: Tensor,
    out: Tensor | None = None,
    *,
    X_identity: bool = False,
    W_identity: bool = False,
    f_act: Activation = None,
) -> Tensor:
    """`f_act(X @ torch.block_diag(*W) + bias)`, without the dense matrix.

    Args:
        bias: None, a number, or a tensor that broadcasts to the result.
        X: (..., blocks * k).
        W: (blocks, k, n).
        out: Takes the result, (..., blocks * n), which is otherwise a new contiguous tensor.
        X_identity: Use `X` plus the identity on its last two dimensions.
        W_identity: Use each block of `W` plus the identity.
        f_act: "pow2" (2 to the power of the result), "relu", "gelu", "silu" or a callable.

    Modes and rules see the product as `block_diag_addmm.operator(bias, X, W)`.
    """
    caller = "block_diag_addmm"
    activate = activation(caller, f_act)
    shape = checks.block_product(bias, X, W)
    if out is not None:
        checks.destination(caller, out, X, shape)
        checks.no_gradients(caller, bias=bias, X=X, W=W, out=out)
    X = _plus_identity(caller, X) if X_identity else X
    W = _plus_identity(caller, W) if W_identity else W
    tensor_bias = bias if isinstance(bias, Tensor) else None

    if out is not None and activate is None and _can_write(out, shape, False, bias, X, W):
        kernels.addmm(tensor_bias, X, W, out)
        return _add_number(out, bias)
    result = _add_number(ops.addmm(tensor_bias, X, W), bias)
    return _finish(caller, result, activate, False, out)


block_diag_addmm.operator = ops.addmm  # type: ignore[attr-defined]


def flexible_gemm(
    X: Tensor,
    W: Tensor,
    bias: Tensor | complex | None = None,
    out: Tensor | None = None,
    colmajor_output: bool = False,
    Xgrad: Tensor | None = None,
    Wgrad: Tensor | None = None,
    *,
    X_identity: bool = False,
    W_identity: bool = False,
    f_act: Activation = None,
) -> Tensor:
    """`f_act(X @ W + bias)`, single or batched.

    Args:
        X: (..., m, k), or (k,).
        W: (..., k, n). The batch dimensions broadcast.
        out: Takes the result, and keeps its own strides.
        colmajor_output: Make `result.mT` contiguous, not `result`.
        Xgrad: Backward adds the gradient of `X` to this tensor, and gives autograd none: neither
            `X.grad` nor whatever `X` was computed from gets it.
        Wgrad: The same for `W`.

    The other arguments are those of `block_diag_addmm`.
    """
    caller = "flexible_gemm"
    activate = activation(caller, f_act)
    shape = checks.dense_product(bias, X, W)
    for name, buffer in (("X", Xgrad), ("W", Wgrad)):
        if buffer is not None:
            checks.gradient_buffer(name, buffer, X=X, W=W)
    buffered = (Xgrad is not None or Wgrad is not None) and torch.is_grad_enabled()
    if out is not None:
        checks.destination(caller, out, X, shape)
        checks.no_gradients(caller, bias=bias, X=X, W=W, out=out)
        if buffered:
            raise ArgumentError(
                "flexible_gemm cannot record gradients with out=, but was given Xgrad or Wgrad.\n"
                "Leave out= out, or call it under torch.no_grad()."
            )
    X = _plus_identity(caller, X) if X_identity else X
    W = _plus_identity(caller, W) if W_identity else W
    tensor_bias = bias if isinstance(bias, Tensor) else None

    if out is not None and activate is None:
        colmajor = X.dim() > 1 and not out.is_contiguous()
        if _can_write(out, shape, colmajor, bias, X, W):
            gemm.product(tensor_bias, X, W, colmajor, out)
            return _add_number(out, bias)
    if buffered:
        result = gemm.product_with_buffers(tensor_bias, X, W, colmajor_output, Xgrad, Wgrad)
    else:
        result = gemm.product(tensor_bias, X, W, colmajor_output)
    return _finish(caller, _add_number(result, bias), activate, colmajor_output, out)


def activation(caller: str, f_act: object) -> Callable[[Tensor], Tensor] | None:
    if f_act is None or (callable(f_act) and not isinstance(f_act, type)):
        return f_act
    if isinstance(f_act, str) and f_act in _ACTIVATIONS:
        return _ACTIVATIONS[f_act]
    raise ArgumentError(
        f"{caller} does not know f_act={f_act!r}.\n"
        f"Pass {', '.join(map(repr, _ACTIVATIONS))}, None, or a function or module instance."
    )


def laid_out(t: Tensor, colmajor: bool) -> Tensor:
    """`t` dense in row- or column-major order; a copy only if it is not so already."""
    if colmajor and t.dim() > 1:
        return t if t.mT.is_contiguous() else t.mT.contiguous().mT
    return t.contiguous()


def _plus_identity(caller: str, t: Tensor) -> Tensor:
    if t.dim() < 2:
        raise ArgumentError(
            f"{caller} cannot add the identity to X of shape {tuple(t.shape)}.\n"
            "Give X two dimensions or more."
        )
    # Not a write to a clone, which a lossy wrapper would round and a read-only one refuse.
    return t + torch.eye(t.shape[-2], t.shape[-1], dtype=t.dtype, device=t.device)


def _add_number(result: Tensor, bias: Any) -> Tensor:
    return result.add_(bias) if checks.is_number(bias) else result


def _can_write(out: Tensor, shape: checks.Shape, colmajor: bool, *operands: object) -> bool:
    """Whether a kernel may write straight to `out`, and so do without a temporary."""
    tensors = [t for t in operands if isinstance(t, Tensor)]
    if not _compat.is_unobserved(out, *tensors) or out.shape != shape:
        return False
    memory = out.untyped_storage().data_ptr()
    return (
        (out.mT if colmajor else out).is_contiguous()
        and all(t.dtype == checks.compute_dtype(t) for t in (out, *tensors))
        and all(t.untyped_storage().data_ptr() != memory for t in tensors)
    )


def _finish(caller: str, result: Tensor, activate: Any, colmajor: bool, out: Any) -> Tensor:
    shape = result.shape
    if activate is not None:
        result = activate(result)
        if not isinstance(result, Tensor) or (out is not None and result.shape != shape):
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ArgumentError(
                f"{caller} gave f_act a tensor of shape {tuple(shape)} and got back {got}.\n"
                "Make it return a tensor; with out=, one of the same shape."
            )
    if out is None:
        return laid_out(result, colmajor)
    checks.no_gradients(caller, f_act=result)
    return (out if out.shape == shape else out.resize_(shape)).copy_(result)
