"""Reaching the plain tensor inside transparent wrappers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable

import torch
from torch import nn

from .. import _compat
from ..parameters import annotations_of, combine
from ..wrappers import Wrapper, fields_of, is_transparent, layers, materialize


def _inner(wrapper: torch.Tensor) -> torch.Tensor:
    return next(value for value in fields_of(wrapper).values() if isinstance(value, torch.Tensor))


def _innermost(tensor: torch.Tensor) -> torch.Tensor:
    while is_transparent(type(tensor)):
        tensor = _inner(tensor)
    return tensor


def payload(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds the values, detached."""
    return torch.Tensor.detach(_innermost(tensor))


def pointer_reader(tensors: Iterable[torch.Tensor]) -> Callable[[torch.Tensor], int]:
    """`data_ptr` for tensors like these. Unbound it is five times quicker, but skips wrappers."""
    if any(isinstance(tensor, Wrapper) for tensor in tensors):
        return operator.methodcaller("data_ptr")
    return torch.Tensor.data_ptr


def holding(wrapper: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` inside the same wrappers."""
    twin = wrapper.data
    twin.data = values
    return twin


def is_encoded(tensor: torch.Tensor) -> bool:
    return isinstance(_innermost(tensor), Wrapper)


def outermost(param: torch.Tensor) -> type:
    """The class under the annotations of a parameter that can be flattened."""
    return layers(param)[0] if isinstance(param, Wrapper) else nn.Parameter


def dense(grad: torch.Tensor) -> torch.Tensor:
    """A gradient as a plain strided tensor, differentiably."""
    return materialize(grad) if grad.layout == torch.strided else grad.to_dense()


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why the tensor cannot live in a buffer, if it cannot."""
    if nn.parameter.is_lazy(tensor):
        return "has no value until the model's first forward pass"
    core = _innermost(tensor)
    if is_encoded(core):
        return f"is encoded as {layers(core)[0].__name__}"
    if type(core) not in (torch.Tensor, combine(nn.Parameter, *annotations_of(core))):
        return f"is a {type(core).__name__}, which manages its own data"
    if core.layout != torch.strided or core.is_nested or core.is_quantized:
        return "is sparse, nested or quantized"
    if core.numel() == 0:
        return "has no elements"
    if core.is_conj() or core.is_neg():
        return "is a lazily conjugated or negated view"
    if not tensor.is_leaf:
        return "is computed from other tensors"
    if core.is_inference():
        return "was made under inference_mode"
    if _compat.grad_dtype(tensor) != tensor.dtype:
        return "has gradients of another dtype than its own"
    return None
