"""Checks what a mode returns against the operator's schema, so that no write is lost."""

from __future__ import annotations

from typing import Any

import torch

from .. import _compat
from .._core.op_schema import Args, Kwargs, OpSchema
from .._core.protocols import WrapperTensor
from .._core.pytree import tensors_in
from ..errors import DispatchError


def checked_result(mode: object, schema: OpSchema, args: Args, kwargs: Kwargs, out: Any) -> Any:
    """The operator's result, given that `mode` returned `out` for it."""
    if out is None and _always_has_result(schema):
        raise DispatchError(
            f"{mode!r} returned None for {schema.op}.\n"
            "Return the operator's result, or use @sk.observer if the mode only looks."
        )
    if schema.is_view:
        # Nothing else can reach the operand of `lift_fresh`, which `torch.tensor` has just made.
        lost = schema.name != "lift_fresh" and _is_copy(out, args[0])
        if lost and not _is_copy(schema.call(*args, **kwargs), args[0]):
            raise DispatchError(
                f"{mode!r} returned a copy for the view {schema.op}, so a write through it would "
                "be lost.\nReturn NotImplemented where op.is_view, or limit the mode with ops=."
            )
    elif schema.written and any(schema.returned) and not schema.changes_metadata:
        results = [out] if len(schema.returned) == 1 else out
        results = [
            _copy_into(mode, schema, schema.get(name, args, kwargs), result) if name else result
            for name, result in zip(schema.returned, results, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)
    return out


def _always_has_result(schema: OpSchema) -> bool:
    returns = [str(result.type) for result in _compat.function_schema(schema.op).returns]
    # The accessors of jagged tensors give None although their schemas say Tensor.
    return "Tensor" in returns and not schema.name.startswith("_nested_get")


def _is_copy(out: Any, base: Any) -> bool:
    if not _has_memory(base):
        return False
    memory = _compat.storage_identity(base)
    results = filter(_has_memory, tensors_in((out,)))
    return any(_compat.storage_identity(t) != memory for t in results)


def _has_memory(t: Any) -> bool:
    return isinstance(t, torch.Tensor) and _is_plain(t) and t.layout == torch.strided


def _is_plain(t: torch.Tensor) -> bool:
    return not _compat.overrides_dispatch(t) or _compat.is_functional_tensor(t)


def _copy_into(mode: object, schema: OpSchema, target: Any, result: Any) -> Any:
    """torch hands the caller `target` whatever the mode returns, so the result goes into it."""
    if result is target or not isinstance(result, torch.Tensor):
        return result
    # Another library's subclass may itself answer a write with a new object.
    if not (_is_plain(target) or isinstance(target, WrapperTensor)):
        return result
    if result.shape != target.shape:
        if not schema.has_out or target.numel():
            raise DispatchError(
                f"{mode!r} returned shape {tuple(result.shape)} for {schema.op}, which writes to a "
                f"tensor of shape {tuple(target.shape)}.\nReturn a result of that shape."
            )
        target.resize_(result.shape)
    return target.copy_(result)
