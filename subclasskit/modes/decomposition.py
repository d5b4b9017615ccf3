"""Composite and higher-order operators, of which a mode sees the operators inside."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._core.op_schema import Args, Kwargs, OpSchema, overloads, schema_of
from .._core.protocols import WrapperTensor
from .._core.pytree import tensors_in, tree_leaves_with_path, tree_map
from .recomputation import note_higher_order_operator
from .stack import StackEntry

# By `id`, the operators that are never decomposed, each with a function to call it by position.
DIRECT_CALLS: dict[int, Callable[..., Any]] = {}

# Autograd handles `detach_` itself except in inference mode. The rest are attribute reads, which
# only fake and jagged tensors dispatch.
HIDDEN = frozenset(
    f"aten::{name}"
    for name in (
        *("detach_", "dim", "numel", "size", "stride", "storage_offset", "is_contiguous"),
        *("sym_numel", "sym_size", "sym_stride", "sym_storage_offset", "sym_is_contiguous"),
        *("is_strides_like_format", "is_non_overlapping_and_dense"),
    )
) | {"prim::device", "prim::layout"}

# These higher-order operators compute by themselves too, and do not only call their bodies.
_COMPUTING = frozenset({"flex_attention", "flex_attention_backward", "out_dtype"})
_BODY_TYPES = (types.FunctionType, types.MethodType, functools.partial, torch.nn.Module)


def decomposition_of(
    mode: StackEntry, op: Any, args: Args, kwargs: Kwargs
) -> Callable[..., Any] | None:
    """A function that runs `op` without showing it to `mode`, or None if `mode` should see it."""
    if isinstance(op, _compat.HigherOrderOperator):
        _compat.guard_against_modes(True)
        note_higher_order_operator(mode)
        if op.name() in _COMPUTING:
            return _under(mode, _compat.eager_kernel(op))
        return functools.partial(_call_with_bodies_under, mode, op)
    schema = schema_of(op)
    if schema.qualified_name in HIDDEN:
        return op
    if schema.decompose is None:
        if not counts_its_own_writes(schema):
            DIRECT_CALLS[id(op)] = _quickest_call(schema)
        return None
    # A composite operator arrives whole when autograd, which would have split it, is off.
    if any(_compat.has_backend_kernel(op, tensor) for tensor in tensors_in(args, kwargs)):
        return None
    return _under(mode, schema.decompose)


def counts_its_own_writes(schema: OpSchema) -> bool:
    """Whether autograd leaves version counters to the kernel, which skips them under a mode."""
    return bool(schema.written) and schema.name.startswith("_foreach_")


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


def _under(mode: StackEntry, fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        depth = _compat.len_torch_dispatch_stack()
        try:
            _compat.push_mode(mode)
            out = fn(*args, **kwargs)
            _compat.pop_mode()
            return out
        except BaseException:
            # An interrupt may come before the push or after the pop.
            if _compat.len_torch_dispatch_stack() > depth:
                _compat.pop_mode()
            raise

    return run


def _call_with_bodies_under(mode: StackEntry, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    # torch insists on an empty stack when such an operator runs, so each body brings its modes.
    def bind(leaf: Any) -> Any:
        return _under(mode, leaf) if isinstance(leaf, _BODY_TYPES) else leaf

    def bound(value: Any) -> Any:
        # An argument without a body, such as a pytree's spec, has to stay the same object.
        has_body = any(isinstance(leaf, _BODY_TYPES) for _, leaf in tree_leaves_with_path(value))
        return tree_map(bind, value) if has_body else value

    # torch has no rule for our wrappers here, but the bodies can take them as they are.
    if not _compat.len_torch_dispatch_stack() and any(
        isinstance(t, WrapperTensor) for t in tensors_in(args, kwargs)
    ):
        op = _compat.eager_kernel(op)
    return op(*map(bound, args), **{name: bound(value) for name, value in kwargs.items()})
