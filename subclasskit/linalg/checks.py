"""What the matrix products require of their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._core.memory import byte_range
from .._core.protocols import WrapperTensor
from ..errors import ArgumentError

Shape = tuple[int, ...]


def compute_dtype(t: Tensor) -> torch.dtype:
    """The dtype in which a matmul would use `t`: its own, or the one that autocast gives it."""
    if t.is_floating_point() and t.dtype != torch.float64:
        device = t.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return t.dtype


def alike(caller: str, **operands: object) -> None:
    """Checks that the operands are tensors of one dtype on one device."""
    first: Tensor | None = None
    for name, t in operands.items():
        if not isinstance(t, Tensor):
            raise ArgumentError(
                f"{caller} needs a tensor for {name}, but got {type(t).__name__}.\n"
                "Convert it with torch.as_tensor."
            )
        if t.layout != torch.strided:
            raise ArgumentError(
                f"{caller} needs dense tensors, but {name} is {t.layout}.\nUse {name}.to_dense()."
            )
        if first is None:
            first, first_name = t, name
        elif t.device != first.device:
            raise ArgumentError(
                f"{caller} needs one device, but {first_name} is on {first.device} and {name} is "
                f"on {t.device}.\nMove one of them with .to()."
            )
        elif t.dtype != first.dtype and compute_dtype(t) != compute_dtype(first):
            raise ArgumentError(
                f"{caller} needs one dtype, but {first_name} is {first.dtype} and {name} is "
                f"{t.dtype}.\nCast one of them with .to()."
            )


def addend(caller: str, name: str, value: object, X: Tensor, shape: Shape) -> None:
    """Checks that `value` can be added to a result of this shape without changing its kind."""
    if value is None:
        return
    if is_number(value):
        if not X.is_complex() and (
            isinstance(value, complex)
            or (isinstance(value, (float, torch.SymFloat)) and not X.is_floating_point())
        ):
            raise ArgumentError(
                f"{caller} cannot add {name}={value} to a {X.dtype} result.\n"
                "Cast the operands to a dtype that holds it."
            )
        return
    alike(caller, **{"X": X, name: value})
    if isinstance(value, Tensor) and not _expands(value.shape, shape):
        raise ArgumentError(
            f"{caller} cannot broadcast {name} of shape {tuple(value.shape)} to the result's "
            f"{shape}.\nPass a scalar, a row, a column or a tensor of the result's shape."
        )


def is_number(value: object) -> bool:
    return isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat))


def _expands(small: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(small), reversed(full), strict=False)
    return len(small) <= len(full) and all(a == b or a == 1 for a, b in pairs)


def _kind(t: Tensor) -> tuple[torch.dtype, torch.device, torch.layout]:
    return t.dtype, t.device, t.layout


def block_product(bias: Any, X: Tensor, W: Tensor) -> Shape:
    """The shape of `block_diag_addmm(bias, X, W)`."""
    # The commonest call is recognised first: for a small product, checking is much of the cost.
    if isinstance(X, Tensor) and isinstance(W, Tensor):
        left, right, kind = [*X.shape], W.shape, _kind(X)
        dense = kind[2] == torch.strided and _kind(W) == kind
        if dense and len(right) == 3 and left and left.pop() == right[0] * right[1]:
            width = right[0] * right[2]
            if bias is None or (
                isinstance(bias, Tensor) and bias.shape == (width,) and _kind(bias) == kind
            ):
                return (*left, width)

    alike("block_diag_addmm", X=X, W=W)
    if W.dim() != 3:
        raise ArgumentError(
            f"block_diag_addmm needs W of shape (blocks, k, n), but got {tuple(W.shape)}.\n"
            "Stack the blocks with torch.stack, or use flexible_gemm for a dense matrix."
        )
    blocks, k, n = W.shape
    if X.dim() == 0 or X.shape[-1] != blocks * k:
        raise ArgumentError(
            f"block_diag_addmm cannot multiply X of shape {tuple(X.shape)} by W of shape "
            f"{tuple(W.shape)}.\nGive X a last dimension of {blocks} * {k} = {blocks * k}."
        )
    shape = (*X.shape[:-1], blocks * n)
    addend("block_diag_addmm", "bias", bias, X, shape)
    return shape


def dense_product(bias: object, X: Tensor, W: Tensor) -> Shape:
    """The shape of `flexible_gemm(X, W, bias)`."""
    alike("flexible_gemm", X=X, W=W)
    fits = X.dim() >= 1 and W.dim() >= 2 and X.shape[-1] == W.shape[-2]
    batches = zip(reversed(X.shape[:-2]), reversed(W.shape[:-2]), strict=False)
    if not (fits and all(a == b or a == 1 or b == 1 for a, b in batches)):
        raise ArgumentError(
            f"flexible_gemm cannot multiply X of shape {tuple(X.shape)} by W of shape "
            f"{tuple(W.shape)}.\nPass (..., m, k) and (..., k, n), with batches that broadcast."
        )
    shape = (*batch_shape(X, W), *X.shape[-2:-1], W.shape[-1])
    addend("flexible_gemm", "bias", bias, X, shape)
    return shape


def batch_shape(A: Tensor, B: Tensor) -> Shape:
    """The broadcast batch dimensions of `A @ B`. `torch.broadcast_shapes` would import sympy."""
    short, long = (A.shape[:-2], B.shape[:-2])[:: 1 if A.dim() <= B.dim() else -1]
    extra = len(long) - len(short)
    return (*long[:extra], *[a if b == 1 else b for a, b in zip(short, long[extra:], strict=True)])


def destination(caller: str, out: Tensor, X: Tensor, shape: Shape) -> None:
    """Checks that `out` can take a result of this shape. As in torch, an empty one always can."""
    alike(caller, X=X, out=out)
    if out.shape != shape and out.numel() != 0:
        raise ArgumentError(
            f"{caller} has a result of shape {shape}, but out has shape {tuple(out.shape)}.\n"
            "Pass an out of the result's shape."
        )


def _same_memory(a: Tensor, b: Tensor) -> bool:
    if a is b or torch.compiler.is_compiling():
        return a is b
    return (start := _start(a)) is not None and start == _start(b)


def _start(t: Tensor) -> tuple[int, int] | None:
    """Where the memory of `t` begins, if it has any."""
    inner = t._sk_unwrap_transparent() if isinstance(t, WrapperTensor) else t
    found = None if _compat.overrides_dispatch(inner) else byte_range(inner)
    return (found.space, found.start) if found else None


def no_gradients(caller: str, **operands: object) -> None:
    """Checks that autograd has no interest in a call with `out=`."""
    if torch.is_grad_enabled():
        for name, t in operands.items():
            if isinstance(t, Tensor) and t.requires_grad:
                raise ArgumentError(
                    f"{caller} cannot record gradients with out=, but {name} requires grad.\n"
                    "Leave out= out, or call it under torch.no_grad()."
                )


def gradient_buffer(name: str, buffer: Tensor, **operands: Tensor) -> None:
    """Checks that `buffer` can take the gradient of the operand called `name`."""
    operand = operands[name]
    alike("flexible_gemm", **{name: operand, f"{name}grad": buffer})
    if buffer.shape != operand.shape:
        raise ArgumentError(
            f"flexible_gemm got {name}grad of shape {tuple(buffer.shape)} for {name} of shape "
            f"{tuple(operand.shape)}.\nPass a buffer such as torch.zeros_like({name})."
        )
    same = [key for key, t in operands.items() if buffer.numel() and _same_memory(buffer, t)]
    if same or buffer.requires_grad:
        fault = f"is {same[0]} itself" if same else "requires grad"
        raise ArgumentError(
            f"flexible_gemm writes to {name}grad during backward, but it {fault}.\n"
            f"Pass a buffer such as torch.zeros_like({name})."
        )
    if not (operand.is_floating_point() or operand.is_complex()):
        raise ArgumentError(
            f"flexible_gemm got {name}grad, but {name} is {operand.dtype} and has no gradient.\n"
            "Cast the operands to a floating dtype."
        )
