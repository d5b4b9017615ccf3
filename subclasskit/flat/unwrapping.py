"""The layers of a parameter: its annotations, its wrappers and the plain tensor inside."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core import fields
from .._core.memory import byte_range
from .._core.protocols import WrapperTensor
from ..errors import DispatchError
from ..parameters import annotations_of, combine
from ..wrappers import Wrapper, layers, materialize

Annotations = Mapping[type, Mapping[str, Any]]
LocationReader = Callable[[Sequence[Any]], list[Any]]


def set_annotated_class(tensor: torch.Tensor, cls: type, annotations: Annotations) -> Any:
    """Makes `tensor` an instance of `cls` with exactly these annotations, in place."""
    # An ordinary assignment would be taken for `swap_tensors`, which keeps the present annotations.
    object.__setattr__(tensor, "__class__", combine(cls, *annotations))
    for values in annotations.values():
        vars(tensor).update(values)
    return tensor


def shared_annotations(params: list[nn.Parameter]) -> Annotations:
    """The annotations that all of `params` have, with equal fields."""
    first, *rest = map(annotations_of, params)
    return {
        cls: values
        for cls, values in first.items()
        if all(fields.equal(values, other.get(cls), tensors_by_identity=True) for other in rest)
    }


def _innermost(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._sk_unwrap_transparent() if isinstance(tensor, WrapperTensor) else tensor


def plain_data(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds the values, detached."""
    return torch.Tensor.detach(_innermost(tensor))


def location(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for two live tensors on one device if they start at the same element.

    Off the CPU, `data_ptr()` may be a handle plus an offset, which another handle can equal.
    """
    inner = _innermost(tensor)
    return tensor.data_ptr(), 0 if inner.is_cpu else int(inner.storage_offset())


def is_inside(tensor: torch.Tensor, flat: torch.Tensor) -> bool:
    if is_encoded(tensor) or tensor.device != flat.device:
        return False
    inner = plain_data(tensor)
    part, whole = byte_range(inner), byte_range(flat)
    if part is None or whole is None:
        return _compat.memory_key(inner) == _compat.memory_key(flat)
    return part.space == whole.space and whole.start <= part.start < whole.end


def location_reader(like: Sequence[torch.Tensor]) -> LocationReader:
    """Reads the locations of many tensors like these. It runs at each step, so it loops in C."""
    pointer: Any = torch.Tensor.data_ptr
    if any(isinstance(tensor, Wrapper) for tensor in like):
        if not like[0].is_cpu:
            return lambda tensors: list(map(location, tensors))
        # The unbound method is five times quicker, but skips a wrapper's own.
        pointer = operator.methodcaller("data_ptr")
    if like[0].is_cpu:
        return lambda tensors: list(map(pointer, tensors))
    return lambda tensors: [*map(pointer, tensors), *map(torch.Tensor.storage_offset, tensors)]


def wrap_like(wrapper: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` inside the same transparent wrappers as `wrapper` has."""
    wrapped = wrapper.data
    wrapped.data = values
    return wrapped


def is_encoded(tensor: torch.Tensor) -> bool:
    return isinstance(_innermost(tensor), Wrapper)


def unannotated_class(param: torch.Tensor) -> type:
    """The class under the annotations of a parameter that can be flattened."""
    return layers(param)[0] if isinstance(param, Wrapper) else nn.Parameter


def dense(grad: torch.Tensor) -> torch.Tensor:
    """A gradient as a plain strided tensor, differentiably."""
    for cls in layers(grad):
        if any(field.follows for field in cls._sk_fields):  # type: ignore[attr-defined]
            raise DispatchError(
                f"A flat buffer would drop the companions of a gradient that is a {cls.__name__}.\n"
                "Call sk.materialize on the model's inputs, or train without the buffer."
            )
    return materialize(grad) if grad.layout == torch.strided else grad.to_dense()


def why_not_flattenable(tensor: torch.Tensor) -> str | None:
    """Why the tensor cannot live in a buffer, if it cannot."""
    if nn.parameter.is_lazy(tensor):
        return "has no value until the model's first forward pass"
    inner = _innermost(tensor)
    if is_encoded(inner):
        return f"is encoded as {layers(inner)[0].__name__}"
    if type(inner) not in (torch.Tensor, combine(nn.Parameter, *annotations_of(inner))):
        return f"is a {type(inner).__name__}, which manages its own data"
    if inner.layout != torch.strided or inner.is_nested or inner.is_quantized:
        return "is sparse, nested or quantized"
    if inner.numel() == 0:
        return "has no elements"
    if inner.is_conj() or inner.is_neg():
        return "is a lazily conjugated or negated view"
    if not tensor.is_leaf:
        return "is computed from other tensors"
    if inner.is_inference():
        return "was made under inference_mode"
    if _compat.grad_dtype(tensor) != tensor.dtype:
        return "has gradients of another dtype than its own"
    return None
