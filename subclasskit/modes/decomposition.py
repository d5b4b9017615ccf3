"""Operators that a mode is not shown whole: it sees the operators that they are made of."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import _compat
from .._core.op_schema import Args, Kwargs, OpSchema, overloads, schema_of
from .._core.protocols import WrapperTensor
from .._core.pytree import tensors_in

if TYPE_CHECKING:
    from .mode import Mode

# The operators that a mode is always shown, by identity, each with a way to call it by position.
SHOWN: dict[int, Callable[..., Any]] = {}

# Autograd handles `detach_` itself except in inference mode. The rest are attribute reads, which
# only fake and jagged tensors dispatch.
_HIDDEN = frozenset(
    f"aten::{name}"
    for name in (
        *("detach_", "dim", "numel", "size", "stride", "storage_offset", "is_contiguous"),
        *("sym_numel", "sym_size", "sym_stride", "sym_storage_offset", "sym_is_contiguous"),
        *("is_strides_like_format", "is_non_overlapping_and_dense"),
    )
) | {"prim::device", "prim::layout"}

# These do arithmetic of their own, beside calling the functions that they are given.
_COMPUTING = frozenset({"flex_attention", "flex_attention_backward", "out_dtype"})


def is_hidden(schema: OpSchema) -> bool:
    return schema.qualified_name in _HIDDEN


def unpacked(mode: Mode, op: Any, args: Args, kwargs: Kwargs) -> Callable[..., Any] | None:
    """What to call in place of showing this call to `mode`, or None if it should be shown."""
    if isinstance(op, _compat.HigherOrderOperator):
        _compat.guard_against_modes(True)
        if op.name() in _COMPUTING:
            return _under(mode, _compat.eager_kernel(op))
        return functools.partial(_call_with_bodies_under, mode, op)
    schema = schema_of(op)
    if is_hidden(schema):
        return op
    if schema.decompose is None:
        SHOWN[id(op)] = _quickest_call(schema)
        return None
    # A composite operator arrives whole when autograd, which would have split it, is off.
    if any(_compat.has_backend_kernel(op, tensor) for tensor in tensors_in(args, kwargs)):
        return None
    return _under(mode, schema.decompose)


def _quickest_call(schema: OpSchema) -> Callable[..., Any]:
    """A tensor's own method parses its arguments in half the time that the operator takes.

    It picks an overload by their types, so it is used only where all are plain tensors.
    """
    general, plain = schema.call, torch.Tensor
    method: Any = getattr(plain, schema.name, None)
    kinds = schema.types[: len(schema.positional)]
    if torch.Tag.pointwise not in schema.op.tags or schema.op not in (overloads(method) or ()):
        return general
    if kinds == ("Tensor",):
        return lambda a: method(a) if type(a) is plain else general(a)
    if kinds == ("Tensor", "Tensor"):
        return lambda a, b: method(a, b) if type(a) is type(b) is plain else general(a, b)
    return general


def _under(mode: Mode, fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        _compat.push_mode(mode)
        try:
            return fn(*args, **kwargs)
        finally:
            _compat.pop_mode()

    return run


def _call_with_bodies_under(mode: Mode, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    # torch insists on an empty stack when such an operator runs, so each body brings its modes.
    def bound(value: Any) -> Any:
        if isinstance(value, (types.FunctionType, types.MethodType, functools.partial)):
            return _under(mode, value)
        if type(value) in (list, tuple):
            return type(value)(map(bound, value))
        return _under(mode, value) if isinstance(value, torch.nn.Module) else value

    # torch has no rule for our wrappers here, but the bodies can take them as they are.
    if not _compat.len_torch_dispatch_stack() and any(
        isinstance(t, WrapperTensor) for t in tensors_in(args, kwargs)
    ):
        op = _compat.eager_kernel(op)
    return op(*map(bound, args), **{name: bound(value) for name, value in kwargs.items()})
