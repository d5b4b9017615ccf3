"""The gradient of a function whose rule supplies only the value: that of running it again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs
from ..._core.pytree import map_tensors, tensors_in
from ..._core.rules import Rule, name_of
from ...errors import DispatchError
from .. import autograd

Tensor = torch.Tensor
FunctionCall = tuple[Any, Args, Kwargs]


def unrecorded_write(function: Any, culprit: object) -> DispatchError:
    return DispatchError(
        f"{name_of(function)} wrote to its argument through {culprit}, where autograd cannot "
        "record it.\nUse the form that is not in place, or give the rule to the ATen operator."
    )


def with_dense_gradient(run_rule: Callable[[], Any], rule: Rule, call: FunctionCall) -> Any:
    """The rule's value, with the gradient that the function has without the rule."""
    function, args, kwargs = call
    operands = tensors_in(args, kwargs)
    versions = [_compat.version_of(t) for t in operands]
    random_state = _random_state(operands)
    with torch.no_grad():
        out = run_rule()
    if out is NotImplemented:
        return out
    written = [t for t, old in zip(operands, versions, strict=True) if _compat.version_of(t) != old]
    if any(t.grad_fn is not None or not t.requires_grad for t in written):
        raise unrecorded_write(function, rule)
    if written:
        # Only a function that turns autograd off, as `nn.init` does, may write to a leaf.
        return out
    if not all(map(torch.equal, random_state, _random_state(operands))):
        raise DispatchError(
            f"{name_of(function)} drew random numbers in {rule}, so its gradient cannot be found "
            "by running the function again.\nPass differentiable=True, or decline such calls."
        )
    values = tensors_in(out)
    blanks = map_tensors(lambda _: _OPERAND, (args, kwargs))
    again = functools.partial(_call_again, function, blanks, _autocast_like_now(operands[0]))
    results = iter(_Value.apply(again, values, *operands))
    return map_tensors(lambda _: next(results), out)


def _random_state(operands: Sequence[Tensor]) -> list[Tensor]:
    if any(map(_compat.is_fake, operands)):
        return []
    with _compat.disable_current_modes():
        devices = {t.device for t in operands if t.device.type not in ("cpu", "meta")}
        others = [torch.get_device_module(d).get_rng_state(d) for d in devices]
        return [torch.get_rng_state(), *others]


def _autocast_like_now(t: Tensor) -> Callable[[], Any]:
    kind = t.device.type
    if not torch.amp.is_autocast_available(kind):
        return contextlib.nullcontext
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, dtype, enabled, False)


# Marks where the tensors were, so that only `save_for_backward` keeps them.
_OPERAND = torch.empty(0, device="meta")


def _call_again(function: Any, blanks: Any, autocast: Any, operands: Sequence[Tensor]) -> Any:
    left = iter(operands)
    args, kwargs = map_tensors(lambda _: next(left), blanks)
    with autocast(), _compat.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: Any, values: list[Tensor], *operands: Tensor) -> Any:
        ctx.again = again
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return tuple(torch.ops.aten.detach.default(t) for t in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        inputs = autograd.recomputable(ctx.saved_tensors, ctx.needs_input_grad[2:])
        with torch.enable_grad():
            outputs = tensors_in(ctx.again(inputs))
        return None, None, *autograd.pull_back(outputs, grads, inputs)
